import pytest
import torch
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.ops.features.hog import compute_hog_maps
from clod_torch.ops.features.pyramid_plan import plan_pyramids
from clod_torch.structures import ImageSize


def test_feature_pyramid_levels_are_features_of_resized_images():
    image = make_random_image(170, 200)
    levels, scales = ops.feature_pyramid(image, 2)
    assert scales == pytest.approx([2 ** (1 - level / 2) for level in range(7)])
    assert torch.equal(levels[0], ops.hog(image, 4))
    assert torch.equal(levels[2], ops.hog(image, 8))
    assert_close(levels[4], ops.hog(ops.resize_area(image, 0.5) / 255, 8))


@pytest.mark.parametrize("interval", [1, 3])
def test_plan_pyramids_matches_feature_pyramid(interval):
    sizes = [ImageSize(171, 203), ImageSize(9, 70), ImageSize(81, 80)]
    plan = plan_pyramids(sizes, interval)
    inputs = []

    def record_inputs(pixels, cell_sizes, image_sizes):
        inputs.extend((cell_size, *pixels.shape[-2:]) for cell_size in cell_sizes)
        return compute_hog_maps(pixels, cell_sizes, image_sizes)

    for image_index, size in enumerate(sizes):
        inputs.clear()
        levels, _ = ops.feature_pyramid(make_random_image(*size), interval, record_inputs)
        rows = plan.image_index == image_index
        assert plan.level[rows].tolist() == list(range(len(levels)))
        assert plan.map_sizes[rows].tolist() == [list(level.shape[1:]) for level in levels]
        planned_inputs = zip(plan.cell_sizes[rows], *plan.image_sizes[rows].T, strict=True)
        assert sorted(planned_inputs) == sorted(inputs)
