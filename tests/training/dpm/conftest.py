from dataclasses import replace

import pytest
import torch
from helpers import make_random_image

from clod_torch.detector.features import CellFeatures, compute_hog_lbp_maps
from clod_torch.detector.pyramids import PyramidBatch, compute_image_pyramids
from clod_torch.training.dpm.linear_model import LatentLinearModel


@pytest.fixture
def make_random_model():
    """Return a function that gives a model of two pairs with random weights, and its features."""

    def make_model(with_lbp=False, part_count=3):
        features = CellFeatures()
        if with_lbp:
            (maps,) = compute_hog_lbp_maps(make_random_image(90, 90)[None].float(), [4])
            features.fit(maps[0].flatten(1).T, 11, 1.0)
        model = LatentLinearModel.from_root_sizes(features.channels, torch.tensor([[5, 4], [4, 7]]))
        if part_count:
            filters = torch.zeros(2, part_count, features.channels, 6, 6)
            model = model.with_parts(filters, torch.randint(3, (2, part_count, 2)))
        weights = model.weights + 0.02 * torch.randn_like(model.weights)
        weights[:, model.deformation_columns][:, ::2].abs_()
        return replace(model, weights=weights, offsets=torch.randn(2) / 50), features

    return make_model


@pytest.fixture
def make_random_pyramid():
    """Return a function that gives the `PyramidBatch` of a random image of 120 x 150 pixels."""

    def make_pyramid(features, interval=3):
        image = make_random_image(120, 150)
        return PyramidBatch(compute_image_pyramids([image], features, interval), image.device)

    return make_pyramid
