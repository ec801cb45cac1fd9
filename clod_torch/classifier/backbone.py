"""Regions as average-pooled feature maps of a neural network."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clod_torch import ops
from clod_torch.classifier.base import DEFAULTS, MaskFunction, RegionClassifier
from clod_torch.classifier.networks import copy_module, load_timm_model
from clod_torch.config import BackboneSettings, ClassifierSettings, ExampleSource, get_field_values
from clod_torch.errors import ClodError
from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.encoding.pooling import make_lattice_points, pool_feature_maps
from clod_torch.ops.encoding.region_scores import multiply_by_class_weights
from clod_torch.ops.encoding.regions import Regions, compute_support_masks
from clod_torch.ops.image import get_image_size
from clod_torch.ops.image_batch import ImageBatch, shrink_batch
from clod_torch.ops.numerics import full_precision, get_low_precision_dtype
from clod_torch.ops.segments import upload
from clod_torch.structures import ImageSize

_BYTES_PER_PIXEL = 400  # of the network's input, for its activations
_MIN_CELLS_PER_SIDE = 2  # of the last feature map


class FeatureMapBatch(NamedTuple):
    """An encoded batch.

    Attributes:
        stages: Bfloat16 feature maps [h, w, C], indexed by stage and then by image.
        sizes: Int64 [B, (width, height)], each image's size in its own pixels.
    """

    stages: list[list[Tensor]]
    sizes: Tensor


def _get_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where it is fast, otherwise float32. Activations can overflow float16."""
    if device.type != "cuda":
        return get_low_precision_dtype(device)
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float32


