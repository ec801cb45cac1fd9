"""The deformable part model (DPM) detector."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.config import DetectorSettings
from clod_torch.detector import postprocessing, pruning
from clod_torch.detector.features import CellFeatures
from clod_torch.detector.loading import read_release5_mixtures, select_mixtures
from clod_torch.detector.placements import RootPlacements
from clod_torch.detector.pyramids import (
    PyramidBatch,
    compute_pyramids,
    count_pyramid_cells,
    estimate_pyramid_memory,
)
from clod_torch.detector.scanning import ComponentPairs, Scanner
from clod_torch.errors import ClodError
from clod_torch.fitted import FittedModule
from clod_torch.io import checkpoint
from clod_torch.io.files import PathLike, wrap_file_errors
from clod_torch.io.inputs import ImageInputs, convert_images
from clod_torch.ops.batching import map_batches
from clod_torch.ops.compilation import run_eagerly
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.image import shrink_size
from clod_torch.ops.image_batch import ImageBatch, shrink_batch
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.torch_private import get_tensor_version
from clod_torch.structures import Detections, DetectionTable, ImageSize, Mixture, select_prefix

_BYTES_PER_RESPONSE = 3  # float16, plus the distance transform's scratch memory
_SCANNER_LOCK = threading.Lock()  # on a CPU, batches run in threads


class DetectorOptions(TypedDict, total=False):
    """The fields of `DetectorSettings`, as keyword arguments."""

    score_threshold: float
    interval: int
    exhaustive: bool
    box_prediction: bool
    voting: bool | None
    max_side: int
    max_positions: int


class _CachedScanner(NamedTuple):
    buffer_versions: list[tuple[int, object]]
    buffers: list[Tensor]  # referenced so that their ids cannot be reused
    scanner: Scanner


class DeformablePartDetector(FittedModule):
    """A mixture of DPMs for each of several classes, scored together.

    Build one with `load`, `from_release5` or `from_mixtures`. Scores are SVM margins, which
    voting raises slightly. The buffers concatenate the `Mixture` fields of all classes, for K
    mirrored pairs of components in total.

    Args:
        classes: The class names, in label order.
        score_threshold: Detections must score above this.
        interval: Pyramid levels per octave.
        exhaustive: Score every position of every level exactly, instead of pruning.
        box_prediction: Predict each box from the positions of its parts.
        voting: Let overlapping windows adjust each box and raise its score. None means True.
        max_side: Larger images are downscaled to this many pixels before detection.
        max_positions: The maximum number of windows per class and image that reach NMS.

    Attributes:
        roots: [K, C, height, width], zero-padded to the largest root.
        sizes: [K, (width, height)], the roots' unpadded sizes in cells.
        labels: [K], each pair's class, ascending.
        training_images: The content ids of the training images, or None if they are unknown.
    """

    roots: Tensor
    sizes: Tensor
    parts: Tensor
    anchors: Tensor
    deformation: Tensor
    biases: Tensor
    regression: Tensor
    labels: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        *,
        score_threshold: float = DetectorSettings.score_threshold,
        interval: int = DetectorSettings.interval,
        exhaustive: bool = DetectorSettings.exhaustive,
        box_prediction: bool = DetectorSettings.box_prediction,
        voting: bool | None = DetectorSettings.voting,
        max_side: int = DetectorSettings.max_side,
        max_positions: int = DetectorSettings.max_positions,
    ) -> None:
        super().__init__()
        self.classes = list(classes)
        self.settings = DetectorSettings(
            score_threshold=score_threshold,
            interval=interval,
            exhaustive=exhaustive,
            box_prediction=box_prediction,
            voting=True if voting is None else voting,
            max_side=max_side,
            max_positions=max_positions,
        )
        self.features = CellFeatures()
        self.training_images: frozenset[str] | None = None
        self.register_empty_buffers(*Mixture._fields, "sizes", "labels")
        self._scanners: dict[bool, _CachedScanner] = {}

    @classmethod
    def from_mixtures(
        cls,
        mixtures: Mapping[str, Mixture],
        features: CellFeatures | None = None,
        **settings: Unpack[DetectorOptions],
    ) -> Self:
        """Build a detector from one model per class.

        Args:
            mixtures: The models by class name. Their parts must agree in number and size.
            features: The features that the filters apply to. Default: HOG.
            **settings: The constructor's keyword arguments.
        """
        models = list(mixtures.values())
        part_shapes = sorted({tuple(model.parts.shape[1:]) for model in models})
        if len(part_shapes) != 1:
            raise ClodError(f"mixtures must have one number and size of parts, got {part_shapes}")
        detector = cls(list(mixtures), **settings)
        roots = [root for model in models for root in model.roots]
        sizes = [(root.shape[2], root.shape[1]) for root in roots]
        width, height = map(max, zip(*sizes, strict=True))
        detector.roots = torch.stack(
            [F.pad(root, (0, width - root.shape[2], 0, height - root.shape[1])) for root in roots]
        )
        detector.sizes = torch.tensor(sizes, device=roots[0].device)
        labels = [label for label, model in enumerate(models) for _ in model.roots]
        detector.labels = detector.sizes.new_tensor(labels)
        for name in Mixture._fields[1:]:
            setattr(detector, name, torch.cat([getattr(model, name) for model in models]))
        detector.features = (features or detector.features).to(detector.device)
        return detector

    @classmethod
    def from_release5(
        cls,
        source: PathLike | Iterable[PathLike],
        *,
        classes: Sequence[str] | None = None,
        **settings: Unpack[DetectorOptions],
    ) -> Self:
        """Read voc-release5 models.

        Args:
            source: One or more `.mat` files, or directories of `<class>_final.mat` files.
            classes: The classes to keep, in label order. Default: all.
            **settings: The constructor's keyword arguments. `voting` defaults to False.
        """
        sources = [source] if isinstance(source, str | os.PathLike) else source
        paths = [Path(path) for path in sources]
        mixtures = select_mixtures(read_release5_mixtures(paths), classes, paths)
        options = settings | {"voting": bool(settings.get("voting"))}
        return cls.from_mixtures(mixtures, **options)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        classes: Sequence[str] | None = None,
        **settings: Unpack[DetectorOptions],
    ) -> Self:
        """Read a saved detector, or the detector of a saved `CLOD`.

        Args:
            path: A model directory, or "pretrained" for the model in the package.
            classes: The classes to keep, in label order. Default: all.
            **settings: Overrides of the saved settings. None keeps the saved value.
        """
        directory = checkpoint.resolve_model_directory(path)
        description, state = checkpoint.read_model(directory)
        if not description.get("detector"):
            raise ClodError(f"{directory}: the model has no detector of its own")
        format_errors = KeyError, TypeError, RuntimeError
        with wrap_file_errors(directory, "cannot read the model", *format_errors):
            saved = cls(description["classes"], **description["detector"])
            saved.load_state_dict(select_prefix(state, "detector"))
            training_images = checkpoint.parse_content_ids(description["detector_training_images"])

        mixtures = {name: saved.get_mixture(label) for label, name in enumerate(saved.classes)}
        mixtures = select_mixtures(mixtures, classes, [directory])
        overrides = {name: value for name, value in settings.items() if value is not None}
        options = description["detector"] | overrides
        detector = cls.from_mixtures(mixtures, saved.features, **options)
        detector.training_images = training_images
        return detector

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the detector to the directory `path`; `overwrite` replaces a model there."""
        self.require_fitted(self.roots)
        description = {
            "classes": self.classes,
            "detector": asdict(self.settings),
            "detector_training_images": checkpoint.format_content_ids(self.training_images),
        }
        state = self.state_dict(prefix="detector.")
        checkpoint.write_model(Path(path), description, state, overwrite)

    def get_mixture(self, label: int) -> Mixture:
        """Return the model of the class `label`, with unpadded roots."""
        class_mask = self.labels == label
        padded_roots = zip(self.roots[class_mask], self.sizes[class_mask].tolist(), strict=True)
        roots = [root[:, :height, :width] for root, (width, height) in padded_roots]
        return Mixture(roots, *(getattr(self, name)[class_mask] for name in Mixture._fields[1:]))

    def get_scanner(self, *, approximate: bool = False) -> Scanner:
        """Return a scanner for the filters, cached until a buffer changes.

        Args:
            approximate: Score in int8 on a CPU, or in float16 on a GPU.
        """
        self.require_fitted(self.roots)
        with _SCANNER_LOCK:
            buffers = list(self.buffers())
            # Inference tensors have no version counter.
            versions = [(id(tensor), get_tensor_version(tensor)) for tensor in buffers]
            cached = self._scanners.get(approximate)
            if cached is None or cached.buffer_versions != versions:
                cached = _CachedScanner(versions, buffers, self._build_scanner(approximate))
                self._scanners[approximate] = cached
            return cached.scanner

    def _build_scanner(self, approximate: bool) -> Scanner:
        pairs = ComponentPairs(
            roots=self.roots.float(),
            sizes=self.sizes,
            parts=self.parts.float(),
            anchors=self.anchors,
            deformation=self.deformation.float(),
            biases=self.biases.float(),
            labels=self.labels,
        )
        low_precision_dtype = torch.int8 if self.device.type == "cpu" else torch.float16
        compute_dtype = low_precision_dtype if approximate else None
        return Scanner(pairs, self.features.get_mirror_matrix(), compute_dtype)

    @run_eagerly
    @full_precision
    def forward(self, images: ImageInputs, *, parts: bool = False) -> list[Detections]:
        """Detect objects.

        Args:
            images: A list of images of any sizes: tensors [1 or 3, H, W] or RGB arrays [H, W, 3],
                uint8 or float in 0..1, PIL images, or paths.
            parts: Also return `parts` [N, P, 4], which are unclipped, and `components` [N].

        Returns:
            Each image's detections in its own pixels, by descending score.
        """

        def detect_images(batch: ImageBatch, _: list[int]) -> list[Detections]:
            return self.detect_batch(batch, parts=parts).to_list(len(batch))

        self.require_fitted(self.roots)
        return map_batches(detect_images, convert_images(images), self.device, self.estimate_memory)

    def estimate_memory(self, size: ImageSize) -> float:
        """Return the peak bytes that the Triton back end needs for one image of `size`."""
        size = shrink_size(size, self.settings.max_side)
        interval = self.settings.interval
        filter_count = 2 * self.parts.shape[:2].numel() + 2 * len(self.roots)
        response_count = filter_count * count_pyramid_cells(size, interval, padding=10)
        return estimate_pyramid_memory(size, interval) + _BYTES_PER_RESPONSE * response_count

    @full_precision
    def detect_batch(self, batch: ImageBatch, *, parts: bool = False) -> DetectionTable:
        """Return `forward`'s detections for a batch on this module's device, as one table."""
        settings = self.settings
        threshold = settings.score_threshold
        scanner = self.get_scanner()
        resized, scale_factors = shrink_batch(batch, settings.max_side)
        pyramids = PyramidBatch(
            [compute_pyramids(resized, self.features, settings.interval)], self.device, [len(batch)]
        )
        placements = self._search_placements(scanner, pyramids)
        windows = postprocessing.make_windows(scanner, pyramids, placements, resized.bounds)
        candidates = postprocessing.select_candidates(scanner, pyramids, windows, threshold)
        if settings.box_prediction:
            weights = self.regression.float()
            candidates = postprocessing.apply_box_prediction(candidates, windows, weights)
        if settings.voting:
            candidates = postprocessing.apply_voting(candidates, windows)
        rows = postprocessing.apply_final_nms(
            candidates, windows, threshold, after_voting=bool(settings.voting)
        )
        return postprocessing.make_detection_table(
            candidates, windows, rows, scanner.labels, scale_factors, parts=parts
        )

    def _search_placements(self, scanner: Scanner, pyramids: PyramidBatch) -> RootPlacements:
        """Return the placements above the threshold. The Triton back end never prunes."""
        settings = self.settings
        limits = settings.score_threshold, settings.max_positions
        can_prune = settings.interval >= pruning.MIN_INTERVAL and not get_kernels(self.device)
        if can_prune and not settings.exhaustive:
            return pruning.search_pruned(self.get_scanner(approximate=True), pyramids, *limits)
        return scanner.search_exhaustive(pyramids, *limits)
