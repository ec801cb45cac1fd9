"""One-dimensional Winograd correlation, F(9 - h, h), in tiles of 8 rows."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.ops.dpm.column_correlation import conv2d_channels_last
from clod_torch.ops.numerics import gather_weighted_sum

_INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity
_TILE_HEIGHT = len(_INTERPOLATION_POINTS) + 1


class _TransformedMaps(NamedTuple):
    """Input `tiles` [B, tiles, W, 8 * C], and the taps that transform their products back."""

    tiles: Tensor
    output_taps: list[Tensor]
    output_height: int


@cache
def _get_vandermonde_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix [8, coefficient_count] that evaluates a polynomial at the points."""
    powers = range(coefficient_count)
    rows: list[list[float]] = [
        [point**power for power in powers] for point in _INTERPOLATION_POINTS
    ]
    rows.append([0.0] * (coefficient_count - 1) + [1.0])
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def _make_flat_indices(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.int32, device="cpu").view(shape)


def _broadcast_taps(indices: Tensor, weights: Tensor) -> list[Tensor]:
    """Return the `index` and `weight` [M, T] arguments of `gather_weighted_sum`."""
    return [taps.flatten(0, -2) for taps in torch.broadcast_tensors(indices, weights)]


class WinogradCorrelator:
    """A `ColumnCorrelator`. With kernels of 6 rows, 3 outputs take 8 products instead of 18."""

    def __init__(self, kernels: Tensor) -> None:
        self.height = kernels.shape[1]
        self.outputs_per_tile = _TILE_HEIGHT + 1 - self.height
        self.input_transform = _get_vandermonde_matrix(_TILE_HEIGHT).inverse().T.float()
        self.output_transform = _get_vandermonde_matrix(self.outputs_per_tile).T.float()
        kernel_transform = _get_vandermonde_matrix(self.height)
        self.kernels = torch.einsum("kh,nhc->knc", kernel_transform, kernels.double()).float()

    def prepare(self, maps: Tensor) -> _TransformedMaps:
        batch_size, height, width, _ = maps.shape
        output_height = height - self.height + 1
        tile_count = math.ceil(output_height / self.outputs_per_tile)
        # The last row is padding, so it replaces the rows beyond it.
        rows = torch.arange(tile_count * self.outputs_per_tile + self.height - 1, device="cpu")
        cells = _make_flat_indices(batch_size, height, width)[:, rows.clamp(max=height - 1)]
        tile_cells = cells.unfold(1, _TILE_HEIGHT, self.outputs_per_tile)
        input_taps = _broadcast_taps(tile_cells[:, :, :, None], self.input_transform)
        tiles = gather_weighted_sum(maps.flatten(0, 2), 0, *input_taps)
        product_indices = _make_flat_indices(batch_size, tile_count, 1, width, _TILE_HEIGHT)
        output_taps = _broadcast_taps(product_indices, self.output_transform[:, None])
        tiles = tiles.view(batch_size, tile_count, width, -1)
        return _TransformedMaps(tiles, output_taps, output_height)

    def correlate(self, prepared: _TransformedMaps, kernel_slice: slice) -> Tensor:
        kernels = self.kernels[:, kernel_slice]
        kernel_count = kernels.shape[1]
        batch_size, _, width, _ = prepared.tiles.shape
        # As in `compute_inner_products`, the dilation only keeps torch from using BLAS.
        products = conv2d_channels_last(
            prepared.tiles, kernels.flatten(0, 1)[:, None, None], groups=_TILE_HEIGHT, dilation=2
        )
        products = products.reshape(-1, kernel_count)
        responses = gather_weighted_sum(products, 0, *prepared.output_taps)
        return responses.view(batch_size, -1, width, kernel_count)[:, : prepared.output_height]
