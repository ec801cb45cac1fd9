from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.ops.dpm.sparse_scoring import place_parts, score_parts_at, score_roots_at
from clod_torch.ops.features.packed_maps import PackedFeatureMaps

MIRROR = torch.tensor([[0, 1, 0], [1, 0, 0], [0, 0, -1.0]])
PADDING = 40


def make_random_deformation(*shape):
    return torch.rand(*shape, 4) * torch.tensor([0.5, 1, 0.5, 1]) - torch.tensor([0, 0.5, 0, 0.5])


def find_best_placement(responses, x, y, deformation):
    ax, bx, ay, by = deformation.tolist()
    return max(
        (
            float(responses[y - dy, x - dx]) - ax * dx**2 - bx * dx - ay * dy**2 - by * dy,
            x - dx,
            y - dy,
        )
        for dx, dy in product(range(-4, 5), repeat=2)
        if 0 <= y - dy < responses.shape[0] and 0 <= x - dx < responses.shape[1]
    )


def compute_responses(features, weights, mirrored):
    if mirrored:
        weights = torch.einsum("dc,chw->dhw", MIRROR, weights.flip(2))
    return F.conv2d(F.pad(features, [PADDING] * 4)[None], weights[None])[0, 0]


def test_distance_transform_matches_a_loop():
    scores, deformation = 3 * torch.randn(2, 3, 7, 12), make_random_deformation(3)
    actual = ops.distance_transform(scores, deformation)
    for b, p, y, x in product(*map(range, scores.shape)):
        expected, _, _ = find_best_placement(scores[b, p], x, y, deformation[p])
        assert actual[b, p, y, x] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("size", [(6, 6), (3, 5)])
@pytest.mark.parametrize("sides", [1, 2])
def test_part_scores_and_placements_match_a_loop(size, sides):
    features, filters = torch.randn(1, 3, 9, 12), torch.randn(2, 2, 3, *size)
    anchors, deformation = torch.randint(7, (2, 2, 2)), make_random_deformation(2, 2)
    spans = torch.tensor([12, 15])
    parts = ops.Parts(filters, anchors, deformation, MIRROR if sides == 2 else None, spans)
    window = ops.Window(-9, -10, 18, 21)
    actual = ops.score_parts(features, parts, window)[0]
    packed_maps = PackedFeatureMaps([features[0].flatten(1).T], torch.tensor([[9, 12]]))
    for k, side in product(range(2), range(sides)):
        responses = [
            compute_responses(features[0], weights, side).numpy() for weights in filters[k]
        ]
        for y, x in product(range(-9, 9), range(-10, 11, 2)):
            best = []
            for p, (ax, ay) in enumerate(anchors[k].tolist()):
                ax = int(spans[k]) - ax - size[1] if side else ax
                costs = deformation[k, p] * torch.tensor([1, 1 - 2 * side, 1, 1])
                best.append(
                    find_best_placement(
                        responses[p], 2 * x + ax + PADDING, 2 * y + ay + PADDING, costs
                    )
                )
            component = sides * k + side
            assert actual[component, y + 9, x + 10] == pytest.approx(
                best[0][0] + best[1][0], abs=1e-4
            )
            if y % 4 == 0:
                root_placement = (
                    torch.tensor([0]),
                    torch.tensor([component]),
                    torch.tensor([[x, y]]),
                )
                part_corners = place_parts(packed_maps, parts, *root_placement)[0][0] + PADDING
                assert part_corners.tolist() == [[px, py] for _, px, py in best]


def test_root_scores_match_plain_convolution():
    features, sizes = torch.randn(2, 3, 8, 10), torch.randint(1, 8, (40, 2))
    filters = torch.zeros(40, 3, 7, 7)
    for root, (width, height) in zip(filters, sizes.tolist(), strict=True):
        root[:, :height, :width].normal_()
    actual = ops.score_roots(
        features, ops.Roots(filters, sizes, MIRROR), ops.Window(-8, -9, 19, 22)
    )
    for b, k, side in product(range(2), range(40), range(2)):
        responses = compute_responses(
            features[b], filters[k, :, : sizes[k, 1], : sizes[k, 0]], side
        )
        expected = responses[PADDING - 8 : PADDING + 11, PADDING - 9 : PADDING + 13]
        assert_close(actual[b, 2 * k + side], expected, atol=1e-4, rtol=0)


def test_sparse_scores_match_dense_scores():
    features, sizes = torch.randn(1, 3, 9, 12), torch.randint(1, 6, (4, 2))
    inside = torch.arange(5)[:, None] < sizes[:, None]
    filters = torch.randn(4, 3, 5, 5) * (inside[:, :, None, 1] & inside[:, None, :, 0])[:, None]
    part_arguments = (
        torch.randn(4, 2, 3, 6, 6),
        torch.randint(7, (4, 2, 2)),
        make_random_deformation(4, 2),
    )
    packed_maps = PackedFeatureMaps([features[0].flatten(1).T], torch.tensor([[9, 12]]))
    components, corners = torch.randint(8, (50,)), torch.randint(-6, 8, (50, 2))
    for model, dense, sparse in (
        (ops.Roots(filters, sizes, MIRROR), ops.score_roots, score_roots_at),
        (ops.Parts(*part_arguments, MIRROR, 2 * sizes[:, 0]), ops.score_parts, score_parts_at),
    ):
        maps = dense(features, model, ops.Window(-6, -6, 16, 16))[0]
        rows = zip(components, (corners + 6).tolist(), strict=True)
        expected = torch.stack([maps[k, y : y + 2, x : x + 2] for k, (x, y) in rows])
        actual = sparse(packed_maps, model, 0 * components, components, corners, 2)
        assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("compute_dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_low_precision_part_scores_are_close(compute_dtype):
    features = F.normalize(torch.rand(2, 3, 9, 12))
    part_arguments = (
        torch.randn(4, 2, 3, 6, 6),
        torch.randint(7, (4, 2, 2)),
        make_random_deformation(4, 2),
    )
    part_arguments += MIRROR, torch.full((4,), 12)
    actual, expected = (
        ops.score_parts(features, ops.Parts(*part_arguments, dtype))
        for dtype in (compute_dtype, None)
    )
    assert (actual - expected).abs().max() < 0.05 * expected.std()
