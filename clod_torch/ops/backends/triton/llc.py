"""The local covariance matrices of LLC."""

import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.launch import divide_up, get_options, launch


@triton.jit(do_not_specialize=["vector_count"])
def covariance_kernel(
    vectors: tl.tensor,
    codebook: tl.tensor,
    words: tl.tensor,
    covariances: tl.tensor,
    vector_count: tl.int64,
    DIMENSIONS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write the inner products of each vector's offsets to its K words, [N, K, K]."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid, row = index < vector_count, tl.minimum(index, vector_count - 1)
    for i in range(K):
        first_word = codebook + tl.load(words + row * K + i) * DIMENSIONS
        for j in range(i + 1):
            second_word = codebook + tl.load(words + row * K + j) * DIMENSIONS
            products = tl.zeros([BLOCK, BLOCK_K], tl.float32)
            for first_axis in range(0, DIMENSIONS, BLOCK_K):
                axis = first_axis + tl.arange(0, BLOCK_K)[None]
                vector = tl.load(vectors + row * DIMENSIONS + axis, axis < DIMENSIONS, 0)
                first = tl.load(first_word + axis, axis < DIMENSIONS, 0) - vector
                products += first * (tl.load(second_word + axis, axis < DIMENSIONS, 0) - vector)
            total = tl.sum(products, 1, keep_dims=True)
            tl.store(covariances + (row * K + i) * K + j, total, valid)
            tl.store(covariances + (row * K + j) * K + i, total, valid)


def compute_covariances(vectors: Tensor, codebook: Tensor, words: Tensor) -> Tensor:
    """Replace `llc_encode`'s covariances, without gathering the words [N, k, D]."""
    (count, dimensions), k = vectors.shape, words.shape[1]
    covariances = vectors.new_empty(count, k, k)
    grid = (divide_up(count, get_options(covariance_kernel)["BLOCK"]),)
    inputs = vectors.contiguous(), codebook.contiguous(), words.contiguous()
    launch(covariance_kernel, grid, *inputs, covariances, count, DIMENSIONS=dimensions, K=k)
    return covariances
