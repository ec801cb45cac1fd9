"""COCO's average precision, through pycocotools."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from clod_torch.io.coco import make_box_records
from clod_torch.structures import Detections, Target

#: Rounding to this many decimals undoes the error of `x + width - x`, which decides exact ties
#: with an IoU threshold.
_COORDINATE_DECIMALS = 10


def _build_index(records: list[dict[str, Any]], image_count: int, class_count: int) -> COCO:
    for annotation_id, record in enumerate(records, 1):  # pycocotools takes id 0 for "no match"
        bbox = [round(value, _COORDINATE_DECIMALS) for value in record["bbox"]]
        record.update(id=annotation_id, bbox=bbox, area=bbox[2] * bbox[3])
    index = COCO()
    index.dataset = {
        "images": [{"id": image_id} for image_id in range(image_count)],
        "categories": [{"id": label} for label in range(class_count)],
        "annotations": records,
    }
    index.createIndex()
    return index


def compute_coco_ap(
    detections: Sequence[Detections], targets: Sequence[Target], class_count: int
) -> dict[str, float]:
    """Compute COCO's AP, with at most 100 detections for each image and class.

    Args:
        detections: One record for each image. Of equal scores, the earlier image ranks first.
        targets: One record for each image. COCO has no difficult objects: they count as crowds.
        class_count: The number of labels.

    Returns:
        `ap`, averaged over IoU thresholds from 0.5 to 0.95, `ap50` and `ap75`. They are NaN if
        there are no objects.
    """
    labels = range(class_count)
    target_records, detection_records = [], []
    for image_id, (image_detections, target) in enumerate(zip(detections, targets, strict=True)):
        detection_records += make_box_records(image_id, image_detections, labels)
        crowd_flags = (target["difficult"] | target["crowd"]).tolist()
        records = make_box_records(image_id, target, labels)
        for record, is_crowd in zip(records, crowd_flags, strict=True):
            target_records.append(record | {"iscrowd": int(is_crowd)})
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _build_index(target_records, len(targets), class_count),
            _build_index(detection_records, len(targets), class_count),
            "bbox",
        )
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    values = [float(value) if value >= 0 else math.nan for value in evaluation.stats[:3]]
    return dict(zip(("ap", "ap50", "ap75"), values, strict=True))
