"""Batched pyramids against single-image pyramids."""

import pytest
import torch
from helpers import make_random_detector, make_random_image
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.detector import pyramids
from clod_torch.ops.image_batch import ImageBatch


@pytest.mark.parametrize("channels", [32, 12])
def test_pyramids_of_different_sizes_in_one_batch_match_single_images(channels, monkeypatch):
    def map_single_batch(function, images, device, _):
        return function(ImageBatch.pack(images, device), list(range(len(images))))

    monkeypatch.setattr(pyramids, "map_batches", map_single_batch)
    features = make_random_detector(channels, 1, 1, 0).features
    images = [
        make_random_image(70, 93),
        make_random_image(101, 64)[:1],
        make_random_image(2, 50),
        make_random_image(165, 171) / 255,
    ]
    results = pyramids.compute_image_pyramids(images, features, 3)
    for image, actual in zip(images, results, strict=True):
        levels, scales = ops.feature_pyramid(image, 3, features)
        assert actual["sizes"][: len(levels)].tolist() == [[*level.shape[1:]] for level in levels]
        expected_cells = torch.cat([level.flatten(1).T for level in levels])
        assert_close(actual["cells"][:, :-1], expected_cells[:, :-1], atol=1e-5, rtol=0)
        expected_cell_sizes = [8 / scales[root_map] for root_map in actual["levels"][:, 0]]
        assert actual["cell_size"].tolist() == pytest.approx(expected_cell_sizes)
