"""Linear SVMs on whole images or supporting regions, independent of the encoder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch import ops
from clod_torch.config import ClassifierSettings
from clod_torch.errors import ClodError
from clod_torch.fitted import FittedModule
from clod_torch.io.inputs import ImageInputs, check_detection_list, check_values, convert_images
from clod_torch.ops.batching import map_batches
from clod_torch.ops.compilation import run_eagerly
from clod_torch.ops.encoding.pooling import count_grid_cells
from clod_torch.ops.encoding.regions import Regions
from clod_torch.ops.image_batch import ImageBatch
from clod_torch.ops.numerics import full_precision
from clod_torch.structures import Detections, DetectionTable, ImageSize
from clod_torch.svm import LinearSVM

#: The source of the constructors' defaults.
DEFAULTS = ClassifierSettings()
_SVM_TOLERANCE = 1e-3

#: An encoded batch of images. Each subclass has its own record: `CodeTables`, `FeatureMapBatch`.
BatchEncoding = Any
#: Maps points [M, (x, y)] to masks [R, M] of those that each region pools; None for whole boxes.
MaskFunction = Callable[[Tensor], Tensor | None]


def make_image_boxes(bounds: Tensor) -> Tensor:
    """Return the boxes [B, 4] of whole images, given each one's `ImageSize.bounds` [B, 4]."""
    return F.pad(bounds[:, :2], (2, 0))