def _pad_maps(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `maps` zero-padded to [B, h, w, C], and their sizes [B, (rows, columns)]."""
    shapes = [feature_map.shape[:2] for feature_map in maps]
    device = maps[0].device
    sizes = upload(shapes, device)
    if len(set(shapes)) == 1:
        return torch.stack(list(maps)).float(), sizes
    y, x = (torch.arange(max(sides), device=device) for sides in zip(*shapes, strict=True))
    is_inside = (y[:, None] < sizes[:, :1, None]) & (x < sizes[:, 1:, None])
    cells = torch.cat([feature_map.flatten(0, 1) for feature_map in maps]).float()
    padded = cells.new_zeros(*is_inside.shape, cells.shape[1])
    return padded.masked_scatter_(is_inside[..., None], cells), sizes


class BackboneClassifier(RegionClassifier):
    """Linear SVMs on the pooled feature maps of a frozen network, which runs once per image.

    Scores are SVM margins. `ClassifierSettings` documents the other keyword arguments;
    `examples`, `max_examples` and `folds` affect only `clod_torch.fit`.

    Args:
        classes: The class names, which labels index.
        backbone: A timm model's name, or a module, which is copied. A module takes images
            [B, 3, H, W], normalized as for ImageNet, and returns a feature map [B, C, h, w] or
            [B, h, w, C], or a list of them.
        pretrained: Whether to download a timm model's weights. False is for weights that will
            be loaded.
    """

    pixel_statistics: Tensor  # [(mean, std), 3, 1, 1]

    def __init__(
        self,
        classes: Sequence[str],
        backbone: str | nn.Module,
        *,
        pretrained: bool = True,
        backbone_stages: int = DEFAULTS.backbone_stages,
        backbone_side: int | None = DEFAULTS.backbone_side,
        pyramid: list[tuple[int, int]] | None = DEFAULTS.pyramid,
        margin: float = DEFAULTS.margin,
        whole_share: float = DEFAULTS.whole_share,
        C: float = DEFAULTS.C,
        examples: ExampleSource = DEFAULTS.examples,
        max_examples: int = DEFAULTS.max_examples,
        folds: int = DEFAULTS.folds,
    ) -> None:
        settings = ClassifierSettings(
            encoder="backbone",
            backbone=backbone if isinstance(backbone, str) else None,
            backbone_stages=backbone_stages,
            backbone_side=backbone_side,
            pyramid=pyramid,
            margin=margin,
            whole_share=whole_share,
            C=C,
            examples=examples,
            max_examples=max_examples,
            folds=folds,
        )
        network, stride, mean, std = (
            load_timm_model(backbone, backbone_stages, pretrained=pretrained)
            if isinstance(backbone, str)
            else copy_module(backbone)
        )
        super().__init__(classes, settings.resolve_defaults(stride))
        self.network = network.eval().requires_grad_(False)
        self.stride = stride
        statistics = torch.tensor([mean, std], device="cpu")
        self.register_buffer("pixel_statistics", statistics[..., None, None])
        self.is_channels_last = False  # so that the probes return the maps unpermuted
        self.is_channels_last, self.channel_counts = self._infer_map_layout()

    def _infer_map_layout(self) -> tuple[bool, list[int]]:
        """Return whether the network's maps are [B, h, w, C], and each map's channel count."""
        try:
            stages, enlarged_stages = self._run_probe(), self._run_probe(scale=2)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise ClodError(f"the backbone must take images of any size: {cause}") from error
        # The channel axis is the one whose length does not depend on the image's size.
        shape, enlarged_shape = stages[-1].shape, enlarged_stages[-1].shape
        is_channels_last = shape[1] != enlarged_shape[1] and shape[3] == enlarged_shape[3]
        return is_channels_last, [maps.shape[3 if is_channels_last else 1] for maps in stages]

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, because the network is frozen."""
        return super().train(False)

    @property
    def input_side(self) -> int:
        """The approximate length of the longer side of the network's input, in pixels."""
        return self.settings.get_backbone_side(self.stride)

    @property
    def dimensions(self) -> int:
        return self.cell_count * sum(self.channel_counts)

    @property
    def encoder_state(self) -> Any:
        # A module's code has no fingerprint, so its output for a fixed input identifies it.
        probe_output = None if self.settings.backbone else self._run_probe()
        return self.network, probe_output, get_field_values(self.settings, BackboneSettings)

    def estimate_memory(self, size: ImageSize) -> float:
        return _BYTES_PER_PIXEL * self.input_side**2

    @full_precision
    def _run_probe(self, scale: int = 1) -> list[Tensor]:
        """Return the feature maps of a fixed test pattern."""
        height, width = 3 * scale * self.stride, 4 * scale * self.stride
        ramp = torch.arange(3 * height * width, device=self.device).view(1, 3, height, width)
        return self._run_network(ramp.float().square().sin())

    def _run_network(self, images: Tensor) -> list[Tensor]:
        """Return each stage's feature maps [B, C, h, w] for normalized `images` [B, 3, H, W]."""
        output = self.network(images.to(self.pixel_statistics.dtype))
        if isinstance(output, dict):
            output = list(output.values())
        stages = list(output) if isinstance(output, list | tuple) else [output]
        if not stages or not all(isinstance(maps, Tensor) and maps.ndim == 4 for maps in stages):
            raise ClodError("the backbone must return feature maps [B, C, h, w] or [B, h, w, C]")
        return [maps.permute(0, 3, 1, 2) for maps in stages] if self.is_channels_last else stages

    def _preprocess_image(self, pixels: Tensor) -> Tensor:
        """Return `pixels` [3, H, W] in 0..255 as normalized [1, 3, h, w], in whole strides."""
        image_size = get_image_size(pixels)
        cell_counts = [
            round(length * self.input_side / max(image_size) / self.stride) for length in image_size
        ]
        input_size = [self.stride * max(count, _MIN_CELLS_PER_SIDE) for count in cell_counts]
        mean, std = self.pixel_statistics
        return (F.interpolate(pixels[None] / 255, input_size, mode="bilinear") - mean) / std

    def _encode_stack(self, images: Tensor) -> list[Tensor]:
        """Return each stage's bfloat16 feature maps [B, h, w, C] for preprocessed `images`."""
        dtype = _get_autocast_dtype(self.device) if self.settings.backbone else torch.float32
        use_autocast = dtype != torch.float32
        with torch.autocast(self.device.type, dtype if use_autocast else None, use_autocast):
            stages = self._run_network(images.contiguous(memory_format=torch.channels_last))
        stages = [maps.permute(0, 2, 3, 1).bfloat16().contiguous() for maps in stages]
        if not torch.stack([maps.isfinite().all() for maps in stages]).all():
            raise ClodError(
                "the backbone's feature maps hold NaN or infinity; its weights are "
                f"{self.pixel_statistics.dtype}"
            )
        return stages

    @full_precision
    def encode_batch(self, batch: ImageBatch, *, mirror: bool = False) -> FeatureMapBatch:
        resized, _ = shrink_batch(batch, self.input_side, mirror=mirror)
        images = [self._preprocess_image(pixels) for pixels in resized.unpack()]
        maps_by_image: dict[int, tuple[Tensor, ...]] = {}
        # Padding would change a feature map, so only images of one shape share a forward pass.
        for shape in {image.shape for image in images}:
            indices = [index for index, image in enumerate(images) if image.shape == shape]
            for chunk in iter_chunks(len(indices), 8 * shape.numel(), self.device):
                stages = self._encode_stack(torch.cat([images[index] for index in indices[chunk]]))
                maps_by_image.update(zip(indices[chunk], zip(*stages, strict=True), strict=True))
        maps_by_stage = zip(*(maps_by_image[index] for index in range(len(batch))), strict=True)
        return FeatureMapBatch([list(maps) for maps in maps_by_stage], batch.bounds[:, :2].long())

    def split_encoding(self, encoding: FeatureMapBatch) -> list[dict[str, Tensor]]:
        """Return each image's `size` and its maps [h, w, C], under keys such as "maps.0"."""
        return [
            {"size": size} | {f"maps.{stage}": values for stage, values in enumerate(maps)}
            for size, *maps in zip(encoding.sizes, *encoding.stages, strict=True)
        ]

    def join_encodings(self, records: Sequence[Mapping[str, Tensor]]) -> FeatureMapBatch:
        stages = [
            [record[f"maps.{stage}"].to(self.device) for record in records]
            for stage in range(len(self.channel_counts))
        ]
        sizes = torch.stack([record["size"] for record in records])
        return FeatureMapBatch(stages, sizes.to(self.device))

    def _compute_products(
        self, encoding: FeatureMapBatch, regions: Regions, weights: Tensor, scores: Tensor | None
    ) -> Tensor:
        boxes, image_index, labels = regions
        masks = None
        if scores is not None:
            points = make_lattice_points(encoding.sizes)
            masks = compute_support_masks(regions, scores, points, self.settings.margin)
        stages = [_pad_maps(maps) for maps in encoding.stages]
        relative_boxes = boxes / encoding.sizes.repeat(1, 2)[image_index]
        products = boxes.new_empty(labels.shape)
        for chunk in iter_chunks(len(boxes), self.dimensions, self.device):
            chunk_masks = None if masks is None else masks[chunk]
            arguments = relative_boxes[chunk], image_index[chunk], chunk_masks, self.settings.grids
            vectors = [pool_feature_maps(maps, sizes, *arguments) for maps, sizes in stages]
            products[chunk] = multiply_by_class_weights(
                torch.cat(vectors, 1), weights, labels[chunk]
            )
        return products

    def _iter_pooled(
        self, encoding: FeatureMapBatch, image_index: int, boxes: Tensor, make_masks: MaskFunction
    ) -> Iterator[Tensor]:
        size = encoding.sizes[image_index]
        feature_maps = [maps[image_index].float() for maps in encoding.stages]
        masks = make_masks(make_lattice_points(size))
        for chunk in iter_chunks(len(boxes), self.dimensions, self.device):
            chunk_masks = None if masks is None else masks[chunk]
            vectors = [
                ops.map_pool(feature_map, size, boxes[chunk], chunk_masks, self.settings.grids)
                for feature_map in feature_maps
            ]
            yield torch.cat(vectors, 1)
