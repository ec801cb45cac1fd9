"""The per-image tasks of fitting and cross-fitting a classifier."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from clod_torch.classifier import RegionClassifier
from clod_torch.classifier.examples import TrainingRegions
from clod_torch.classifier.local import DescriptorEncoder
from clod_torch.engine.cache import Cache, CacheRecord
from clod_torch.engine.tasks import CachedImageTask, ImageRecord
from clod_torch.ops.dispatch import describe_backend
from clod_torch.ops.encoding.regions import Regions
from clod_torch.rescoring.refinement import refine_boxes
from clod_torch.structures import Detections, DetectionTable
from clod_torch.svm import LinearSVM
from clod_torch.training.scrambling import apply_scrambling


class SampleDescriptorsTask(CachedImageTask):
    """Computes `values`: up to `count` random descriptors of each image."""

    def __init__(self, encoder: DescriptorEncoder, count: int, seed: int, cache: Cache) -> None:
        super().__init__((encoder.extraction_parameters, count, seed), cache)
        self.encoder = encoder
        self.count = count
        self.seed = seed

    def compute(self, records: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        # The seed depends on the image's content, not its index, so the result can be cached.
        seeds = [self.seed + int(record.digest[:8], 16) for record in records]
        return [
            {"values": self.encoder.sample(image, self.count, seed)}
            for image, seed in zip(inputs, seeds, strict=True)
        ]


class EncodeTask(CachedImageTask):
    """Computes each image's serialized encoding; with `mirror`, that of its horizontal flip."""

    def __init__(
        self, classifier: RegionClassifier, cache: Cache | None, mirror: bool = False
    ) -> None:
        backend = describe_backend(classifier.device)
        super().__init__((classifier.encoder_state, backend, mirror), cache)
        self.classifier = classifier
        self.mirror = mirror

    def compute(self, records: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        return self.classifier.encode(apply_scrambling(records, inputs), mirror=self.mirror)


class _RegionTask(CachedImageTask):
    """A task that pools regions from the results of `encode`, and may score them with `svm`."""

    def __init__(
        self, encode: EncodeTask, cache: Cache | None, svm: LinearSVM | None = None
    ) -> None:
        self.classifier = encode.classifier
        self.svm = svm or self.classifier.svm
        settings = self.classifier.settings
        pooling_key = settings.encoder, settings.pooling, settings.lbp_weight, settings.grids
        scoring_key = svm and (svm, settings.whole_share)
        super().__init__((pooling_key, settings.margin, scoring_key), cache, encode)


class PoolTask(_RegionTask):
    """Computes the float16 `vectors` of the `TrainingRegions` in each record's arguments.

    The vectors are too large to be worth caching.
    """

    def __init__(self, encode: EncodeTask) -> None:
        super().__init__(encode, None)

    def compute(self, records: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        classifier = self.classifier
        encoding = classifier.join_encodings(inputs)
        results = []
        for image_index, record in enumerate(records):
            regions = TrainingRegions(**record.arguments)
            chunks = chain(
                classifier.pool_boxes(encoding, image_index, regions.boxes),
                classifier.pool_supporting_regions(
                    encoding, image_index, regions.candidates, regions.selection_mask
                ),
            )
            results.append({"vectors": torch.cat([vectors.half() for vectors in chunks])})
        return results


class ScoreRegionsTask(_RegionTask):
    """Computes the classifier's `scores` for the candidates in each record's arguments."""

    def compute(self, records: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        encoding = self.classifier.join_encodings(inputs)
        candidates = [_get_candidates(record) for record in records]
        scores = self.classifier.score_records(encoding, candidates, self.svm)
        return [{"scores": image_scores.clone()} for image_scores in scores]


class RefineBoxesTask(_RegionTask):
    """Computes refined `boxes`, and the original boxes' `scores`, for each record's arguments."""

    def __init__(self, encode: EncodeTask, cache: Cache, svm: LinearSVM) -> None:
        super().__init__(encode, cache, svm)
        self.mirror = encode.mirror

    def compute(self, records: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        classifier = self.classifier
        arguments = [record.arguments for record in records]
        table = DetectionTable.from_list(arguments, classifier.device)
        regions = Regions(table.boxes, table.image_index, table.labels[:, None])
        encoding = classifier.join_encodings(inputs)
        score_boxes = partial(classifier.score_boxes, encoding, svm=self.svm)
        bounds = table.boxes.new_tensor([record.size.bounds for record in records])
        boxes, scores = refine_boxes(score_boxes, bounds, self.mirror, regions)
        return [
            {"boxes": refined["boxes"].clone(), "scores": refined["scores"].clone()}
            for refined in replace(table, boxes=boxes, scores=scores).to_list(len(records))
        ]


def _get_candidates(record: ImageRecord) -> Detections:
    columns = record.arguments
    return Detections(boxes=columns["boxes"], scores=columns["scores"], labels=columns["labels"])
