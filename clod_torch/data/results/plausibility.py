"""Refuses results whose boxes fit the ground truth only under another reading of the file."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from clod_torch.data.ids import is_coco_id
from clod_torch.errors import ClodError
from clod_torch.io.coco import IMAGE_ID_PREFIX
from clod_torch.io.records import Results
from clod_torch.io.yolo import reinterpret_columns
from clod_torch.ops.boxes import box_iou
from clod_torch.structures import Sample

_MAX_PROBE_IMAGES = 200
_IOU_THRESHOLD = 0.5
#: An agreement that boxes on the wrong images, or from the wrong columns, seldom reach.
_CONVINCING_AGREEMENT = 0.4


def _select_top_boxes(
    references: Sequence[str], boxes: Tensor, scores: Tensor
) -> dict[str, Tensor]:
    """Return the highest-scoring box [4] of each image reference."""
    top_rows = {references[row]: row for row in scores.argsort(stable=True).tolist()}
    return {reference: boxes[row] for reference, row in sorted(top_rows.items())}


def _measure_agreement(
    top_boxes: Mapping[str, Tensor], samples: Mapping[str, Sample], relative: bool = False
) -> float:
    """Return the mean IoU of the top boxes with ground truth, counting a low IoU as 0."""
    pairs = [
        (top_boxes[reference], sample)
        for reference, sample in samples.items()
        if len(sample.target.get("boxes", ()))
    ]
    ious = []
    for box, sample in pairs[:: len(pairs) // _MAX_PROBE_IMAGES + 1]:
        if relative and sample.size:
            box = box * box.new_tensor(sample.size.bounds)
        ious.append(float(box_iou(box[None], sample.target["boxes"].to(box)).max()))
    return sum(iou for iou in ious if iou >= _IOU_THRESHOLD) / max(len(ious), 1)


def check_confidence_column(results: Results, matches: Mapping[str, Sample]) -> None:
    """Refuse YOLO results that fit the ground truth only if the confidence is the second column."""
    readings = (results.boxes, results.scores), reinterpret_columns(results.boxes, results.scores)
    agreement, other_agreement = (
        _measure_agreement(_select_top_boxes(results.images, *reading), matches, relative=True)
        for reading in readings
    )
    if other_agreement > max(2 * agreement, _CONVINCING_AGREEMENT):
        raise ClodError(
            "the results match the objects only if the confidence is their second column: "
            "write each row as `class x y width height confidence`"
        )


def _list_enumerations(
    numbers: Mapping[str, int], samples: Sequence[Sample], all_ids: Sequence[str]
) -> list[dict[str, Sample]]:
    """Return the matches if ids count the split's or the data set's images, from 0 or from 1."""
    samples_by_id = {sample.id: sample for sample in samples}
    enumerations = []
    for ids in (list(samples_by_id), all_ids):
        for first_id in (0, 1):
            if all(0 <= number - first_id < len(ids) for number in numbers.values()):
                named = {reference: ids[number - first_id] for reference, number in numbers.items()}
                enumerations.append(
                    {
                        key: samples_by_id[name]
                        for key, name in named.items()
                        if name in samples_by_id
                    }
                )
    return enumerations


def _get_ids(matches: Mapping[str, Sample]) -> dict[str, str]:
    return {reference: sample.id for reference, sample in matches.items()}


def check_file_numbers(
    results: Results,
    matches: Mapping[str, Sample],
    samples: Sequence[Sample],
    all_ids: Sequence[str],
) -> None:
    """Refuse integer `image_id`s that were matched to file numbers, but may count the images.

    Ids too large to be a count are file numbers. Smaller ones are accepted if their boxes agree
    with the ground truth better than under a count, and clearly better than on other images.

    Args:
        results: The rows.
        matches: The sample that each reference was matched to.
        samples: The images of the split.
        all_ids: The ids of the whole data set.
    """
    references = filter(is_coco_id, dict.fromkeys(results.images))
    numbers = {reference: int(reference.removeprefix(IMAGE_ID_PREFIX)) for reference in references}
    matches = {key: sample for key, sample in matches.items() if key in numbers}
    enumerations = _list_enumerations(numbers, samples, all_ids) if matches else []
    if not enumerations:
        return
    alternatives = [other for other in enumerations if _get_ids(other) != _get_ids(matches)]
    if len(matches) > 1 and any(len(sample.target.get("boxes", ())) for sample in samples):
        # A count may follow any order. Moving each box to the next image gives the chance level.
        matched_samples = list(matches.values())
        rotated_samples = [*matched_samples[1:], matched_samples[0]]
        alternatives.append(dict(zip(matches, rotated_samples, strict=True)))
    if not alternatives:
        return
    top_boxes = _select_top_boxes(results.images, results.boxes, results.scores)
    agreement = _measure_agreement(top_boxes, matches)
    other_agreement = max(_measure_agreement(top_boxes, other) for other in alternatives)
    if agreement >= max(other_agreement, _CONVINCING_AGREEMENT) or agreement > 2 * other_agreement:
        return
    raise ClodError(
        "the results identify images by an integer image_id, which may be a file number or a "
        "running count, and the data set has no COCO ids: pass the COCO JSON that defines the "
        "ids as --detection_classes, or add a file_name to each detection"
    )
