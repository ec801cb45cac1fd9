"""The detector's settings and its scanner cache."""

import inspect
from dataclasses import asdict
from typing import get_type_hints

import pytest
from helpers import make_random_detector, make_random_image

from clod_torch import DeformablePartDetector
from clod_torch.config import DetectorSettings
from clod_torch.detector.dpm import DetectorOptions


def test_keyword_arguments_match_detector_settings():
    _, *parameters = inspect.signature(DeformablePartDetector).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    assert defaults == asdict(DetectorSettings())
    assert get_type_hints(DetectorOptions) == get_type_hints(DetectorSettings)


@pytest.mark.parametrize("voting, expected", [(None, True), (True, True), (False, False)])
def test_resolved_voting_is_saved_and_loaded(tmp_path, voting, expected):
    make_random_detector(32, 1, 1, 0, voting=voting, interval=4).save(tmp_path)
    loaded = DeformablePartDetector.load(tmp_path, voting=None, max_side=300)
    assert loaded.settings == DetectorSettings(voting=expected, interval=4, max_side=300)


def test_scanner_is_rebuilt_after_in_place_change():
    detector = make_random_detector(32, 1, 2, 3)
    image = make_random_image(80, 80)
    original_score = detector([image])[0]["scores"][0].item()
    detector.biases += 1
    assert detector([image])[0]["scores"][0] == pytest.approx(original_score + 1, abs=1e-4)
