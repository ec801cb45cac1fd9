"""Fisher-vector scores that never store a Fisher vector."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.launch import divide_up, get_options, launch
from clod_torch.ops.backends.triton.regions import (
    RUNTIME_INTEGERS,
    get_membership,
    get_region_arguments,
    load_rows,
)
from clod_torch.ops.encoding.region_scores import RESIDUAL_STEPS, Grids
from clod_torch.ops.encoding.regions import CodeTable, Regions

_STEPS = tl.constexpr(RESIDUAL_STEPS)


@triton.jit
def _signed_sqrt(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 0, -1.0, 1.0) * tl.sqrt(tl.abs(values))


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def fisher_kernel(
    residuals: tl.tensor,
    mixture_weights: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.int64,
    totals: tl.tensor,
    points: tl.tensor,
    point_starts: tl.tensor,
    order: tl.tensor,
    word_starts: tl.tensor,
    boxes: tl.tensor,
    image_index: tl.tensor,
    labels: tl.tensor,
    grid_cells: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.int64,
    row_count: tl.int32,
    label_count: tl.int32,
    cell_count: tl.int32,
    word_count: tl.int32,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """For one word, write each row's squared norm and its product with the SVM's weights.

    `totals` is [words, 2, rows]. Sums over the points are matrix products of small integers, so
    they are exact in float16 operands.
    """
    row, image, label, cell, geometry = load_rows(
        boxes, image_index, labels, grid_cells, row_count, label_count, cell_count, BLOCK
    )
    word, axis = tl.program_id(1), tl.arange(0, AXES)[None]
    means, variances = tl.zeros([BLOCK, AXES], tl.float32), tl.zeros([BLOCK, AXES], tl.float32)
    for current_image in range(tl.min(image), tl.max(image) + 1):
        bounds = word_starts + current_image * word_count + word
        first_point, end = tl.load(point_starts + current_image), tl.load(bounds + 1)
        for start in range(tl.load(bounds), end, BLOCK_K):
            entry = start + tl.arange(0, BLOCK_K)
            point = tl.load(order + entry, entry < end, 0)
            members = get_membership(
                geometry,
                image == current_image,
                points,
                point[None],
                (entry < end)[None],
                first_point,
                masks,
                mask_stride,
            ).to(tl.float16)
            values = tl.load(residuals + point[:, None] * AXES + axis).to(tl.float32)
            squares = values * values - _STEPS * _STEPS
            rounded_squares = squares.to(tl.float16)
            means = tl.dot(members, values.to(tl.float16), means)
            variances = tl.dot(members, rounded_squares, variances)
            variances = tl.dot(members, (squares - rounded_squares).to(tl.float16), variances)
    scale = tl.rsqrt(tl.load(mixture_weights + word)) / _STEPS
    means, variances = means * scale, variances * (scale * 0.7071067812 / _STEPS)
    pointer = weights + label * weight_stride + (cell * word_count + word) * (2 * AXES) + axis
    products = _signed_sqrt(means) * tl.load(pointer)
    products += _signed_sqrt(variances) * tl.load(pointer + AXES)
    target = totals + word.to(tl.int64) * 2 * row_count + row
    tl.store(target, tl.sum(tl.abs(means) + tl.abs(variances), 1, keep_dims=True), row < row_count)
    tl.store(target + row_count, tl.sum(products, 1, keep_dims=True), row < row_count)


def score_fisher_regions(
    codes: CodeTable,
    regions: Regions,
    masks: Tensor | None,
    weights: Tensor,
    mixture_weights: Tensor,
    grids: Grids,
) -> Tensor:
    """Replace `score_fisher_regions`."""
    arguments = get_region_arguments(codes, regions, masks, grids)
    row_count, cell_count = arguments["row_count"], arguments["cell_count"]
    totals = weights.new_empty(codes.word_count, 2, row_count, dtype=torch.float32)
    launch(
        fisher_kernel,
        (divide_up(row_count, get_options(fisher_kernel)["BLOCK"]), codes.word_count),
        *(codes.values.contiguous(), mixture_weights.float(), weights, weights.stride(0), totals),
        AXES=codes.values.shape[1],
        **arguments,
    )
    square_norms, products = totals.sum(0).view(2, *regions.labels.shape, cell_count)
    return (products * (square_norms * cell_count).clamp_(min=1e-20).rsqrt_()).sum(2)
