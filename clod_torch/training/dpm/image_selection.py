"""Selects one class's positive and negative training images from the annotations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.engine.tasks import ImageRecord
from clod_torch.ops.boxes import box_area, clip_boxes
from clod_torch.ops.image import get_shrink_factor
from clod_torch.structures import ImageSize, Sample
from clod_torch.training.background import split_background_indices
from clod_torch.training.dpm import initialization
from clod_torch.training.dpm.context import DPMTrainingContext
from clod_torch.training.dpm.examples import GroundTruthObjects, PositiveBoxes
from clod_torch.training.dpm.initialization import RootAssignment, assign_roots


def select_objects(sample: Sample, label: int) -> GroundTruthObjects:
    """Return all of one image's objects of the class `label`, including difficult ones."""
    target = sample.target
    class_mask = target["labels"] == label
    return GroundTruthObjects(target["boxes"][class_mask], target["crowd"][class_mask])


class NegativeImages(NamedTuple):
    """The ascending indices of the images that a class can mine for negatives."""

    annotated: list[int]
    background: list[int]


def find_negative_images(
    samples: Sequence[Sample], objects: Sequence[GroundTruthObjects], min_count: int
) -> NegativeImages:
    """Return the background images, and the annotated images with no `objects`.

    If the latter are fewer than both `min_count` and half of the annotated images, all annotated
    images are mined, away from their objects. Background images do not count toward that, because
    they lack the objects' parts and surroundings, which are the hardest negatives.
    """
    annotated, background = split_background_indices(samples, range(len(samples)))
    without_objects = [index for index in annotated if not len(objects[index].boxes)]
    if len(without_objects) < min(min_count, len(annotated) / 2):
        return NegativeImages(annotated, background)
    return NegativeImages(without_objects, background)


def assign_positives(
    context: DPMTrainingContext, image_boxes: Sequence[Tensor]
) -> tuple[RootAssignment, list[ImageRecord]]:
    """Choose a class's roots, and assign each of its boxes to one.

    Args:
        context: The training images and settings.
        image_boxes: Each image's trainable boxes [N, 4], in its original pixels.

    Returns:
        The assignment of all boxes, and the images that have any, with their `PositiveBoxes` as
        arguments.
    """
    settings, max_side = context.settings, context.preprocessor.max_side
    scaled_boxes = [
        boxes * get_shrink_factor(record.size, max_side)
        for record, boxes in zip(context.records, image_boxes, strict=True)
    ]
    assignment = assign_roots(torch.cat(scaled_boxes), settings.components, settings.root_area)
    image_pairs = assignment.pair_index.split([len(boxes) for boxes in image_boxes])
    return assignment, [
        record.with_arguments(PositiveBoxes(boxes, pair_index).serialize())
        for record, boxes, pair_index in zip(context.records, image_boxes, image_pairs, strict=True)
        if len(boxes)
    ]


_MIN_BOX_SIDE = 8


def select_trainable_boxes(sample: Sample, size: ImageSize, label: int, max_side: int) -> Tensor:
    """Return one image's boxes of a class that can serve as positives.

    Args:
        sample: The image's annotations.
        size: Its size.
        label: The class.
        max_side: The detector's maximum image side, at which the boxes' sizes are tested.

    Returns:
        Clipped boxes [N, 4] in the original pixels, except difficult, crowd and small ones.
    """
    target = sample.target
    boxes = target["boxes"][(target["labels"] == label) & ~target["difficult"] & ~target["crowd"]]
    boxes = clip_boxes(boxes, boxes.new_tensor(size.bounds))
    scaled_boxes = boxes * get_shrink_factor(size, max_side)
    min_sides = (scaled_boxes[:, 2:] - scaled_boxes[:, :2]).amin(1)
    has_min_area = box_area(scaled_boxes) >= initialization.MIN_BOX_AREA
    return boxes[(min_sides >= _MIN_BOX_SIDE) & has_min_area]
