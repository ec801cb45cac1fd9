"""Nearest-neighbor search in a codebook: exact, or approximate with a two-level index."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.numerics import compute_inner_products, full_precision, get_low_precision_dtype
from clod_torch.ops.validation import check_range, check_tensors

_GROUP_SIZE = 16  # scores that are reduced to one maximum in `_select_top_k`
_BLOCK_SIZE = 128  # vectors that `search_word_index` compares with one shortlist at a time


def _select_top_k(scores: Tensor, k: int) -> Tensor:
    """Return the rows [k, N] of each column's largest `scores` [V, N], in descending order.

    They lie in the k groups of rows with the largest maxima, and `amax` is far faster than `topk`.
    """
    group_count, remainder = divmod(len(scores), _GROUP_SIZE)
    if group_count < 4 * k:
        return scores.topk(k, dim=0).indices
    grouped_row_count = group_count * _GROUP_SIZE
    group_maxima = scores[:grouped_row_count].unflatten(0, (_GROUP_SIZE, group_count)).amax(0)
    top_groups = _select_top_k(group_maxima, k)
    row_offsets = torch.arange(0, grouped_row_count, group_count, device=scores.device)
    rows = (top_groups + row_offsets[:, None, None]).flatten(0, 1)
    if remainder:
        ungrouped_rows = torch.arange(grouped_row_count, len(scores), device=scores.device)
        rows = torch.cat([rows, ungrouped_rows[:, None].expand(-1, scores.shape[1])])
    return rows.gather(0, scores.gather(0, rows).topk(k, dim=0).indices)


@check_tensors(vectors="float [N, D]", codebook="float [V, D]")
@full_precision
def nearest_words(vectors: Tensor, codebook: Tensor, k: int = 1) -> Tensor:
    """Find the `k` nearest words of each vector, by exhaustive Euclidean search.

    Args:
        vectors: Float [N, D].
        codebook: Float [V, D], the visual words.
        k: The number of neighbors, at most V.

    Returns:
        Word indices, int64 [N, k], nearest first. The order of equidistant words is unspecified.
    """
    check_range("nearest_words", 1, len(codebook), k=k)
    if (kernels := get_kernels(vectors.device)) and kernels.supports_knn(vectors, codebook, k):
        return kernels.find_nearest_words(vectors, codebook, k)
    # The nearest word w maximizes w . x - |w|^2 / 2, which is [w, -|w|^2 / 2] . [x, 1].
    augmented_words = torch.cat([codebook, codebook.square().sum(1, keepdim=True) / -2], 1)
    indices = torch.empty(len(vectors), k, dtype=torch.long, device=vectors.device)
    for chunk in iter_chunks(len(vectors), max(len(codebook), 2048), vectors.device, multiple=64):
        scores = compute_inner_products(augmented_words, F.pad(vectors[chunk], (0, 1), value=1))
        indices[chunk] = _select_top_k(scores, k).T
    return indices


class CandidateWordIndex(NamedTuple):
    """An IVF-style index: a vector is compared with the shortlist of its nearest coarse center.

    Attributes:
        centres: Float32 [G, D], the coarse centers.
        words: Integer tensor [G, S], each center's shortlist of codebook indices.
    """

    centres: Tensor
    words: Tensor


@check_tensors(samples="float [N, D]", codebook="float [V, D]", centers="float [G, D]")
@full_precision
def build_word_index(
    samples: Tensor, codebook: Tensor, centers: Tensor, shortlist_size: int, k: int
) -> CandidateWordIndex:
    """Build an index for the approximate nearest-word search of `llc_encode`.

    Each sample votes for its `k` nearest words at its nearest center. A center's shortlist is the
    words with the most votes; ties go to the word that is nearer to the center.

    Args:
        samples: Float [N, D], distributed like the vectors that will be searched for.
        codebook: Float [V, D], the visual words.
        centers: Float [G, D], the coarse centers.
        shortlist_size: The number of words for each center, at most V.
        k: The number of words for which a sample votes.

    Returns:
        `centers`, and their shortlists, int64 [G, shortlist_size].
    """
    check_range("build_word_index", 1, len(codebook), shortlist_size=shortlist_size, k=k)
    votes = nearest_words(samples, centers) * len(codebook) + nearest_words(samples, codebook, k)
    vote_counts = votes.flatten().bincount(minlength=len(centers) * len(codebook))
    tie_breakers = 1 / (2 + torch.cdist(centers, codebook))  # less than one vote
    priorities = vote_counts.view_as(tie_breakers) + tie_breakers
    return CandidateWordIndex(centers, priorities.topk(shortlist_size, dim=1).indices)


def _select_approximate_top_k(scores: Tensor, k: int) -> Tensor:
    """Return the indices [B, N, k] of the largest `scores` [B, S, N] along S, descending.

    Each score's lowest bits are replaced by its index, so that `amax`, which is fast, finds both.
    At least 8 significant bits are compared. Float32 `scores` are overwritten.
    """
    index_mask = (1 << (scores.shape[1] - 1).bit_length()) - 1
    keys = scores.float()
    bits = keys.view(torch.int32)
    if scores.dtype != torch.bfloat16:  # whose low 16 bits are already zero
        bits &= ~index_mask
    bits |= torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)[:, None]
    indices = []
    for _ in range(k):
        indices.append(keys.amax(1).view(torch.int32).bitwise_and_(index_mask).long())
        keys.scatter_(1, indices[-1][:, None], -torch.inf)
    return torch.stack(indices, 2)


def _find_nearest_centers(
    vectors: Tensor, centers: Tensor, origin: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return each vector's nearest center [N], computed in `dtype` relative to `origin` [D]."""
    centers = centers - origin
    bias = (centers.square().sum(1, keepdim=True) / -2).to(dtype)
    centers = centers.to(dtype)
    center_ids = torch.empty(len(vectors), dtype=torch.long, device=vectors.device)
    for chunk in iter_chunks(len(vectors), 8 * len(centers), vectors.device):
        scores = torch.addmm(bias, centers, (vectors[chunk] - origin).to(dtype).T)
        center_ids[chunk] = _select_approximate_top_k(scores[None], 1).flatten()
    return center_ids


