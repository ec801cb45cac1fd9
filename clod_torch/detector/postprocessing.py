"""The stages from root placements to detections: NMS, box prediction and voting."""

from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.detector.placements import RootPlacements
from clod_torch.detector.pyramids import PyramidBatch
from clod_torch.detector.regression import predict_boxes
from clod_torch.detector.scanning import Scanner
from clod_torch.detector.voting import vote_boxes
from clod_torch.ops.boxes import batched_nms_ioa, clip_boxes
from clod_torch.ops.segments import argsort_by_group
from clod_torch.structures import DetectionTable

#: voc-release5's NMS threshold, as a fraction of the lower-scoring box's area.
_NMS_IOA_THRESHOLD = 0.5
#: Voting moves boxes toward each other, so the NMS that follows it has a higher threshold.
_VOTING_IOA_THRESHOLD = 0.6


class Windows(NamedTuple):
    """The M detection windows of a batch, before NMS.

    Attributes:
        placements: The root placements, whose scores may be approximate.
        boxes: [M, 4], the root boxes clipped to the image.
        image_index: [M].
        image_bounds: [M, 4], the image's (width, height, width, height).
        group_ids: [M], equal for windows of one class in one image.
    """

    placements: RootPlacements
    boxes: Tensor
    image_index: Tensor
    image_bounds: Tensor
    group_ids: Tensor


class Candidates(NamedTuple):
    """The N windows that the first NMS keeps.

    Attributes:
        window_index: [N], indices into `Windows`.
        components: [N], indices into the `Scanner`'s components.
        boxes: [N, 4].
        scores: [N], exact.
        filter_boxes: [N, 1 + P, 4], the unclipped boxes of the root and the parts.
    """

    window_index: Tensor
    components: Tensor
    boxes: Tensor
    scores: Tensor
    filter_boxes: Tensor


def make_windows(
    scanner: Scanner, pyramids: PyramidBatch, placements: RootPlacements, image_bounds: Tensor
) -> Windows:
    """Return the windows of `placements`, clipped to `image_bounds` [images, 4]."""
    image_index = pyramids.image_index[placements.level]
    window_bounds = image_bounds[image_index]
    boxes = clip_boxes(scanner.compute_root_boxes(pyramids, placements), window_bounds)
    group_ids = image_index * scanner.component_count + scanner.labels[placements.component]
    return Windows(placements, boxes, image_index, window_bounds, group_ids)


def _apply_nms(
    boxes: Tensor, scores: Tensor, group_ids: Tensor, score_threshold: float, ioa_threshold: float
) -> Tensor:
    """Return the indices of the non-empty boxes above `score_threshold` that NMS keeps."""
    is_valid = (boxes[:, 2:] > boxes[:, :2]).all(1) & (scores > score_threshold)
    (rows,) = is_valid.nonzero(as_tuple=True)
    return rows[batched_nms_ioa(boxes[rows], scores[rows], group_ids[rows], ioa_threshold)]


def select_candidates(
    scanner: Scanner, pyramids: PyramidBatch, windows: Windows, score_threshold: float
) -> Candidates:
    """Apply NMS to `windows`, then compute the survivors' exact scores and part positions."""
    scores = windows.placements.score
    keep = _apply_nms(windows.boxes, scores, windows.group_ids, score_threshold, _NMS_IOA_THRESHOLD)
    placements, part_corners = scanner.rescore_exact(pyramids, windows.placements.select(keep))
    return Candidates(
        window_index=keep,
        components=placements.component,
        boxes=windows.boxes[keep],
        scores=placements.score,
        filter_boxes=scanner.compute_filter_boxes(pyramids, placements, part_corners),
    )


def apply_box_prediction(candidates: Candidates, windows: Windows, weights: Tensor) -> Candidates:
    """Replace each box by its clipped prediction. `weights` is `Mixture.regression`."""
    component_weights = weights.flatten(0, 1)[candidates.components]
    boxes = predict_boxes(candidates.boxes, candidates.filter_boxes, component_weights)
    image_bounds = windows.image_bounds[candidates.window_index]
    return candidates._replace(boxes=clip_boxes(boxes, image_bounds))


def apply_voting(candidates: Candidates, windows: Windows) -> Candidates:
    """Adjust each box and score by the votes of the windows that overlap it."""
    boxes, score_gains = vote_boxes(
        candidates.boxes,
        candidates.window_index,
        windows.boxes,
        windows.placements.score,
        windows.group_ids,
    )
    return candidates._replace(boxes=boxes, scores=candidates.scores + score_gains)


def apply_final_nms(
    candidates: Candidates, windows: Windows, score_threshold: float, *, after_voting: bool
) -> Tensor:
    """Return the indices of the candidates that NMS keeps, by image and descending score."""
    ioa_threshold = _VOTING_IOA_THRESHOLD if after_voting else _NMS_IOA_THRESHOLD
    scores = candidates.scores
    group_ids = windows.group_ids[candidates.window_index]
    image_index = windows.image_index[candidates.window_index]
    keep = _apply_nms(candidates.boxes, scores, group_ids, score_threshold, ioa_threshold)
    return keep[argsort_by_group(scores[keep], image_index[keep])]


def make_detection_table(
    candidates: Candidates,
    windows: Windows,
    rows: Tensor,
    component_labels: Tensor,
    scale_factors: Tensor,
    *,
    parts: bool,
) -> DetectionTable:
    """Return the candidates `rows` [n] in the pixels of the original images.

    Args:
        candidates: The candidates, in the pixels of the resized images.
        windows: The windows that they index.
        rows: The result of `apply_final_nms`.
        component_labels: `Scanner.labels`.
        scale_factors: [images, (x, y)], original size over resized size.
        parts: Whether to fill the columns `parts` and `components`.
    """
    image_index = windows.image_index[candidates.window_index[rows]]
    components = candidates.components[rows]
    labels = component_labels[components]
    box_scales = scale_factors.repeat(1, 2)[image_index]
    part_boxes = class_components = None
    if parts:
        part_boxes = candidates.filter_boxes[rows, 1:] * box_scales[:, None]
        class_components = components - torch.searchsorted(component_labels, labels)
    return DetectionTable(
        boxes=candidates.boxes[rows] * box_scales,
        scores=candidates.scores[rows],
        labels=labels,
        image_index=image_index,
        parts=part_boxes,
        components=class_components,
    )
