"""Selects and labels the classifier's training examples."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.classifier.base import make_image_boxes
from clod_torch.config import ExampleSource
from clod_torch.ops.boxes import box_iou
from clod_torch.ops.matching import concatenate_targets
from clod_torch.ops.numerics import make_permutation
from clod_torch.ops.segments import argsort_by_group, rank_in_group
from clod_torch.structures import Detections, ImageSize, Sample

log = logging.getLogger(__name__)

#: A region whose IoU with every object of a class is below this can be a negative for that class.
_NEGATIVE_IOU_THRESHOLD = 0.4


class TrainingRegions(NamedTuple):
    """The regions to pool in one image: whole boxes, then the selected candidates.

    Attributes:
        boxes: [G, 4], ground-truth boxes or the whole image.
        candidate_boxes: [N, 4]. Unselected candidates also shape the supporting regions.
        candidate_scores: [N].
        candidate_labels: [N].
        selection_mask: Bool [N], the candidates that are examples.
    """

    boxes: Tensor
    candidate_boxes: Tensor
    candidate_scores: Tensor
    candidate_labels: Tensor
    selection_mask: Tensor

    @classmethod
    def from_boxes(cls, boxes: Tensor) -> Self:
        """Return regions with no candidates."""
        empty = boxes.new_empty(0)
        return cls(boxes, boxes.new_empty(0, 4), empty, empty.long(), empty.bool())

    @property
    def candidates(self) -> Detections:
        return Detections(
            boxes=self.candidate_boxes, scores=self.candidate_scores, labels=self.candidate_labels
        )


class Examples(NamedTuple):
    """The training examples of a list of images, in order of image.

    Attributes:
        regions: One record for each image.
        signs: [N, classes]: 1 for a positive, -1 for a negative, 0 if the class's SVM ignores it.
        image_index: [N], each example's image.
    """

    regions: list[TrainingRegions]
    signs: Tensor
    image_index: Tensor


def concatenate_examples(first: Examples, second: Examples) -> Examples:
    """Return the examples of two lists of images, with `second`'s images after `first`'s."""
    return Examples(
        first.regions + second.regions,
        torch.cat([first.signs, second.signs]),
        torch.cat([first.image_index, second.image_index + len(first.regions)]),
    )


def _get_negative_mask(boxes: Tensor, sample: Sample) -> Tensor:
    """Return [N, classes]: whether each box [N, 4] can be a negative for each class."""
    target = sample.target
    is_overlapping = box_iou(boxes[:, None], target["boxes"]) >= _NEGATIVE_IOU_THRESHOLD
    is_overlapping |= target["crowd"]  # a crowd box does not locate its objects
    object_classes = F.one_hot(target["labels"], len(sample.presence))
    return is_overlapping.long() @ object_classes == 0


def _select_round_robin(group_ids: Tensor, priorities: Tensor, max_count: int) -> Tensor:
    """Return a mask of `max_count` rows, from each group in turn, by descending priority."""
    selection_mask = torch.zeros_like(group_ids, dtype=torch.bool)
    order = argsort_by_group(-group_ids, rank_in_group(priorities, group_ids))
    selection_mask[order[:max_count]] = True
    return selection_mask


def _sample_positives(labels: Tensor, max_count: int, seed: int) -> Tensor:
    """Return a mask of at most `max_count` random rows, balanced across `labels`."""
    if len(labels) > max_count:
        log.info(f"classifier.max_examples allows {max_count} of {len(labels)} positive examples")
    return _select_round_robin(labels, make_permutation(len(labels), seed), max_count)


def select_image_examples(
    images: Sequence[tuple[Sample, ImageSize]], max_examples: int, seed: int
) -> Examples:
    """Return whole images as examples, labeled by `Sample.presence`.

    Args:
        images: Each image's annotation and size.
        max_examples: With more images, a random subset is balanced by each one's rarest class.
            The images with no class count as one more class.
        seed: Seeds that subset.
    """
    signs = torch.stack([sample.presence for sample, _ in images])
    is_present = signs > 0
    rarest_labels = (is_present / is_present.sum(0).clamp(min=1)).argmax(1)
    rarest_labels[~is_present.any(1)] = signs.shape[1]
    selection_mask = _sample_positives(rarest_labels, max_examples, seed)
    bounds = torch.tensor([size.bounds for _, size in images], dtype=torch.float32, device="cpu")
    boxes = make_image_boxes(bounds)[selection_mask]
    boxes_by_image = boxes.split(selection_mask.long().tolist())
    # Pickling a view would copy the boxes of every image.
    regions = [TrainingRegions.from_boxes(image_boxes.clone()) for image_boxes in boxes_by_image]
    return Examples(regions, signs[selection_mask], selection_mask.nonzero()[:, 0])


def select_region_examples(
    samples: Sequence[Sample],
    candidates: Sequence[Detections],
    source: ExampleSource,
    max_examples: int,
    seed: int,
) -> Examples:
    """Return ground-truth boxes and the highest-scoring false positives as examples.

    Args:
        samples: Each image's annotation.
        candidates: Each image's candidates.
        source: With "boxes", the negatives are other classes' ground-truth boxes. With
            "false_alarms", they are a class's own false positives. With "both", they are the
            ground-truth boxes and false positives of every class.
        max_examples: False positives get what the ground-truth boxes leave of this, and at least
            a quarter of it.
        seed: Seeds the subset of ground-truth boxes, if they do not all fit.
    """
    negative_masks = [
        _get_negative_mask(image_candidates["boxes"], sample)
        for image_candidates, sample in zip(candidates, samples, strict=True)
    ]
    labels = torch.cat([image_candidates["labels"] for image_candidates in candidates])
    scores = torch.cat([image_candidates["scores"] for image_candidates in candidates])
    is_false_positive = torch.cat(negative_masks).gather(1, labels[:, None])[:, 0]
    is_false_positive &= source != "boxes"

    reserved_count = min(int(is_false_positive.sum()), max_examples // 4)
    object_mask = _sample_objects(samples, max_examples - reserved_count, seed)
    remaining_count = max_examples - int(object_mask.sum())
    candidate_mask = is_false_positive.clone()
    candidate_mask[is_false_positive] = _select_round_robin(
        labels[is_false_positive], scores[is_false_positive], remaining_count
    )

    object_masks = object_mask.split([len(sample.target["labels"]) for sample in samples])
    candidate_masks = candidate_mask.split([len(mask) for mask in negative_masks])
    images = zip(samples, object_masks, candidates, candidate_masks, negative_masks, strict=True)
    regions, signs = zip(*(_label_regions(*image, source) for image in images), strict=True)
    counts = torch.tensor([len(image_signs) for image_signs in signs], device="cpu")
    return Examples(list(regions), torch.cat(signs), torch.repeat_interleave(counts))


def _sample_objects(samples: Sequence[Sample], max_count: int, seed: int) -> Tensor:
    """Return a mask over all ground-truth boxes. It excludes difficult objects and crowds."""
    targets = concatenate_targets([sample.target for sample in samples])
    is_eligible = targets["counted"]
    object_mask = is_eligible.clone()
    object_mask[is_eligible] = _sample_positives(targets["labels"][is_eligible], max_count, seed)
    return object_mask


def _label_regions(
    sample: Sample,
    object_mask: Tensor,
    candidates: Detections,
    candidate_mask: Tensor,
    negative_mask: Tensor,
    source: ExampleSource,
) -> tuple[TrainingRegions, Tensor]:
    """Return one image's selected regions, and their signs [n, classes]."""
    class_count = len(sample.presence)
    boxes = sample.target["boxes"][object_mask]
    positives = F.one_hot(sample.target["labels"][object_mask], class_count)
    is_negative = _get_negative_mask(boxes, sample) & (positives == 0) & (source != "false_alarms")
    if source == "both":
        candidate_negatives = negative_mask[candidate_mask].long()
    else:
        candidate_negatives = F.one_hot(candidates["labels"][candidate_mask], class_count)
    signs = torch.cat([positives - is_negative.long(), -candidate_negatives])
    if not len(candidate_negatives):  # keeps unused candidates out of the cache key
        return TrainingRegions.from_boxes(boxes), signs
    columns = candidates["boxes"], candidates["scores"], candidates["labels"]
    return TrainingRegions(boxes, *columns, candidate_mask), signs