class _Blocks(NamedTuple):
    """Vectors grouped by center, and padded to whole blocks so that all blocks form one batch.

    Attributes:
        center_ids: [blocks], the center of each block.
        vector_indices: [blocks, _BLOCK_SIZE], its vectors. Padding refers to vector 0.
        slots: [N], each vector's position in `vector_indices.flatten()`.
    """

    center_ids: Tensor
    vector_indices: Tensor
    slots: Tensor


def _group_into_blocks(center_ids: Tensor, center_count: int) -> _Blocks:
    sorted_ids, order = center_ids.short().sort(stable=True)
    vector_counts = sorted_ids.bincount(minlength=center_count)
    block_counts = (vector_counts + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    padding = block_counts * _BLOCK_SIZE - vector_counts
    preceding_padding = (padding.cumsum(0) - padding)[sorted_ids.long()]
    sorted_slots = torch.arange(len(order), device=order.device) + preceding_padding
    block_center_ids = torch.repeat_interleave(block_counts)
    vector_indices = order.new_zeros(len(block_center_ids) * _BLOCK_SIZE)
    vector_indices.index_copy_(0, sorted_slots, order)
    slots = torch.empty_like(sorted_slots).index_copy_(0, order, sorted_slots)
    return _Blocks(block_center_ids, vector_indices.view(-1, _BLOCK_SIZE), slots)


@full_precision
def search_word_index(
    vectors: Tensor, codebook: Tensor, index: CandidateWordIndex, k: int
) -> Tensor:
    """Return `nearest_words` [N, k] within the shortlist of each vector's nearest center.

    The torch back end compares distances in 16 bits where the hardware supports it.
    """
    if (kernels := get_kernels(vectors.device)) and kernels.supports_knn(vectors, codebook, k):
        return kernels.find_nearest_words(vectors, codebook, k, index)
    dtype = get_low_precision_dtype(vectors.device)
    centers, shortlists = index.centres, index.words.long()
    origin = centers.mean(0)
    blocks = _group_into_blocks(
        _find_nearest_centers(vectors, centers, origin, dtype), len(centers)
    )

    # With center c, word w scores (w - origin) . (x - c) - |w - c|^2 / 2. Both terms are small,
    # which limits the rounding error in `dtype`.
    bias = torch.addmm(codebook.square().sum(1) / -2, centers, codebook.T).gather(1, shortlists)
    bias = (bias - centers.square().sum(1, keepdim=True) / 2).to(dtype)
    centered_words = (codebook - origin).to(dtype)

    block_count = len(blocks.center_ids)
    neighbors = blocks.vector_indices.new_empty(block_count, _BLOCK_SIZE, k)
    for chunk in iter_chunks(block_count, 4 * shortlists.shape[1] * _BLOCK_SIZE, vectors.device):
        center_ids = blocks.center_ids[chunk]
        word_indices = shortlists[center_ids]
        residuals = _gather_rows(vectors, blocks.vector_indices[chunk])
        residuals = residuals.sub_(centers[center_ids, None]).to(dtype)
        scores = torch.baddbmm(
            bias[center_ids, :, None], _gather_rows(centered_words, word_indices), residuals.mT
        )
        positions = _select_approximate_top_k(scores, k).flatten(1)
        neighbors[chunk] = word_indices.gather(1, positions).unflatten(1, (_BLOCK_SIZE, k))
    return neighbors.flatten(0, 1)[blocks.slots]


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
