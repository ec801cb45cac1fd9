"""The pruned search against the exhaustive search."""

import pytest
from helpers import make_random_detector, make_random_image

from clod_torch.detector.pyramids import PyramidBatch, compute_image_pyramids


@pytest.mark.parametrize("side", [8, 45, 150])
def test_pruned_top_detection_is_exact_and_among_top_five(side):
    settings = {"box_prediction": False, "voting": False, "score_threshold": -50.0}
    detector = make_random_detector(32, 1, 2, 3, **settings)
    images = [make_random_image(side, 120), make_random_image(90, side, 1)]
    for image, detections in zip(images, detector(images), strict=True):
        pyramids = PyramidBatch(
            compute_image_pyramids([image], detector.features, 10), image.device
        )
        all_scores = detector.get_scanner().search_exhaustive(pyramids, -50, 10**6).score
        top_score = detections["scores"][:1]
        assert bool(len(all_scores)) == bool(len(top_score))
        assert (top_score[:, None] - all_scores).abs().lt(1e-3).any(1).all()
        assert (top_score >= all_scores.sort().values[-5:][:1] - 1e-3).all()
