"""Fisher vectors with hard assignment."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.encoding.pooling import DEFAULT_GRIDS, count_grid_cells, iter_cell_assignments
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.validation import check_range, check_tensors


@check_tensors(residuals="float [M, D]", mixture_weights="float [M]")
def fisher_gradients(residuals: Tensor, mixture_weights: Tensor) -> Tensor:
    """Compute each descriptor's log-likelihood gradient for the Gaussian that it is assigned to.

    Args:
        residuals: Float [M, D], (descriptor - mean) / standard deviation.
        mixture_weights: Float [M], the weight of each descriptor's Gaussian.

    Returns:
        Tensor [M, 2 * D]: the gradient with respect to the mean, then to the standard deviation,
        each divided by the square root of its Fisher information.
    """
    std_gradients = residuals.square().sub_(1).mul_(0.5**0.5)
    return torch.cat([residuals, std_gradients], 1).mul_(mixture_weights.rsqrt()[:, None])


def _normalize_sums(sums: Tensor, out: Tensor) -> None:
    """Write the power- and L2-normalized `sums` [R, cells, N] to `out`, overwriting `sums`."""
    # `sqrt` is slow on zeros, so they are clamped here and restored by the sign.
    magnitudes = torch.abs(sums, out=out).clamp_(min=1e-20)
    scale = (magnitudes.sum(2, keepdim=True) * sums.shape[1]).rsqrt_()
    magnitudes.sqrt_().mul_(sums.sign_()).mul_(scale)


@check_tensors(
    gradients="float [M, D]",
    words="integer [M]",
    points="[M, 2]",
    boxes="[R, 4]",
    masks="bool [R, M]",
)
@full_precision
def fisher_pool(
    gradients: Tensor,
    words: Tensor,
    points: Tensor,
    boxes: Tensor,
    word_count: int,
    masks: Tensor | None = None,
    grids: Sequence[tuple[int, int]] = DEFAULT_GRIDS,
) -> Tensor:
    """Pool one image's gradients into a spatial pyramid of Fisher vectors for each region.

    Gradients are summed by cell and word, and each sum is replaced by its signed square root.

    Args:
        gradients: Float [M, D], from `fisher_gradients`.
        words: Integer tensor [M], the index of each descriptor's Gaussian.
        points: [M, (x, y)], the descriptors' centers.
        boxes: [R, 4], the box on which each region's grids lie.
        word_count: The number of Gaussians.
        masks: Bool [R, M], the points of each region, or None for those in its box. A point
            outside the box is assigned to the nearest cell.
        grids: The (rows, columns) of each level of the spatial pyramid.

    Returns:
        Tensor [R, cells * word_count * D], ordered by grid, row, column, then word. A cell has L2
        norm `1 / sqrt(cells)`, or is zero if it has no points.
    """
    check_range("fisher_pool", 1, word_count=word_count)
    cell_count = count_grid_cells(grids)
    pooled = gradients.new_empty(len(boxes), cell_count, word_count * gradients.shape[1])
    for chunk, point_index, grid_cells in iter_cell_assignments(points, boxes, masks, grids):
        # There is one embedding bag for each (region, cell, word).
        bag_ids = torch.stack(grid_cells) * word_count + words.index_select(0, point_index)
        bag_ids = bag_ids.flatten().int()
        bag_sizes = bag_ids.bincount(minlength=(chunk.stop - chunk.start) * cell_count * word_count)
        bag_offsets = bag_sizes.cumsum(0) - bag_sizes
        sorted_points = point_index.repeat(len(grids)).index_select(0, bag_ids.argsort(stable=True))
        sums = F.embedding_bag(sorted_points, gradients, bag_offsets, mode="sum")
        _normalize_sums(sums.view_as(pooled[chunk]), out=pooled[chunk])
    return pooled.flatten(1)
