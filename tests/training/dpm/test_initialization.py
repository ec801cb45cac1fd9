"""Root sizes, orientation clustering and part initialization."""

from dataclasses import replace

import torch
from torch.testing import assert_close

from clod_torch.detector.features import CellFeatures
from clod_torch.training.dpm import initialization
from clod_torch.training.dpm.linear_model import LatentLinearModel


def test_assign_roots_follows_aspect_ratios():
    boxes = torch.tensor([[0, 0, 200, 100], [0, 0, 60, 180.0]]).repeat(40, 1)
    root_sizes, pair_index = initialization.assign_roots(boxes, 3, (3000, 5000))
    assert root_sizes.tolist() == [[13, 6], [5, 15]]
    assert pair_index.tolist() == [0, 1] * 40


def test_cluster_orientations_undoes_random_mirroring():
    mirror_matrix = CellFeatures().get_mirror_matrix()
    cells = torch.rand(4, 5, 32) + 0.3 * torch.randn(60, 4, 5, 32)
    mirrored = cells.flip(2) @ mirror_matrix
    mixed = torch.where(torch.rand(60, 1, 1, 1) < 0.5, mirrored, cells)
    actual = initialization.cluster_orientations(mixed, mirror_matrix, seed=0)
    assert torch.equal(actual, cells) or torch.equal(actual, mirrored)


def test_add_parts_anchors_parts_on_positive_weights():
    root = torch.zeros(8, 9, 32)
    root[:3, :3] = root[5:, 6:] = 1
    root[:3, 6:] = -5
    model = LatentLinearModel.from_root_sizes(32, torch.tensor([[9, 8]]))
    model = replace(model, weights=model.make_root_vectors(root[None]))
    mixture = initialization.add_parts(model, 2, CellFeatures(), seed=0).get_mixture()
    assert sorted(mixture.anchors[0].tolist()) == [[0, 0], [12, 10]]
    assert_close(mixture.parts[0].flatten(1).norm(dim=1), torch.full((2,), 0.1))
    assert torch.equal(mixture.roots[0], root.permute(2, 0, 1))
