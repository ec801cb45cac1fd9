"""The base of the hand-crafted classifiers: local descriptors, coded with learned codebooks."""

from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from clod_torch.classifier.base import MaskFunction, RegionClassifier
from clod_torch.config import ClassifierSettings
from clod_torch.errors import ClodError
from clod_torch.fitted import FittedModule
from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.encoding.region_scores import Pooler
from clod_torch.ops.encoding.regions import CodeTable, Regions, compute_support_masks
from clod_torch.ops.features.descriptors import DESCRIPTOR_FUNCTIONS, describe_batch
from clod_torch.ops.image import shrink_image, shrink_size
from clod_torch.ops.image_batch import ImageBatch, shrink_batch
from clod_torch.ops.numerics import full_precision, make_permutation
from clod_torch.ops.segments import get_segment_ids
from clod_torch.structures import ImageSize, Metrics, concatenate_rows, move_tensors, select_prefix

_BYTES_PER_DESCRIPTOR = 2500  # its values and their temporaries, and a mask for each of 100 regions
_ASSUMED_STRIDE = 6  # for descriptors whose stride follows from their patch size

#: An encoded batch: one table for each descriptor type.
CodeTables = dict[str, CodeTable]


class ImageCodes(NamedTuple):
    """One image's rows of a `CodeTable`."""

    words: Tensor
    values: Tensor
    points: Tensor


def _select_image(codes: CodeTable, image_index: int) -> ImageCodes:
    start = sum(codes.counts[:image_index])
    rows = slice(start, start + codes.counts[image_index])
    return ImageCodes(codes.words[rows], codes.values[rows], codes.points[rows])