class RegionClassifier(FittedModule):
    """Scores whole images or regions with one linear SVM per class. Scores are SVM margins.

    A subclass encodes each image once, and pools any number of regions from that encoding.

    Args:
        classes: The class names, which labels index.
        settings: Settings with explicit values, from `ClassifierSettings.resolve_defaults`.
    """

    def __init__(self, classes: Sequence[str], settings: ClassifierSettings) -> None:
        super().__init__()
        self.classes = list(classes)
        self.settings = settings
        self.svm = LinearSVM(C=settings.C, tol=_SVM_TOLERANCE)

    @property
    def cell_count(self) -> int:
        """The number of cells in all pooling grids."""
        return count_grid_cells(self.settings.grids)

    @property
    def dimensions(self) -> int:
        """The length of a pooled vector."""
        raise NotImplementedError

    @property
    def encoder_state(self) -> Any:
        """Everything that determines an image's encoding, for cache keys."""
        raise NotImplementedError

    def estimate_memory(self, size: ImageSize) -> float:
        """Return the peak bytes that the Triton back end needs for one image of `size`."""
        raise NotImplementedError

    def encode_batch(self, batch: ImageBatch, *, mirror: bool = False) -> BatchEncoding:
        """Encode the images of `batch`; with `mirror`, flip them horizontally first."""
        raise NotImplementedError

    def split_encoding(self, encoding: BatchEncoding) -> list[dict[str, Tensor]]:
        """Serialize `encoding` to one cache record for each image."""
        raise NotImplementedError

    def join_encodings(self, records: Sequence[Mapping[str, Tensor]]) -> BatchEncoding:
        """Reverse `split_encoding`, onto this module's device."""
        raise NotImplementedError

    def _compute_products(
        self, encoding: BatchEncoding, regions: Regions, weights: Tensor, scores: Tensor | None
    ) -> Tensor:
        """Return [R, L]: each region's vector times the rows of `weights` for its labels.

        Given the detector's `scores` [R], supporting regions are pooled; otherwise whole boxes.
        """
        raise NotImplementedError

    def _iter_pooled(
        self, encoding: BatchEncoding, image_index: int, boxes: Tensor, make_masks: MaskFunction
    ) -> Iterator[Tensor]:
        """Yield the vectors of at least one float32 box [R, 4] of one image, in chunks."""
        raise NotImplementedError

    def encode(self, images: Sequence[Tensor], *, mirror: bool = False) -> list[dict[str, Tensor]]:
        """Encode images for the cache.

        Args:
            images: Tensors [1 or 3, H, W] of any sizes.
            mirror: Flip them horizontally first.

        Returns:
            One serialized record for each image, which `join_encodings` reads.
        """

        def encode_records(batch: ImageBatch, _: list[int]) -> list[dict[str, Tensor]]:
            return self.split_encoding(self.encode_batch(batch, mirror=mirror))

        return map_batches(encode_records, images, self.device, self.estimate_memory)

    def pool_boxes(
        self, encoding: BatchEncoding, image_index: int, boxes: Tensor
    ) -> Iterator[Tensor]:
        """Pool whole boxes of one image.

        Args:
            encoding: An encoded batch.
            image_index: The image's index in that batch.
            boxes: [R, 4].

        Yields:
            Chunks [n, dimensions] of the R vectors, in order.
        """
        if len(boxes):
            boxes = boxes.to(self.device).float()
            yield from self._iter_pooled(encoding, image_index, boxes, lambda _: None)

    def pool_supporting_regions(
        self,
        encoding: BatchEncoding,
        image_index: int,
        candidates: Detections,
        selection_mask: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Pool the supporting regions of candidates in one image.

        Args:
            encoding: An encoded batch.
            image_index: The image's index in that batch.
            candidates: All N candidates of the image, because each one's supporting region
                excludes the higher-scoring boxes of its class.
            selection_mask: Bool [N], the candidates to pool. Default: all.

        Yields:
            Chunks [n, dimensions] of the selected candidates' vectors, in order.
        """
        device = self.device
        boxes = candidates["boxes"].to(device).float()
        scores, labels = candidates["scores"].to(device), candidates["labels"].to(device)
        rows = slice(None) if selection_mask is None else selection_mask.to(device)

        def make_masks(points: Tensor) -> Tensor:
            return ops.supporting_regions(boxes, scores, labels, points, self.settings.margin)[rows]

        if len(selected_boxes := boxes[rows]):
            yield from self._iter_pooled(encoding, image_index, selected_boxes, make_masks)

    @full_precision
    def score_boxes(
        self, encoding: BatchEncoding, regions: Regions, svm: LinearSVM | None = None
    ) -> Tensor:
        """Return the scores [R, L] of whole boxes, from `svm` or this module's SVM."""
        svm = svm or self.svm
        svm.require_fitted(svm.bias)
        products = self._compute_products(encoding, regions, svm.weight, None)
        return products + svm.bias[regions.labels]

    @full_precision
    def score_candidates(
        self, encoding: BatchEncoding, candidates: DetectionTable, svm: LinearSVM | None = None
    ) -> Tensor:
        """Return the candidates' scores [N] for their labels, from `svm` or this module's SVM.

        A score interpolates the supporting region's and the whole box's, by `whole_share`.
        """
        svm = svm or self.svm
        svm.require_fitted(svm.bias)
        whole_weight = self.settings.whole_share
        labels = candidates.labels
        regions = Regions(candidates.boxes.float(), candidates.image_index, labels[:, None])
        scores = svm.bias[labels].float()
        for weight, detector_scores in (1 - whole_weight, candidates.scores), (whole_weight, None):
            if weight and len(candidates):
                products = self._compute_products(encoding, regions, svm.weight, detector_scores)
                scores.add_(products[:, 0], alpha=weight)
        return scores

    def score_records(
        self, encoding: BatchEncoding, records: Sequence[Detections], svm: LinearSVM | None = None
    ) -> Sequence[Tensor]:
        """Return `score_candidates` for one record of candidates for each encoded image."""
        candidates = DetectionTable.from_list(records, self.device)
        counts = [len(record["labels"]) for record in records]
        return self.score_candidates(encoding, candidates, svm).split(counts)

    def _fit_encoder(self, images: Sequence[Tensor], seed: int) -> None:
        """Fit the encoder's codebooks, if it has any."""

    def _check_labels(self, labels: Tensor, image_count: int) -> None:
        class_count = len(self.classes)
        if not image_count:
            raise ClodError("images must hold at least one image to fit on")
        if not isinstance(labels, Tensor):
            raise ClodError(f"labels must be a tensor, not {type(labels).__name__}")
        if labels.shape not in ((image_count,), (image_count, class_count)):
            raise ClodError(
                f"labels must be [{image_count}] or [{image_count}, {class_count}], "
                f"not {list(labels.shape)}"
            )
        if labels.ndim == 1 and ((labels < 0) | (labels >= class_count)).any():
            raise ClodError(f"labels must be class indices from 0 to {class_count - 1}")

    def fit(self, images: ImageInputs, labels: Tensor, seed: int = 0) -> Self:
        """Fit on whole images in memory.

        Args:
            images: A list of N images, as for `forward`.
            labels: Class indices [N], or indicators [N, classes].
            seed: Seeds descriptor sampling and k-means, for an encoder with codebooks.

        Returns:
            This module.
        """

        def pool_images(batch: ImageBatch, _: list[int]) -> list[Tensor]:
            encoding = self.encode_batch(batch)
            return [
                next(self.pool_boxes(encoding, image_index, box[None])).half()
                for image_index, box in enumerate(make_image_boxes(batch.bounds))
            ]

        tensors = convert_images(images)
        self._check_labels(labels, len(tensors))
        self._fit_encoder(tensors, seed)
        if labels.ndim == 1:
            labels = F.one_hot(labels.long(), len(self.classes))
        vectors = map_batches(pool_images, tensors, self.device, self.estimate_memory)
        self.svm.fit(torch.cat(vectors), labels)
        return self

    @run_eagerly
    @full_precision
    def forward(self, images: ImageInputs) -> Tensor:
        """Classify whole images.

        Args:
            images: A list of B images of any sizes: tensors [1 or 3, H, W] or RGB arrays
                [H, W, 3], uint8 or float in 0..1, PIL images, or paths.

        Returns:
            Scores [B, classes].
        """

        def classify_batch(batch: ImageBatch, _: list[int]) -> Sequence[Tensor]:
            image_index = torch.arange(len(batch), device=self.device)
            labels = torch.arange(len(self.classes), device=self.device).expand(len(batch), -1)
            regions = Regions(make_image_boxes(batch.bounds), image_index, labels)
            return self.score_boxes(self.encode_batch(batch), regions).unbind()

        scores = map_batches(
            classify_batch, convert_images(images), self.device, self.estimate_memory
        )
        return torch.stack(scores) if scores else self.svm.bias.new_zeros(0, len(self.classes))

    @run_eagerly
    @full_precision
    def score_regions(self, images: ImageInputs, detections: Sequence[Detections]) -> list[Tensor]:
        """Score the supporting regions of candidates, each for its own label.

        Args:
            images: A list of images, as for `forward`.
            detections: Each image's N candidates, with the detector's scores.

        Returns:
            Each image's scores [N], in the order of its candidates.
        """
        tensors = convert_images(images)
        candidates = check_detection_list(detections, len(tensors))

        def score_batch(batch: ImageBatch, indices: list[int]) -> Sequence[Tensor]:
            records = [candidates[index] for index in indices]
            table = DetectionTable.from_list(records, self.device)
            if table.labels.is_cpu:  # on a GPU, the check would be a host sync
                check_values(table.boxes, table.scores, table.labels, len(self.classes))
            scores = self.score_candidates(self.encode_batch(batch) if len(table) else None, table)
            return scores.split([len(record["labels"]) for record in records])

        return map_batches(score_batch, tensors, self.device, self.estimate_memory)
