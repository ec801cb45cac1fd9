"""Spatial pyramid pooling of LLC codes, and scores that never store the pooled vectors."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.config import Pooling
from clod_torch.ops.backends.triton.launch import divide_up, get_options, launch
from clod_torch.ops.backends.triton.regions import (
    RUNTIME_INTEGERS,
    get_membership,
    get_region_arguments,
    load_rows,
)
from clod_torch.ops.encoding.llc import Codes
from clod_torch.ops.encoding.pooling import count_grid_cells
from clod_torch.ops.encoding.region_scores import Grids
from clod_torch.ops.encoding.regions import CodeTable, Regions


@triton.jit
def _log1p(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 1e-2, values * (1 - values * (0.5 - values / 3)), tl.log(1 + values))


@triton.jit(do_not_specialize=[*RUNTIME_INTEGERS, "weight_stride"])
def spm_kernel(
    code_weights: tl.tensor,
    words_by_count: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.int64,
    outputs: tl.tensor,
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
    NEIGHBORS: tl.constexpr,
    IS_MAX: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Pool BLOCK_N words, BLOCK_K entries of each at a time.

    Without `weights`, `outputs` is the pooled values [rows, words]. With them it is
    [word blocks, 2, rows]: their sum of squares, and their product with the SVM's weights.
    """
    row, image, label, cell, geometry = load_rows(
        boxes, image_index, labels, grid_cells, row_count, label_count, cell_count, BLOCK
    )
    lane = tl.arange(0, BLOCK_N * BLOCK_K)[None]
    lane_rank = tl.program_id(1) * BLOCK_N + lane // BLOCK_K
    rank = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None]
    squares, products = (
        tl.zeros([BLOCK, BLOCK_N], tl.float32),
        tl.zeros([BLOCK, BLOCK_N], tl.float32),
    )
    for current_image in range(tl.min(image), tl.max(image) + 1):
        first_word, is_active = current_image * word_count, image == current_image
        lane_word = tl.load(words_by_count + first_word + lane_rank, lane_rank < word_count, 0)
        first_entry = tl.load(word_starts + first_word + lane_word)
        end = tl.load(word_starts + first_word + lane_word + 1, lane_rank < word_count, 0)
        first_point = tl.load(point_starts + current_image)
        partials = tl.zeros([BLOCK, BLOCK_N * BLOCK_K], tl.float32)
        for step in range(0, tl.max(end - first_entry), BLOCK_K):
            position = first_entry + step + lane % BLOCK_K
            entry = tl.load(order + position, position < end, 0)
            values = tl.load(code_weights + entry, position < end, 0).to(tl.float32)
            is_member = get_membership(
                geometry,
                is_active,
                points,
                entry // NEIGHBORS,
                values > 0,
                first_point,
                masks,
                mask_stride,
            )
            member_values = tl.where(is_member, values, 0.0)
            partials = tl.maximum(partials, member_values) if IS_MAX else partials + member_values
        by_word = tl.reshape(partials, [BLOCK, BLOCK_N, BLOCK_K])
        pooled = tl.max(by_word, 2) if IS_MAX else _log1p(tl.sum(by_word, 2))
        word = tl.load(words_by_count + first_word + rank, rank < word_count, 0)
        if weights is None:
            valid = is_active & (row < row_count) & (rank < word_count)
            tl.store(outputs + row.to(tl.int64) * word_count + word, pooled, valid)
        else:
            pointer = weights + label * weight_stride + cell * word_count + word
            squares += pooled * pooled
            products += pooled * tl.load(pointer, pooled > 0, 0)
    if weights is not None:
        target = outputs + tl.program_id(1).to(tl.int64) * 2 * row_count + row
        tl.store(target, tl.sum(squares, 1, keep_dims=True), row < row_count)
        tl.store(target + row_count, tl.sum(products, 1, keep_dims=True), row < row_count)


def _run_kernel(
    codes: CodeTable,
    regions: Regions,
    masks: Tensor | None,
    weights: Tensor | None,
    grids: Grids,
    pooling: Pooling,
) -> Tensor:
    arguments, options = get_region_arguments(codes, regions, masks, grids), get_options(spm_kernel)
    row_count, word_blocks = arguments["row_count"], divide_up(codes.word_count, options["BLOCK_N"])
    # A program runs as long as its most frequent word, so it takes words of similar frequency.
    entry_counts = codes.word_index.starts.diff().view(-1, codes.word_count)
    words_by_count = entry_counts.int().argsort(dim=1, descending=True, stable=True)
    shape = (row_count, codes.word_count) if weights is None else (word_blocks, 2, row_count)
    outputs = regions.boxes.new_empty(shape, dtype=torch.float32)
    launch(
        spm_kernel,
        (divide_up(row_count, options["BLOCK"]), word_blocks),
        codes.values.contiguous(),
        words_by_count,
        *((None, 0) if weights is None else (weights, weights.stride(0))),
        outputs,
        NEIGHBORS=codes.words.shape[1],
        IS_MAX=pooling == "max",
        **arguments,
    )
    return outputs


def score_spm_regions(
    codes: CodeTable,
    regions: Regions,
    masks: Tensor | None,
    weights: Tensor,
    grids: Grids,
    pooling: Pooling,
) -> Tensor:
    """Replace `score_spm_regions`."""
    totals = _run_kernel(codes, regions, masks, weights, grids, pooling).sum(0)
    square_norms, products = totals.view(2, *regions.labels.shape, count_grid_cells(grids)).sum(3)
    return products / square_norms.sqrt().clamp_(min=1e-12)


def pool_spm(
    codes: Codes,
    points: Tensor,
    boxes: Tensor,
    word_count: int,
    masks: Tensor | None,
    grids: Grids,
    pooling: Pooling,
) -> Tensor:
    """Replace `spm_pool`."""
    table = CodeTable(codes.words, codes.weights, points, [len(points)], word_count)
    zeros = boxes.new_zeros(len(boxes), dtype=torch.long)
    pooled = _run_kernel(table, Regions(boxes, zeros, zeros[:, None]), masks, None, grids, pooling)
    vectors = pooled.view(len(boxes), count_grid_cells(grids) * word_count)
    return F.normalize(vectors, dim=1, out=vectors)