class DescriptorEncoder(FittedModule):
    """Extracts one type of local descriptor, and codes it with a codebook.

    Args:
        descriptor_type: A key of `DESCRIPTOR_FUNCTIONS`.
        settings: The classifier's settings.
        sizes: The patch sizes in pixels.
        stride: The patches' stride in pixels, for a descriptor type that takes one.
    """

    codebook: Tensor
    #: The dimensions of its vector for one cell of a pooling grid.
    width: int
    #: The key of `CodeTable.values` in a cache record.
    value_name: str
    #: The setting that holds the codebook's size, for error messages.
    size_setting: str

    def __init__(
        self,
        descriptor_type: str,
        settings: ClassifierSettings,
        sizes: Sequence[int],
        stride: int | None = None,
    ) -> None:
        super().__init__()
        self.descriptor_type = descriptor_type
        self.settings = settings
        self.patch_options: dict[str, Any] = {"sizes": sizes}
        if stride is not None:
            self.patch_options["stride"] = stride
        self.register_empty_buffers("codebook")

    @property
    def extraction_parameters(self) -> Any:
        """The settings that determine an image's descriptors, for cache keys."""
        return self.descriptor_type, self.patch_options, self.settings.max_side

    @property
    def fit_parameters(self) -> Any:
        """The settings that determine what `iter_fit` learns from its samples, for cache keys."""
        raise NotImplementedError

    @property
    def output_scale(self) -> float:
        """The factor by which its pooled vectors are multiplied."""
        raise NotImplementedError

    def iter_fit(self, samples: Tensor, iterations: int, seed: int) -> Iterator[Metrics]:
        """Fit the codebook to descriptors [N, D], yielding metrics after each k-means iteration."""
        raise NotImplementedError

    def _encode_descriptors(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `words` and `values` of a `CodeTable`, for descriptors [M, D]."""
        raise NotImplementedError

    def make_pooler(self, codes: ImageCodes) -> Pooler:
        """Return the function that pools regions of the image that has these `codes`."""
        raise NotImplementedError

    def compute_products(
        self, codes: CodeTable, regions: Regions, masks: Tensor | None, weights: Tensor
    ) -> Tensor:
        """Return [R, L]: the pooled vectors, before scaling by `output_scale`, times `weights`."""
        raise NotImplementedError

    def sample(self, image: Tensor, count: int, seed: int) -> Tensor:
        """Return up to `count` random descriptors [n, D] of an image, as float16."""
        image, _ = shrink_image(image.to(self.device), self.settings.max_side)
        values = DESCRIPTOR_FUNCTIONS[self.descriptor_type](image, **self.patch_options).values
        return values[make_permutation(len(values), seed, self.device)[:count]].half()

    def _prepare_samples(self, samples: Tensor) -> Tensor:
        """Return `samples` as float32 on this device. There must be at least one for each word."""
        word_count = self.settings.word_count
        if len(samples) < word_count:
            raise ClodError(
                f"the images give only {len(samples)} {self.descriptor_type} descriptors: "
                f"lower classifier.{self.size_setting} from {word_count}"
            )
        return samples.to(self.device).float()

    @full_precision
    def encode_batch(self, batch: ImageBatch, scale_factors: Tensor) -> CodeTable:
        """Code a batch's descriptors. Their centers are multiplied by `scale_factors` [B, 2]."""
        self.require_fitted(self.codebook)
        descriptors, centers, counts = describe_batch(
            self.descriptor_type, batch, **self.patch_options
        )
        points = centers * scale_factors[get_segment_ids(counts, self.device)]
        words, values = self._encode_descriptors(descriptors)
        return CodeTable(words, values, points, counts, len(self.codebook))

    def split_codes(self, codes: CodeTable) -> list[dict[str, Tensor]]:
        """Return one cache record for each image, whose keys start with `descriptor_type`."""
        columns = {"words": codes.words, self.value_name: codes.values, "points": codes.points}
        keys = [f"{self.descriptor_type}.{name}" for name in columns]
        split_columns = [column.split(list(codes.counts)) for column in columns.values()]
        return [dict(zip(keys, row, strict=True)) for row in zip(*split_columns, strict=True)]

    def join_codes(self, records: Sequence[Mapping[str, Tensor]]) -> CodeTable:
        """Reverse `split_codes`, onto this module's device."""
        sections = [select_prefix(record, self.descriptor_type) for record in records]
        table = move_tensors(concatenate_rows(sections), self.device)
        counts = [len(section["points"]) for section in sections]
        columns = table["words"], table[self.value_name], table["points"]
        return CodeTable(*columns, counts, len(self.codebook))


class LocalClassifier(RegionClassifier):
    """Concatenates the pooled codes of several descriptor types.

    Args:
        classes: The class names.
        settings: The settings, with explicit values.
        encoders: One for each descriptor type. Those with no patch sizes are dropped.

    Attributes:
        vocabularies: The remaining encoders, by descriptor type.
    """

    def __init__(
        self,
        classes: Sequence[str],
        settings: ClassifierSettings,
        encoders: Sequence[DescriptorEncoder],
    ) -> None:
        super().__init__(classes, settings)
        self.vocabularies = nn.ModuleDict(
            {
                encoder.descriptor_type: encoder
                for encoder in encoders
                if encoder.patch_options["sizes"]
            }
        )

    @property
    def encoders(self) -> list[DescriptorEncoder]:
        """The values of `vocabularies`, in the order of their vectors."""
        return cast(list[DescriptorEncoder], list(self.vocabularies.values()))

    @property
    def dimensions(self) -> int:
        return self.cell_count * sum(encoder.width for encoder in self.encoders)

    def estimate_memory(self, size: ImageSize) -> float:
        descriptors_per_pixel = sum(
            len(options["sizes"]) / options.get("stride", _ASSUMED_STRIDE) ** 2
            for options in (encoder.patch_options for encoder in self.encoders)
        )
        pixel_count = shrink_size(size, self.settings.max_side).area
        return _BYTES_PER_DESCRIPTOR * descriptors_per_pixel * pixel_count

    @full_precision
    def encode_batch(self, batch: ImageBatch, *, mirror: bool = False) -> CodeTables:
        resized, scale_factors = shrink_batch(batch, self.settings.max_side, mirror=mirror)
        return {
            encoder.descriptor_type: encoder.encode_batch(resized, scale_factors)
            for encoder in self.encoders
        }

    def split_encoding(self, encoding: CodeTables) -> list[dict[str, Tensor]]:
        """Return each image's codes, under keys such as "sift.words"."""
        records_by_encoder = [
            encoder.split_codes(encoding[encoder.descriptor_type]) for encoder in self.encoders
        ]
        return [dict(ChainMap(*records)) for records in zip(*records_by_encoder, strict=True)]

    def join_encodings(self, records: Sequence[Mapping[str, Tensor]]) -> CodeTables:
        return {encoder.descriptor_type: encoder.join_codes(records) for encoder in self.encoders}

    def _compute_products(
        self, encoding: CodeTables, regions: Regions, weights: Tensor, scores: Tensor | None
    ) -> Tensor:
        block_widths = [self.cell_count * encoder.width for encoder in self.encoders]
        weight_blocks = weights.contiguous().split(block_widths, 1)
        products = regions.boxes.new_zeros(regions.labels.shape)
        for encoder, weight_block in zip(self.encoders, weight_blocks, strict=True):
            codes = encoding[encoder.descriptor_type]
            masks = None
            if scores is not None:
                points = codes.pad_points()
                masks = compute_support_masks(regions, scores, points, self.settings.margin)
            block_products = encoder.compute_products(codes, regions, masks, weight_block)
            products.add_(block_products, alpha=encoder.output_scale)
        return products

    def _iter_pooled(
        self, encoding: CodeTables, image_index: int, boxes: Tensor, make_masks: MaskFunction
    ) -> Iterator[Tensor]:
        poolers = []
        for encoder in self.encoders:
            codes = _select_image(encoding[encoder.descriptor_type], image_index)
            masks = make_masks(codes.points)
            poolers.append((encoder.make_pooler(codes), masks, encoder.output_scale))
        for chunk in iter_chunks(len(boxes), self.dimensions, self.device):
            vectors = [
                pool(boxes[chunk], None if masks is None else masks[chunk]).mul_(output_scale)
                for pool, masks, output_scale in poolers
            ]
            yield torch.cat(vectors, 1)

    def fit_codebooks(
        self,
        image_count: int,
        sample_images: Callable[[DescriptorEncoder, int], Iterable[Tensor]],
        run_kmeans: Callable[[DescriptorEncoder, Callable[[], Tensor]], None],
    ) -> None:
        """Fit each codebook to `codebook_samples` descriptors, drawn equally from the images.

        The two callbacks decide where the work runs: in memory, or cached and distributed.

        Args:
            image_count: The number of images.
            sample_images: Given an encoder and a count, returns its `sample` of each image.
            run_kmeans: Given an encoder and a function that collects its samples [N, D], runs its
                `iter_fit` to the end, or loads the result from a cache.
        """
        samples_per_image = -(-self.settings.codebook_samples // image_count)

        def collect_samples(encoder: DescriptorEncoder) -> Tensor:
            return torch.cat(list(sample_images(encoder, samples_per_image)))

        for encoder in self.encoders:
            run_kmeans(encoder, partial(collect_samples, encoder))

    def _fit_encoder(self, images: Sequence[Tensor], seed: int) -> None:
        def sample_images(encoder: DescriptorEncoder, count: int) -> Iterator[Tensor]:
            for index, image in enumerate(images):
                yield encoder.sample(image, count, seed + index)

        def run_kmeans(encoder: DescriptorEncoder, collect_samples: Callable[[], Tensor]) -> None:
            steps = encoder.iter_fit(collect_samples(), self.settings.kmeans_iterations, seed)
            deque(steps, maxlen=0)

        self.fit_codebooks(len(images), sample_images, run_kmeans)
