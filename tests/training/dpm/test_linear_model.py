"""Feature vectors against the scanner's scores."""

import pytest
from torch.testing import assert_close

from clod_torch.detector.placements import concatenate_placements
from clod_torch.training.dpm.examples import Examples
from clod_torch.training.dpm.latent_svm import score_examples
from clod_torch.training.dpm.linear_model import build_scanner


@pytest.mark.parametrize("with_lbp", [False, True])
@pytest.mark.parametrize("part_count", [0, 3])
def test_extract_vectors_reproduces_scanner_scores(
    make_random_model, make_random_pyramid, with_lbp, part_count
):
    model, features = make_random_model(with_lbp, part_count)
    scanner, pyramids = build_scanner([model], features), make_random_pyramid(features)
    batches = [
        maps.get_placements(maps.scores.isfinite().nonzero())
        for maps in scanner.iter_score_maps(pyramids)
    ]
    placements = concatenate_placements(batches, scanner.device).select(slice(None, None, 7))
    assert placements.component.unique().tolist() == [0, 1, 2, 3]
    assert (placements.corner < 0).any()

    part_corners, _ = scanner.place_parts(pyramids, placements)
    vectors = model.extract_vectors(scanner, pyramids, placements, part_corners)
    actual = score_examples(model, Examples(vectors, placements.component // 2))
    assert_close(actual, placements.score, atol=1e-3, rtol=0)
