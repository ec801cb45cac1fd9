"""Nearest codewords, without storing the distance matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.launch import divide_up, get_options, launch
from clod_torch.ops.encoding.knn import CandidateWordIndex

_MAX_NEIGHBORS = 16


@triton.jit
def _insert_best(
    best_scores: tl.tensor,
    best_columns: tl.tensor,
    scores: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Merge each row's K largest `scores`, whose columns count from `start`, into its best K."""
    slots, columns = tl.arange(0, best_scores.shape[1])[None], tl.arange(0, scores.shape[1])[None]
    for _ in range(K):
        score, column = tl.max(scores, 1, return_indices=True, keep_dims=True)
        lowest, slot = tl.min(best_scores, 1, return_indices=True, keep_dims=True)
        replace = (score > lowest) & (slots == slot)
        best_scores = tl.where(replace, score, best_scores)
        best_columns = tl.where(replace, start + column, best_columns)
        scores = tl.where(columns == column, -float("inf"), scores)
    return best_scores, best_columns


@triton.jit(do_not_specialize=["vector_count", "list_length"])
def knn_kernel(
    vectors: tl.tensor,
    codebook: tl.tensor,
    biases: tl.tensor,
    order: tl.tensor,
    list_ids: tl.tensor,
    lists: tl.tensor,
    nearest: tl.tensor,
    vector_count: tl.int64,
    list_length: tl.int32,
    DIMENSIONS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write the K words with the largest `vector . word + bias`, largest first.

    With `lists`, vector `order[i]` is compared with the words of list `list_ids[i]`, ascending.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid, row = index < vector_count, tl.minimum(index, vector_count - 1)
    list_id = tl.zeros([BLOCK, 1], tl.int32)
    if lists is not None:
        row, list_id = tl.load(order + row), tl.load(list_ids + row)
    slots = tl.arange(0, BLOCK_SLOTS)[None]
    best_columns = tl.zeros([BLOCK, BLOCK_SLOTS], tl.int32)
    best_scores = tl.where(best_columns + slots < K, -float("inf"), float("inf"))
    for current_list in range(tl.min(list_id), tl.max(list_id) + 1):
        for start in range(0, list_length, BLOCK_N):
            column = start + tl.arange(0, BLOCK_N)[None]
            word = tl.minimum(column, list_length - 1)
            if lists is not None:
                word = tl.load(lists + current_list * list_length + word)
            scores = tl.zeros([BLOCK, BLOCK_N], tl.float32)
            for first_axis in range(0, DIMENSIONS, BLOCK_K):
                axis = first_axis + tl.arange(0, BLOCK_K)
                a = tl.load(vectors + row * DIMENSIONS + axis[None], axis[None] < DIMENSIONS, 0)
                offsets = word * DIMENSIONS + axis[:, None]
                b = tl.load(codebook + offsets, axis[:, None] < DIMENSIONS, 0)
                scores = tl.dot(a, b, scores, input_precision="tf32x3")
            is_candidate = (column < list_length) & (list_id == current_list)
            scores = tl.where(is_candidate, scores + tl.load(biases + word), -float("inf"))
            best_scores, best_columns = _insert_best(best_scores, best_columns, scores, start, K)
    best_scores = tl.where(slots < K, best_scores, -float("inf"))
    for rank in range(K):
        is_best = slots == tl.argmax(best_scores, 1, keep_dims=True)
        result = tl.sum(tl.where(is_best, best_columns, 0), 1, keep_dims=True)
        if lists is not None:
            result = tl.load(lists + list_id * list_length + result)
        tl.store(nearest + row * K + rank, result, valid)
        best_scores = tl.where(is_best, -float("inf"), best_scores)


def supports_knn(vectors: Tensor, codebook: Tensor, k: int) -> bool:
    is_float32 = vectors.dtype == codebook.dtype == torch.float32
    is_matrix = vectors.ndim == 2 and vectors.shape[1:] == codebook.shape[1:]
    fits_int32 = codebook.numel() < 2**31
    return is_float32 and is_matrix and fits_int32 and 0 < k <= min(len(codebook), _MAX_NEIGHBORS)


def find_nearest_words(
    vectors: Tensor, codebook: Tensor, k: int, shortlists: CandidateWordIndex | None = None
) -> Tensor:
    """Replace `nearest_words` or, given `shortlists`, `search_word_index`."""
    vectors, codebook = vectors.contiguous(), codebook.contiguous()
    order = list_ids = lists = None
    if shortlists is not None:
        nearest_centers = find_nearest_words(vectors, shortlists.centres.float(), 1)
        list_ids, order = nearest_centers[:, 0].int().sort(stable=True)
        lists = shortlists.words.int().contiguous()
    nearest = vectors.new_empty(len(vectors), k, dtype=torch.long)
    launch(
        knn_kernel,
        (divide_up(len(vectors), get_options(knn_kernel)["BLOCK"]),),
        *(vectors, codebook, codebook.square().sum(1).mul_(-0.5), order, list_ids, lists, nearest),
        len(vectors),
        len(codebook) if lists is None else lists.shape[1],
        DIMENSIONS=vectors.shape[1],
        K=k,
        BLOCK_SLOTS=triton.next_power_of_2(k),
    )
    return nearest
