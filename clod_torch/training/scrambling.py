"""Makes object-free images from annotated ones, to calibrate without `data.background`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from clod_torch.engine.cache import CacheRecord, compute_fingerprint
from clod_torch.engine.tasks import DetectTask, ImageRecord
from clod_torch.ops.boxes import clip_boxes
from clod_torch.ops.image import get_image_size
from clod_torch.ops.numerics import make_permutation
from clod_torch.structures import Sample

#: The fraction of the rescorer's images that get a scrambled copy.
_SCRAMBLED_FRACTION = 0.3


def select_images_to_scramble(
    samples: Sequence[Sample], indices: Sequence[int], seed: int
) -> list[int]:
    """Return a sorted random subset of `indices`, which index `samples`.

    Images with a crowd box are excluded: scrambling such a box would preserve its objects.
    """
    eligible = [index for index in indices if not samples[index].target["crowd"].any()]
    offsets = make_permutation(len(eligible), seed)[: int(_SCRAMBLED_FRACTION * len(indices))]
    return sorted(eligible[offset] for offset in offsets.tolist())


def scramble_objects(image: Tensor, boxes: Tensor) -> Tensor:
    """Return a copy of `image` in which no object is intact.

    The diagonally opposite quadrants of each box are swapped, and the image is flipped vertically,
    so that the detector has not mined any of its windows. The flip alone would preserve the objects
    of a vertically symmetric class.

    Args:
        image: [C, H, W].
        boxes: [N, 4], in pixels.
    """
    boxes = clip_boxes(boxes, boxes.new_tensor(get_image_size(image).bounds))
    image = image.clone()
    for x1, y1, x2, y2 in boxes.round().long().tolist():
        patch = image[:, y1:y2, x1:x2]
        patch.copy_(patch.roll(((y2 - y1) // 2, (x2 - x1) // 2), (1, 2)))
    return image.flip(1)


@dataclass(frozen=True, kw_only=True)
class ScrambledRecord(ImageRecord):
    """The result of `scramble_objects` for an image file, which exists only in memory.

    Its `path` and `content_id` are the file's. A task that decodes it must call `apply_scrambling`.

    Attributes:
        boxes: [N, 4], the objects in the file.
    """

    boxes: Tensor

    @classmethod
    def from_record(cls, record: ImageRecord, boxes: Tensor) -> Self:
        """Return the scrambled copy of `record`, whose objects are `boxes`."""
        digest = compute_fingerprint("scrambled", record.digest, boxes)
        return cls(record.path, record.size, digest, record.content_id, boxes=boxes)

    def with_arguments(self, arguments: CacheRecord) -> Self:
        """Return a copy with other `arguments`."""
        return replace(self, arguments=arguments)


def apply_scrambling(records: Sequence[ImageRecord], images: Sequence[Tensor]) -> list[Tensor]:
    """Return the decoded `images`, with those of `ScrambledRecord`s scrambled."""
    return [
        scramble_objects(image, record.boxes) if isinstance(record, ScrambledRecord) else image
        for record, image in zip(records, images, strict=True)
    ]


class DetectScrambledTask(DetectTask):
    """A `DetectTask` for `ScrambledRecord`s."""

    def compute(self, items: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        return super().compute(items, apply_scrambling(items, inputs))
