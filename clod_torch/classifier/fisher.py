"""Regions as Fisher vectors of RootSIFT and color descriptors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch import ops
from clod_torch.classifier.base import DEFAULTS
from clod_torch.classifier.local import DescriptorEncoder, ImageCodes, LocalClassifier
from clod_torch.config import ClassifierSettings, ExampleSource, FisherSettings, get_field_values
from clod_torch.ops.encoding.kmeans import iter_kmeans
from clod_torch.ops.encoding.region_scores import (
    RESIDUAL_STEPS,
    Pooler,
    make_fisher_pooler,
    score_fisher_regions,
)
from clod_torch.ops.encoding.regions import CodeTable, Regions
from clod_torch.ops.numerics import full_precision
from clod_torch.structures import Metrics

_PCA_DIMENSIONS = {"sift": 64, "colour": 32}
_OUTPUT_SCALES = {"sift": 1.0, "colour": 0.5**0.5}
#: Bounds the slope of the signed square root at 0.
_SQRT_OFFSET = 1e-3
#: Pseudo-observations with the variance of all samples, which regularize a small or flat cluster.
_PRIOR_COUNT = 5


class FisherEncoder(DescriptorEncoder):
    """Codes a descriptor as its nearest Gaussian, and its standardized residual from that mean.

    The Gaussians are k-means clusters, after PCA, with diagonal covariances. The arguments are
    those of `DescriptorEncoder`.
    """

    mean: Tensor  # [D], subtracted before PCA
    projection: Tensor  # [D, d]
    deviations: Tensor  # [K, d], the Gaussians' standard deviations
    shares: Tensor  # [K], the mixture weights
    value_name = "residuals"
    size_setting = "fisher_words"

    def __init__(
        self,
        descriptor_type: str,
        settings: ClassifierSettings,
        sizes: Sequence[int],
        stride: int | None = None,
    ) -> None:
        super().__init__(descriptor_type, settings, sizes, stride)
        self.pca_dimensions = _PCA_DIMENSIONS[descriptor_type]
        self.width = 2 * self.pca_dimensions * settings.fisher_words
        self.register_empty_buffers("mean", "projection", "deviations", "shares")

    @property
    def fit_parameters(self) -> Any:
        return "fisher", self.settings.fisher_words, self.settings.kmeans_iterations

    @property
    def output_scale(self) -> float:
        return _OUTPUT_SCALES[self.descriptor_type]

    def _apply_square_root(self, descriptors: Tensor) -> Tensor:
        """Return RootSIFT, or signed square roots, so large values do not dominate distances."""
        if self.descriptor_type == "sift":
            return F.normalize(descriptors, 1).clamp_(min=1e-20).sqrt_()
        magnitudes = (descriptors.abs() + _SQRT_OFFSET).sqrt_().sub_(_SQRT_OFFSET**0.5)
        return magnitudes.copysign_(descriptors)

    @full_precision
    def iter_fit(self, samples: Tensor, iterations: int, seed: int) -> Iterator[Metrics]:
        projected = self._fit_pca(self._apply_square_root(self._prepare_samples(samples)))
        for clustering in iter_kmeans(projected, self.settings.fisher_words, iterations, seed):
            yield {"inertia": clustering.inertia / len(projected)}
        self.codebook, assignments, _ = clustering
        self._fit_deviations_and_weights(projected, assignments)

    def _fit_pca(self, descriptors: Tensor) -> Tensor:
        """Fit PCA to `descriptors`, which it centers in place, and return their projections."""
        self.mean = descriptors.mean(0)
        descriptors -= self.mean
        _, eigenvectors = torch.linalg.eigh((descriptors.T @ descriptors).double())
        self.projection = eigenvectors[:, -self.pca_dimensions :].float()
        return descriptors @ self.projection

    def _fit_deviations_and_weights(self, projected: Tensor, assignments: Tensor) -> None:
        word_count = self.settings.fisher_words
        squared_residuals = (projected - self.codebook[assignments]).square_()
        prior_variances = projected.square().mean(0).clamp(min=1e-6)
        sums = (_PRIOR_COUNT * prior_variances).repeat(word_count, 1)
        sums.index_add_(0, assignments, squared_residuals)
        counts = assignments.bincount(minlength=word_count) + _PRIOR_COUNT
        self.deviations = (sums / counts[:, None]).sqrt()
        self.shares = counts / counts.sum()

    def _encode_descriptors(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        projected = self._apply_square_root(descriptors).sub_(self.mean) @ self.projection.float()
        words = ops.nearest_words(projected, self.codebook.float())[:, 0]
        residuals = projected.sub_(self.codebook.index_select(0, words))
        residuals *= (RESIDUAL_STEPS / self.deviations.float()).index_select(0, words)
        return words.short(), residuals.round_().clamp_(-127, 127).char()

    def make_pooler(self, codes: ImageCodes) -> Pooler:
        return make_fisher_pooler(*codes, self.shares, self.settings.grids)

    def compute_products(
        self, codes: CodeTable, regions: Regions, masks: Tensor | None, weights: Tensor
    ) -> Tensor:
        grids = self.settings.grids
        return score_fisher_regions(codes, regions, masks, weights, self.shares, grids)


class FisherClassifier(LocalClassifier):
    """Linear SVMs on Fisher vectors: the most accurate classifier without pretrained weights.

    Scores are SVM margins. `ClassifierSettings` documents the keyword arguments; `examples`,
    `max_examples` and `folds` affect only `clod_torch.fit`.

    Args:
        classes: The class names, which labels index.
    """

    def __init__(
        self,
        classes: Sequence[str],
        *,
        fisher_words: int = DEFAULTS.fisher_words,
        fisher_sizes: Sequence[int] = DEFAULTS.fisher_sizes,
        fisher_stride: int = DEFAULTS.fisher_stride,
        colour_sizes: Sequence[int] = DEFAULTS.colour_sizes,
        max_side: int = DEFAULTS.max_side,
        codebook_samples: int = DEFAULTS.codebook_samples,
        kmeans_iterations: int = DEFAULTS.kmeans_iterations,
        pyramid: list[tuple[int, int]] | None = DEFAULTS.pyramid,
        margin: float = DEFAULTS.margin,
        whole_share: float = DEFAULTS.whole_share,
        C: float = DEFAULTS.C,
        examples: ExampleSource = DEFAULTS.examples,
        max_examples: int = DEFAULTS.max_examples,
        folds: int = DEFAULTS.folds,
    ) -> None:
        settings = ClassifierSettings(
            encoder="fisher",
            fisher_words=fisher_words,
            fisher_sizes=list(fisher_sizes),
            fisher_stride=fisher_stride,
            colour_sizes=list(colour_sizes),
            max_side=max_side,
            codebook_samples=codebook_samples,
            kmeans_iterations=kmeans_iterations,
            pyramid=pyramid,
            margin=margin,
            whole_share=whole_share,
            C=C,
            examples=examples,
            max_examples=max_examples,
            folds=folds,
        ).resolve_defaults()
        encoders = [
            FisherEncoder("sift", settings, settings.fisher_sizes, fisher_stride),
            FisherEncoder("colour", settings, settings.colour_sizes),
        ]
        super().__init__(classes, settings, encoders)

    @property
    def encoder_state(self) -> Any:
        fisher_settings = get_field_values(self.settings, FisherSettings)
        return self.vocabularies, fisher_settings, self.settings.max_side
