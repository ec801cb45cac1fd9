"""The per-image tasks of DPM training, which a `Runner` maps over images and processes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.detector.features import CellFeatures, compute_hog_lbp_maps
from clod_torch.detector.placements import ScoreMaps
from clod_torch.detector.pyramids import PackedPyramids, PyramidBatch, compute_image_pyramids
from clod_torch.detector.scanning import Scanner
from clod_torch.engine.cache import Cache, CacheRecord
from clod_torch.engine.tasks import CachedImageTask, ImageRecord
from clod_torch.ops.boxes import clip_boxes
from clod_torch.ops.features.pyramid import feature_pyramid
from clod_torch.ops.image import shrink_image, to_pixels
from clod_torch.ops.numerics import make_permutation
from clod_torch.structures import ImageSize, get_tensors
from clod_torch.training.dpm import mining
from clod_torch.training.dpm.examples import (
    LatentPositives,
    MinedNegatives,
    MiningRequest,
    NegativeExamples,
    PositiveBoxes,
    deserialize_by_label,
    serialize_by_label,
)
from clod_torch.training.dpm.initialization import compute_warped_cells
from clod_torch.training.dpm.latent_svm import SUPPORT_SCORE_THRESHOLD
from clod_torch.training.dpm.linear_model import LatentLinearModel, build_scanner

#: Pyramid levels per octave, for latent positives and for hard negatives.
POSITIVE_INTERVAL = 5
NEGATIVE_INTERVAL = 4


class DetectorPreprocessor(NamedTuple):
    """The detector's features and its maximum image side."""

    features: CellFeatures
    max_side: int

    def shrink_image(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image at the detector's size, and the scale [4] to divide its boxes by."""
        image, scale_factors = shrink_image(image.to(self.features.device), self.max_side)
        return image, scale_factors.repeat(2)


class SampleCellsTask(CachedImageTask):
    """Samples up to `count` HOG and LBP `cells` [n, 90] from all octaves of an image, for PCA."""

    def __init__(
        self, preprocessor: DetectorPreprocessor, count: int, seed: int, cache: Cache
    ) -> None:
        super().__init__((preprocessor.max_side, count, seed), cache)
        self.preprocessor = preprocessor
        self.count = count
        self.seed = seed

    def compute(self, items: Sequence[ImageRecord], inputs: Sequence[Tensor]) -> list[CacheRecord]:
        return [{"cells": self._sample_cells(image)} for image in inputs]

    def _sample_cells(self, image: Tensor) -> Tensor:
        image, _ = self.preprocessor.shrink_image(image)
        levels = feature_pyramid(image, 1, compute_hog_lbp_maps).levels
        cells = torch.cat([level.flatten(1).T for level in levels])
        return cells[make_permutation(len(cells), self.seed, cells.device)[: self.count]]


class WarpPositivesTask(CachedImageTask):
    """Warps each of an image's `PositiveBoxes` to the size of its root."""

    def __init__(self, preprocessor: DetectorPreprocessor, root_sizes: Tensor) -> None:
        super().__init__(None, None)
        self.preprocessor = preprocessor
        self.root_sizes = root_sizes.tolist()

    @staticmethod
    def deserialize_result(record: CacheRecord) -> list[Tensor]:
        """Return the cells [height, width, C] of each box."""
        return [record[str(box_index)] for box_index in range(len(record))]

    def compute(self, items: Sequence[ImageRecord], inputs: Sequence[Tensor]) -> list[CacheRecord]:
        return [
            self._warp_boxes(image, PositiveBoxes.deserialize(item.arguments))
            for item, image in zip(items, inputs, strict=True)
        ]

    def _warp_boxes(self, image: Tensor, positives: PositiveBoxes) -> CacheRecord:
        image, box_scale = self.preprocessor.shrink_image(image)
        pixels, features = to_pixels(image), self.preprocessor.features
        boxes = (positives.boxes.to(box_scale) / box_scale).tolist()
        root_sizes = [self.root_sizes[pair] for pair in positives.pair_index.tolist()]
        return {
            str(box_index): compute_warped_cells(pixels, box, root_size, features)
            for box_index, (box, root_size) in enumerate(zip(boxes, root_sizes, strict=True))
        }


class BoxPatches(PackedPyramids):
    """The result of `mining.crop_patches` for N boxes of one image, after shrinking it.

    Attributes:
        boxes: [N, 4].
        image_bounds: [N, 4], the image's (width, height, width, height) in every row.
    """

    boxes: Tensor
    image_bounds: Tensor


class CropPatchesTask(CachedImageTask):
    """Computes the `BoxPatches` of an image's `PositiveBoxes`."""

    takes_arguments = True

    def __init__(
        self, preprocessor: DetectorPreprocessor, root_sizes: Tensor, cache: Cache
    ) -> None:
        super().__init__((*preprocessor, root_sizes), cache)
        self.preprocessor = preprocessor
        self.root_sizes = root_sizes

    def compute(self, items: Sequence[ImageRecord], inputs: Sequence[Tensor]) -> list[CacheRecord]:
        return [
            get_tensors(self._crop_patches(image, PositiveBoxes.deserialize(item.arguments)))
            for item, image in zip(items, inputs, strict=True)
        ]

    def _crop_patches(self, image: Tensor, positives: PositiveBoxes) -> BoxPatches:
        image, box_scale = self.preprocessor.shrink_image(image)
        pyramids = PyramidBatch(
            compute_image_pyramids([image], self.preprocessor.features, POSITIVE_INTERVAL),
            image.device,
        )
        boxes = positives.boxes.to(box_scale) / box_scale
        image_bounds = boxes.new_tensor(ImageSize(*image.shape[1:]).bounds)
        patches = mining.crop_patches(pyramids, boxes, image_bounds, self.root_sizes)
        return {**patches, "boxes": boxes, "image_bounds": image_bounds.repeat(len(boxes), 1)}


class RelabelPositivesTask(CachedImageTask):
    """Finds the `LatentPositives` of an image's `PositiveBoxes`.

    Args:
        patches_task: The source of the feature maps.
        model: The current model.
        assigned_pair_only: Restrict each box to the pair for its aspect ratio.
    """

    min_batch_size = 16

    def __init__(
        self, patches_task: CropPatchesTask, model: LatentLinearModel, *, assigned_pair_only: bool
    ) -> None:
        super().__init__(None, None, patches_task)
        features = patches_task.preprocessor.features
        self.model = model
        self.assigned_pair_only = assigned_pair_only
        self.scanner = build_scanner([model], features)
        self.approximate_scanner = build_scanner([model], features, approximate=True)

    def compute(
        self, items: Sequence[ImageRecord], inputs: Sequence[BoxPatches]
    ) -> list[CacheRecord]:
        scanner, device = self.scanner, self.scanner.device
        box_counts = [len(patches["boxes"]) for patches in inputs]
        pyramids = PyramidBatch(inputs, device, box_counts)
        boxes = torch.cat([patches["boxes"] for patches in inputs]).to(device)
        image_bounds = torch.cat([patches["image_bounds"] for patches in inputs]).to(device)
        pair_index = None
        if self.assigned_pair_only:
            arguments = [PositiveBoxes.deserialize(item.arguments) for item in items]
            pair_index = PositiveBoxes.concatenate(arguments).pair_index.to(device)

        placements = mining.find_latent_positives(
            self.approximate_scanner, pyramids, boxes, image_bounds, pair_index
        )
        box_index = pyramids.image_index[placements.level]
        part_corners, _ = scanner.place_parts(pyramids, placements)
        filter_boxes = scanner.compute_filter_boxes(pyramids, placements, part_corners)
        positives = LatentPositives(
            vectors=self.model.extract_vectors(scanner, pyramids, placements, part_corners),
            pair_index=placements.component // 2,
            is_mirrored=placements.component % 2 == 1,
            windows=clip_boxes(filter_boxes[:, 0], image_bounds[box_index]),
            filter_boxes=filter_boxes,
            target_boxes=boxes[box_index],
        )
        image_index = torch.repeat_interleave(box_index.new_tensor(box_counts))[box_index]
        return [positives.select(image_index == index).serialize() for index in range(len(items))]


class MiningPyramid(PackedPyramids):
    """One image's float16 pyramid, after shrinking it.

    Attributes:
        box_scale: [4], the scale to divide the original image's boxes by.
    """

    box_scale: Tensor


class MiningPyramidTask(CachedImageTask):
    """Computes an image's `MiningPyramid`."""

    def __init__(self, preprocessor: DetectorPreprocessor, cache: Cache | None) -> None:
        super().__init__(preprocessor, cache)
        self.preprocessor = preprocessor

    def compute(self, items: Sequence[ImageRecord], inputs: Sequence[Tensor]) -> list[CacheRecord]:
        images, box_scales = zip(*map(self.preprocessor.shrink_image, inputs), strict=True)
        pyramids = compute_image_pyramids(images, self.preprocessor.features, NEGATIVE_INTERVAL)
        results: list[MiningPyramid] = [
            {**pyramid, "cells": pyramid["cells"].half(), "box_scale": box_scale}
            for pyramid, box_scale in zip(pyramids, box_scales, strict=True)
        ]
        return [get_tensors(result) for result in results]


class ClassMiner(NamedTuple):
    """One class's parameters for a mining pass.

    Attributes:
        model: The current model.
        scanner: Its exact scanner.
        max_per_image: The maximum number of negatives to sample from one image.
        seed: Seeds the sampling, together with each image's digest.
    """

    model: LatentLinearModel
    scanner: Scanner
    max_per_image: int
    seed: int


class MineNegativesTask(CachedImageTask):
    """Mines hard negatives for several classes from each image's pyramid.

    An image's arguments are a `MiningRequest` for each class that mines it, and its result is
    their `MinedNegatives`. Both are in the form of `serialize_by_label`.

    Args:
        pyramid_task: The source of the feature maps.
        miners: Each class's parameters, by label.
    """

    def __init__(self, pyramid_task: MiningPyramidTask, miners: Mapping[int, ClassMiner]) -> None:
        super().__init__(None, None, pyramid_task)
        self.features = pyramid_task.preprocessor.features
        self.miners = miners
        self._scanners: dict[tuple[int, ...], Scanner] = {}

    def compute(
        self, items: Sequence[ImageRecord], inputs: Sequence[MiningPyramid]
    ) -> list[CacheRecord]:
        return [
            serialize_by_label(self._mine_image(item, pyramid))
            for item, pyramid in zip(items, inputs, strict=True)
        ]

    def _iter_label_groups(self, labels: set[int]) -> Iterator[tuple[int, ...]]:
        """Yield groups of classes that cover `labels`, each with one number of parts."""
        part_counts = {label: miner.model.part_count for label, miner in self.miners.items()}
        for part_count in {part_counts[label] for label in labels}:
            group = tuple(label for label, count in part_counts.items() if count == part_count)
            requested_labels = labels.intersection(group)
            # If most of the group is requested, reusing its scanner beats building another.
            is_majority = 2 * len(requested_labels) > len(group)
            yield group if is_majority else tuple(sorted(requested_labels))

    def _iter_class_scores(
        self, pyramids: PyramidBatch, labels: set[int]
    ) -> Iterator[tuple[int, list[ScoreMaps]]]:
        """Yield each label with its approximate scores. A group of classes is scanned at once."""
        for group in self._iter_label_groups(labels):
            models = [self.miners[label].model for label in group]
            if group not in self._scanners:
                self._scanners[group] = build_scanner(models, self.features, approximate=True)
            group_maps = list(self._scanners[group].iter_score_maps(pyramids))
            start = 0
            for label, model in zip(group, models, strict=True):
                components = slice(start, start + 2 * model.pair_count)
                start = components.stop
                if label in labels:
                    class_maps = [
                        maps._replace(scores=maps.scores[..., components]) for maps in group_maps
                    ]
                    yield label, class_maps

    def _mine_image(self, item: ImageRecord, pyramid: MiningPyramid) -> dict[int, MinedNegatives]:
        device = self.features.device
        pyramids = PyramidBatch([pyramid], device)
        requests = deserialize_by_label(MiningRequest, item.arguments)
        image_seed = int(item.digest[:8], 16)
        results = {}
        for label, score_maps in self._iter_class_scores(pyramids, set(requests)):
            miner = self.miners[label]
            objects, priority_threshold = requests[label]
            objects = replace(objects, boxes=(objects.boxes / pyramid["box_scale"]).to(device))
            sample = mining.sample_hard_negatives(
                miner.scanner,
                pyramids,
                score_maps,
                objects,
                score_threshold=SUPPORT_SCORE_THRESHOLD,
                max_count=miner.max_per_image,
                seed=miner.seed + image_seed,
            )
            results[label] = _extract_negatives(miner, pyramids, sample, float(priority_threshold))
        return results


def _extract_negatives(
    miner: ClassMiner,
    pyramids: PyramidBatch,
    sample: mining.NegativeSample,
    priority_threshold: float,
) -> MinedNegatives:
    placements = sample.placements.select(sample.priorities > priority_threshold)
    part_corners, _ = miner.scanner.place_parts(pyramids, placements)
    examples = NegativeExamples(
        vectors=miner.model.extract_vectors(miner.scanner, pyramids, placements, part_corners),
        pair_index=placements.component // 2,
        keys=mining.encode_position_keys(placements),
    )
    return MinedNegatives(examples, sample.priorities, placements.score.new_tensor(sample.loss))
