"""Tables whose rows are divided into consecutive segments, and uploads of host-side plans."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

IntArray = NDArray[np.int64]


def upload(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`, without waiting for the work that is queued there."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def get_offsets(lengths: ArrayLike) -> tuple[IntArray, int]:
    """Return the first row of each segment of `lengths`, and the total row count."""
    lengths = np.asarray(lengths, np.int64)
    return lengths.cumsum() - lengths, int(lengths.sum())


def get_segment_ids(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Return the segment index of each row, int64 [sum(lengths)]."""
    ends = upload(np.cumsum(lengths, dtype=np.int64), device)
    return torch.searchsorted(ends, torch.arange(sum(lengths), device=device), right=True)


def get_index_in_segment(segment_ids: Tensor) -> Tensor:
    """Return each row's 0-based index within its segment, for ascending `segment_ids` [N]."""
    rows = torch.arange(len(segment_ids), device=segment_ids.device)
    return rows - torch.searchsorted(segment_ids, segment_ids)


def sum_segments(values: Tensor, lengths: Tensor) -> Tensor:
    """Sum the columns of `values` [C, N] in segments of `lengths` [S], giving [C, S].

    Unlike `index_add_`, this is deterministic on CUDA. It is applied to the flattened tensor
    because only the one-dimensional reduction is parallel within a segment.
    """
    all_lengths = lengths.repeat(len(values))
    sums = torch.segment_reduce(values.flatten(), "sum", lengths=all_lengths, unsafe=True)
    return sums.view(len(values), len(lengths))


def split_by_cost(costs: Sequence[float], max_cost: float) -> list[slice]:
    """Divide consecutive items into slices of at most `max_cost`, or of a single item."""
    cumulative_costs = np.concatenate([[0], np.cumsum(costs)])
    slices = []
    start = 0
    while start < len(costs):
        end = int(cumulative_costs.searchsorted(cumulative_costs[start] + max_cost, "right")) - 1
        slices.append(slice(start, max(end, start + 1)))
        start = slices[-1].stop
    return slices


class PairChunk(NamedTuple):
    """The P pairs that a slice of rows forms with the columns of their groups, row by row.

    Attributes:
        row_slice: The rows that this chunk covers.
        pair_counts: The number of pairs of each of those rows.
        rows: [P], each pair's row, relative to the start of `row_slice`.
        columns: [P], each pair's column.
    """

    row_slice: slice
    pair_counts: Tensor
    rows: Tensor
    columns: Tensor


def iter_pairs(group_ids: Tensor, sorted_group_ids: Tensor, max_pairs: int) -> Iterator[PairChunk]:
    """Yield every (row, column) pair whose group ids are equal, in chunks.

    Args:
        group_ids: Integer tensor [N], the group of each row.
        sorted_group_ids: Integer tensor [M], the group of each column, ascending.
        max_pairs: The most pairs in a chunk, unless a single row has more.
    """
    ends = torch.searchsorted(sorted_group_ids, group_ids, right=True)
    counts = ends - torch.searchsorted(sorted_group_ids, group_ids)
    host_counts = counts.tolist()
    for chunk in split_by_cost(host_counts, max_pairs):
        pair_count = sum(host_counts[chunk])
        rows = torch.repeat_interleave(counts[chunk], output_size=pair_count)
        column_shifts = ends[chunk] - counts[chunk].cumsum(0)
        columns = torch.arange(pair_count, device=rows.device) + column_shifts[rows]
        yield PairChunk(chunk, counts[chunk], rows, columns)


def argsort_by_group(scores: Tensor, group_ids: Tensor) -> Tensor:
    """Return the indices [N] that sort rows by ascending group, then by descending score.

    Args:
        scores: Tensor [N]. Ties keep their input order.
        group_ids: Integer tensor [N].
    """
    order = scores.argsort(descending=True, stable=True)
    return order[group_ids[order].argsort(stable=True)]


def rank_in_group(scores: Tensor, group_ids: Tensor) -> Tensor:
    """Return each row's 0-based rank [N] within its group, by descending score.

    Args:
        scores: Tensor [N]. Ties keep their input order.
        group_ids: Integer tensor [N].
    """
    order = argsort_by_group(scores, group_ids)
    return torch.empty_like(order).index_copy_(0, order, get_index_in_segment(group_ids[order]))


def argmax_by_group(scores: Tensor, group_ids: Tensor) -> Tensor:
    """Return the index of the maximum score of each non-empty group, by ascending group.

    Args:
        scores: Tensor [N]. A tie goes to the lowest index.
        group_ids: Integer tensor [N].
    """
    order = argsort_by_group(scores, group_ids)
    sorted_ids = group_ids[order]
    is_group_start = sorted_ids.diff(prepend=sorted_ids[:1] - 1) != 0
    return order[is_group_start]
