"""The baseline implementations that need more than one library call."""

import contextlib
import ctypes
import ctypes.util
import importlib
import io

import torch
import torch.nn.functional as F
from measuring import measure_time
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

# The direct cost of the 20 voc-release5 models on a 500 x 375 image.
_BASELINE_MULTIPLY_ADDS = 98.1e9
# The offset of `useFlatWindow` in VlDsiftFilter, in ints. Its setter is inline, so not exported.
_FLAT_WINDOW_OFFSET = 13


class CaseUnavailableError(Exception):
    """A benchmark case cannot run with the installed libraries or the selected model."""


def import_baseline(module_name):
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise CaseUnavailableError(f"{module_name} is not installed") from error


def measure_convolution_baseline(device):
    """Return the seconds that `conv2d` needs for 98.1 G multiply-adds."""
    features = torch.randn(1, 32, 50, 65, device=device).to(memory_format=torch.channels_last)
    filters = torch.randn(960, 32, 6, 6, device=device).to(memory_format=torch.channels_last)
    timing = measure_time(lambda: F.conv2d(features, filters), repeat_count=31)
    multiply_add_count = timing.result.numel() * filters[0].numel()
    return timing.seconds * _BASELINE_MULTIPLY_ADDS / multiply_add_count


def load_vlfeat():
    if not (library_name := ctypes.util.find_library("vl")):
        raise CaseUnavailableError("VLFeat is not installed")
    vlfeat = ctypes.CDLL(library_name)
    vlfeat.vl_dsift_new_basic.restype = ctypes.c_void_p
    return vlfeat


def run_vlfeat_sift(vlfeat, gray_images):
    """Compute dense SIFT of images [B, H, W] at the paper's four sizes, with the flat window."""
    for image in gray_images:
        height, width = image.shape
        for bin_size in (2, 4, 6, 9):
            handle = ctypes.c_void_p(vlfeat.vl_dsift_new_basic(width, height, 4, bin_size))
            ctypes.cast(handle, ctypes.POINTER(ctypes.c_int))[_FLAT_WINDOW_OFFSET] = 1
            vlfeat.vl_dsift_process(handle, ctypes.c_void_p(image.data_ptr()))
            vlfeat.vl_dsift_delete(handle)


def _make_coco_dataset(records, class_count):
    annotations = []
    for image_id, record in enumerate(records):
        columns = (record[key].tolist() for key in ("boxes", "labels", "scores"))
        for (x1, y1, x2, y2), label, score in zip(*columns, strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools treats id 0 as unmatched
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": 1,
                    "iscrowd": 0,
                    "score": score,
                }
            )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(records))],
        "categories": [{"id": label} for label in range(class_count)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def make_coco_evaluator(detections, targets, class_count):
    """Load the records into pycocotools, and return a function that evaluates them at IoU 0.5."""
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = _make_coco_dataset(targets, class_count)
        evaluation = COCOeval(ground_truth, _make_coco_dataset(detections, class_count), "bbox")
    parameters = evaluation.params
    parameters.iouThrs = parameters.iouThrs[:1]
    parameters.maxDets = [1000]
    parameters.areaRng = parameters.areaRng[:1]
    parameters.areaRngLbl = ["all"]

    def run_evaluation():
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation.evaluate()
            evaluation.accumulate()

    return run_evaluation
