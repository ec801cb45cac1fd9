"""Locality-constrained linear coding, or LLC (Wang et al., 2010)."""

from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.encoding.knn import CandidateWordIndex, nearest_words, search_word_index
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.validation import check_range, check_tensors


class Codes(NamedTuple):
    """Sparse LLC codes.

    Attributes:
        words: Integer tensor [..., N, k], each descriptor's nearest words, nearest first.
        weights: Float [..., N, k], their coefficients, which sum to 1 and may be negative.
    """

    words: Tensor
    weights: Tensor


def _solve_for_ones(matrices: Tensor) -> Tensor:
    """Solve `A w = 1` for positive definite `matrices` [N, k, k], by Gauss-Jordan elimination."""
    k = matrices.shape[1]
    system = matrices.new_ones(k, k + 1, len(matrices))
    system[:, :k] = matrices.permute(1, 2, 0)
    for pivot in range(k):
        row = system[pivot, pivot + 1 :] / system[pivot, pivot]
        system[:, pivot + 1 :].addcmul_(system[:, pivot, None].clone(), row, value=-1)
        system[pivot, pivot + 1 :] = row
    return system[:, k].T


def _compute_covariances(vectors: Tensor, codebook: Tensor, words: Tensor) -> Tensor:
    """Return Z Z^T [N, k, k], where Z is `codebook[words]` [N, k, D] minus `vectors` [N, D]."""
    k = words.shape[1]
    if (kernels := get_kernels(vectors.device)) and kernels.supports_knn(vectors, codebook, k):
        return kernels.compute_covariances(vectors, codebook, words)
    covariances = vectors.new_empty(len(vectors), k, k)
    for chunk in iter_chunks(len(vectors), 4 * k * vectors.shape[1], vectors.device):
        residuals = codebook.index_select(0, words[chunk].flatten()).unflatten(0, (-1, k))
        residuals -= vectors[chunk, None]
        torch.bmm(residuals, residuals.mT, out=covariances[chunk])
    return covariances


@check_tensors(descriptors="[..., D]", codebook="[V, D]")
@full_precision
def llc_encode(
    descriptors: Tensor,
    codebook: Tensor,
    neighbor_count: int = 5,
    ridge: float = 1e-4,
    shortlists: CandidateWordIndex | None = None,
) -> Codes:
    """Encode each descriptor as an affine combination of its nearest words.

    With Z the nearest words minus the descriptor and C = Z Z^T, the weights solve
    `(C + ridge * trace(C) * I) w = 1` and are then scaled to sum to 1.

    Args:
        descriptors: Tensor [..., N, D].
        codebook: Tensor [V, D], the visual words.
        neighbor_count: The number of words k in a code, at most V.
        ridge: The regularization strength, relative to trace(C).
        shortlists: An index from `build_word_index` for an approximate search, or None for an
            exact search.

    Returns:
        Word indices, int64 [..., N, k], nearest first, and their weights, float32 [..., N, k].
    """
    check_range("llc_encode", 1, len(codebook), neighbor_count=neighbor_count)
    vectors = descriptors.reshape(-1, codebook.shape[1]).float()
    codebook = codebook.float()
    if shortlists is None:
        words = nearest_words(vectors, codebook, neighbor_count)
    else:
        words = search_word_index(vectors, codebook, shortlists, neighbor_count)
    covariances = _compute_covariances(vectors, codebook, words)
    diagonals = covariances.diagonal(dim1=1, dim2=2)
    covariances /= diagonals.sum(1).clamp_(min=1e-20)[:, None, None]
    diagonals += ridge
    weights = _solve_for_ones(covariances)
    weights = weights / weights.sum(1, keepdim=True)
    shape = (*descriptors.shape[:-1], neighbor_count)
    return Codes(words.view(shape), weights.contiguous().view(shape))
