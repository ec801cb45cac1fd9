from itertools import product

import pytest
import torch
from torch.testing import assert_close

from clod_torch.ops import segments

CPU = torch.device("cpu")


@pytest.fixture(params=range(5))
def lengths(request):
    """Twelve segment lengths in 0..5."""
    return torch.randint(6, (12,), generator=torch.Generator().manual_seed(request.param)).tolist()


def test_segment_indexing_matches_naive_loop(lengths):
    offsets, row_count = segments.get_offsets(lengths)
    assert offsets.tolist() == [sum(lengths[:index]) for index in range(len(lengths))]
    assert row_count == sum(lengths)
    segment_ids = segments.get_segment_ids(lengths, CPU)
    expected_ids = [index for index, length in enumerate(lengths) for _ in range(length)]
    assert segment_ids.tolist() == expected_ids
    expected_indices = [index for length in lengths for index in range(length)]
    assert segments.get_index_in_segment(segment_ids).tolist() == expected_indices


def test_sum_segments_matches_naive_loop(lengths):
    values = torch.rand(3, sum(lengths))
    expected = torch.stack([segment.sum(1) for segment in values.split(lengths, 1)], 1)
    assert_close(segments.sum_segments(values, torch.tensor(lengths)), expected)


def test_split_by_cost_returns_maximal_slices(lengths):
    indices = list(range(len(lengths)))
    slices = segments.split_by_cost(lengths, 4)
    assert [index for rows in slices for index in indices[rows]] == indices
    for rows in slices:
        assert sum(lengths[rows]) <= 4 or len(lengths[rows]) == 1
        assert rows.stop == len(lengths) or sum(lengths[rows.start : rows.stop + 1]) > 4


@pytest.mark.parametrize("max_pairs", [1, 12, 1000])
@pytest.mark.parametrize("row_count, column_count", [(0, 5), (5, 0), (30, 20)])
def test_iter_pairs_matches_naive_loop(row_count, column_count, max_pairs):
    row_ids = torch.randint(8, (row_count,))
    column_ids = torch.randint(1, 7, (column_count,)).sort().values
    pairs, pair_counts = [], []
    for chunk in segments.iter_pairs(row_ids, column_ids, max_pairs):
        assert len(chunk.rows) <= max_pairs or len(chunk.pair_counts) == 1
        rows = chunk.rows + chunk.row_slice.start
        pairs += zip(rows.tolist(), chunk.columns.tolist(), strict=True)
        pair_counts += chunk.pair_counts.tolist()
    all_pairs = product(range(row_count), range(column_count))
    assert pairs == [
        (row, column) for row, column in all_pairs if row_ids[row] == column_ids[column]
    ]
    assert pair_counts == [column_ids.tolist().count(group_id) for group_id in row_ids.tolist()]


@pytest.mark.parametrize("row_count", [0, 1, 200])
def test_group_ranking_matches_naive_loop(row_count):
    scores = torch.randint(-3, 3, (row_count,)).float()  # few distinct values, to test ties
    group_ids = 2 * torch.randint(-2, 4, (row_count,))
    order, argmaxes, ranks = [], [], [0] * row_count
    for group_id in sorted(set(group_ids.tolist())):
        rows = [row for row in range(row_count) if group_ids[row] == group_id]
        rows.sort(key=lambda row: -float(scores[row]))
        order += rows
        argmaxes.append(rows[0])
        for rank, row in enumerate(rows):
            ranks[row] = rank
    assert segments.argsort_by_group(scores, group_ids).tolist() == order
    assert segments.rank_in_group(scores, group_ids).tolist() == ranks
    assert segments.argmax_by_group(scores, group_ids).tolist() == argmaxes
