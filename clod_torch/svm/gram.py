"""The Gram matrix of high-dimensional examples, computed in tiles without a copy of them."""

from collections.abc import Iterator
from itertools import combinations, combinations_with_replacement

import torch
from torch import Tensor

from clod_torch.ops.numerics import compute_inner_products
from clod_torch.ops.torch_private import matmul_int8
from clod_torch.structures import Metrics

_MIN_TILE_SIZE = 256
_MAX_TILE_SIZE = 1920  # the allocator reuses the memory of a square tile, even in float64


def iter_centered_blocks(x: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Split `x` [N, D] into blocks of columns.

    Yields:
        A centered copy [N, B] of each block in `dtype`, and its column means [B].
    """
    for columns in x.split(_MAX_TILE_SIZE, 1):
        block = columns.to(dtype, copy=True, memory_format=torch.contiguous_format)
        mean = block.mean(0)
        yield block.sub_(mean), mean


def fill_gram_matrix(gram: Tensor, x: Tensor, *, quantize: bool) -> Iterator[Metrics]:
    """Compute the inner products of the rows of `x`, after subtracting its column means.

    Args:
        gram: Tensor [N, N], overwritten with the result.
        x: Tensor [N, D].
        quantize: Whether to quantize the rows to int8 first. Requires a CPU.

    Yields:
        The fraction of columns processed, under the key `gram`.
    """
    tile_size = min(max(len(x) // 3 + 1, _MIN_TILE_SIZE), _MAX_TILE_SIZE)
    tiles = [slice(start, start + tile_size) for start in range(0, len(x), tile_size)]
    gram.zero_()
    for block_count, (block, _) in enumerate(iter_centered_blocks(x, gram.dtype), 1):
        if quantize:
            block, scales = _quantize_rows(block)
        for rows, columns in combinations_with_replacement(tiles, 2):
            if quantize:
                products = matmul_int8(block[rows], block[columns]).float().mul_(scales[columns])
                gram[rows, columns].addcmul_(products, scales[rows, None])
            else:
                gram[rows, columns] += compute_inner_products(block[rows], block[columns])
        yield {"gram": min(block_count * _MAX_TILE_SIZE / x.shape[1], 1.0)}
    for rows, columns in combinations(tiles, 2):
        gram[columns, rows] = gram[rows, columns].T


def _quantize_rows(block: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values [N, B] and their symmetric scales [N]. Overwrites `block`."""
    scales = block.amax(1).maximum(-block.amin(1)).clamp_(min=1e-30) / 127
    return block.div_(scales[:, None]).round_().char(), scales
