"""The PCA of HOG and LBP features, and its mirror symmetry."""

import pytest
import torch
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch.detector.features import CellFeatures, compute_hog_lbp_maps
from clod_torch.ops.image import to_pixels


def make_pixels(height, width):
    # Noise on one channel avoids exactly vertical gradients, where HOG's tie rule is asymmetric.
    return to_pixels(make_random_image(height, width))[None, :1] + torch.rand(height, width) / 4


def compute_cells(pixels):
    (maps,) = compute_hog_lbp_maps(pixels, [4])
    return maps[0].flatten(1).T


@pytest.mark.parametrize("with_lbp", [False, True])
def test_mirror_matrix_gives_features_of_mirrored_image(with_lbp):
    pixels = make_pixels(64, 80)
    features = CellFeatures()
    if with_lbp:
        features.fit(compute_cells(pixels), 20, 0.7)
    (maps,) = features(pixels, [8])
    (expected,) = features(pixels.flip(-1), [8])
    actual = torch.einsum("dc,bchw->bdhw", features.get_mirror_matrix(), maps.flip(-1))
    assert_close(actual, expected, atol=1e-5, rtol=0)


def test_fit_keeps_leading_variance_of_cells_and_their_mirror_images():
    pixels = make_pixels(96, 96)
    cells = compute_cells(pixels)
    features = CellFeatures()
    explained_fraction = features.fit(cells, 10, 1.0)
    all_cells = torch.cat([cells, compute_cells(pixels.flip(-1))])
    eigenvalues = torch.linalg.eigvalsh(all_cells.T.cov()).flip(0)
    expected_fraction = float(eigenvalues[:10].sum() / eigenvalues.sum())
    assert explained_fraction == pytest.approx(expected_fraction, abs=1e-4)
    assert_close((all_cells @ features.projection).var(0), eigenvalues[:10], rtol=1e-3, atol=0)
