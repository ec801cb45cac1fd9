"""The detector's cell features: HOG, or HOG and LBP concatenated and reduced by PCA."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.fitted import FittedModule
from clod_torch.ops.features.hog import HOG_CHANNELS, HOG_MIRROR, compute_hog_maps
from clod_torch.ops.features.lbp import LBP_MIRROR, compute_lbp_maps
from clod_torch.ops.image import Sizes
from clod_torch.ops.numerics import full_precision

_HOG_DIMENSIONS = HOG_CHANNELS - 1  # without the truncation channel
#: The permutation of the HOG and LBP channels that a horizontal flip of the image causes.
_HOG_LBP_MIRROR = [
    *HOG_MIRROR[:_HOG_DIMENSIONS],
    *(_HOG_DIMENSIONS + channel for channel in LBP_MIRROR),
]


def compute_hog_lbp_maps(
    pixels: Tensor, cell_sizes: Sequence[int], sizes: Sizes | None = None
) -> list[Tensor]:
    """Return each cell's 31 HOG and 59 LBP channels.

    Args:
        pixels: Float images [B, C, H, W] in 0..255.
        cell_sizes: The side of a cell in pixels, for each map.
        sizes: Each image's size, if the batch is padded.

    Returns:
        A map [B, 90, rows, columns] for each cell size.
    """
    hog_maps = compute_hog_maps(pixels, cell_sizes, sizes)
    lbp_maps = compute_lbp_maps(pixels, cell_sizes, sizes)
    return [
        torch.cat([hog[:, :_HOG_DIMENSIONS], lbp], 1)
        for hog, lbp in zip(hog_maps, lbp_maps, strict=True)
    ]


class CellFeatures(FittedModule):
    """A feature function for `feature_pyramid`: HOG, or after `fit` a PCA of HOG and LBP.

    The last channel is always the truncation feature, which marks cells outside the image.

    Attributes:
        projection: [90, D], the PCA axes.
        offset: [D], added after the projection to center the features.
        parity: [D], 1 for a channel that is invariant to mirroring, -1 for one that it negates.
    """

    projection: Tensor
    offset: Tensor
    parity: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_empty_buffers("projection", "offset", "parity")

    @property
    def with_lbp(self) -> bool:
        return len(self.parity) > 0

    @property
    def channels(self) -> int:
        """The number of output channels, including the truncation feature."""
        return len(self.parity) + 1 if self.with_lbp else HOG_CHANNELS

    def get_mirror_matrix(self) -> Tensor:
        """Return the matrix [C, C] that maps a cell's channels to those of its mirror image."""
        if self.with_lbp:
            return F.pad(self.parity.float(), (0, 1), value=1).diag()
        return torch.eye(HOG_CHANNELS, device=self.device)[list(HOG_MIRROR)]

    @full_precision
    def fit(self, cells: Tensor, dimensions: int, lbp_weight: float) -> float:
        """Fit the PCA to `cells` and their mirror images.

        The symmetric and antisymmetric subspaces are decomposed separately, so that every axis
        lies in exactly one of them and a mirrored filter is exact.

        Args:
            cells: [N, 90], from `compute_hog_lbp_maps`.
            dimensions: The number of axes to keep.
            lbp_weight: The scale of the LBP channels relative to HOG.

        Returns:
            The fraction of the variance that the axes explain.
        """
        input_dimensions = len(_HOG_LBP_MIRROR)
        scale = torch.full((input_dimensions,), lbp_weight, device=self.device).double()
        scale[:_HOG_DIMENSIONS] = 1
        samples = cells.to(scale) * scale
        samples = torch.cat([samples, samples[:, _HOG_LBP_MIRROR]])
        covariance = samples.T.cov()

        symmetric_variances, symmetric_axes = _decompose_subspace(covariance, parity=1)
        antisymmetric_variances, antisymmetric_axes = _decompose_subspace(covariance, parity=-1)
        all_variances = torch.cat([symmetric_variances, antisymmetric_variances])
        variances, axis_indices = all_variances.topk(dimensions)
        axes = torch.cat([symmetric_axes, antisymmetric_axes], 1)[:, axis_indices]

        self.parity = torch.where(axis_indices < input_dimensions, 1.0, -1.0)
        self.projection = (scale[:, None] * axes).float()
        self.offset = (samples.mean(0) @ axes).float() * -(self.parity > 0).float()
        return float(variances.sum() / covariance.trace().clamp(min=1e-12))

    def project(self, cells: Tensor) -> Tensor:
        """Map HOG and LBP cells [..., 90] to [..., C], with the truncation feature at 0."""
        weight = F.pad(self.projection.float(), (0, 1))
        bias = F.pad(self.offset.float(), (0, 1))
        return (cells @ weight).add_(bias)

    def unproject(self, filters: Tensor) -> Tensor:
        """Map filters [..., C, h, w] to weights on the 31 HOG channels, then any LBP channels."""
        filters = filters[..., :-1, :, :]
        if not self.with_lbp:
            return filters
        return torch.einsum("jc,...chw->...jhw", self.projection.float(), filters)

    @full_precision
    def forward(
        self, pixels: Tensor, cell_sizes: Sequence[int], sizes: Sizes | None = None
    ) -> list[Tensor]:
        """Return a map [B, C, rows, columns] for each cell size; see `compute_hog_lbp_maps`."""
        if not self.with_lbp:
            return compute_hog_maps(pixels, cell_sizes, sizes)
        return [
            self.project(maps.flatten(2).mT).mT.unflatten(2, maps.shape[2:])
            for maps in compute_hog_lbp_maps(pixels, cell_sizes, sizes)
        ]


def _decompose_subspace(covariance: Tensor, parity: int) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues [90] and eigenvectors [90, 90] in the subspace of one `parity`."""
    identity = covariance.new_ones(len(covariance)).diag()
    projector = (identity + parity * identity[_HOG_LBP_MIRROR]) / 2
    # The complement gets eigenvalue -1, which ranks it after every axis of this subspace.
    complement = identity - projector
    eigenvalues, eigenvectors = torch.linalg.eigh(projector @ covariance @ projector - complement)
    return eigenvalues, projector @ eigenvectors
