"""The validation of settings that are constructed in Python."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import pytest

from clod_torch import ClodError, config


@pytest.mark.parametrize(
    "config_class, name, required_values",
    [
        (config.ClassifierSettings, "encoder", {}),
        (config.ClassifierSettings, "examples", {}),
        (config.ClassifierSettings, "pooling", {}),
        (config.DetectorConfig, "features", {}),
        (config.TrainerConfig, "accelerator", {}),
        (config.FitConfig, "task", {"out": "run"}),
        (config.TestConfig, "task", {}),
        (config.PredictConfig, "format", {"images": [], "out": "results"}),
    ],
)
def test_misspelled_choice_is_refused(config_class, name, required_values):
    with pytest.raises(ClodError, match=f"{name} must be one of .*, not typo"):
        config_class(**{name: "typo"}, **required_values)


@pytest.mark.parametrize(
    "config_class, values, message",
    [
        (config.ClassifierSettings, {"words": 0}, "words must be from 5 to 32768, not 0"),
        (config.ClassifierSettings, {"words": 9, "lbp_sizes": [8, 9]}, "lbp_sizes must be even"),
        (config.ClassifierSettings, {"words": 9, "codebook_samples": 8}, "at least 9, not 8"),
        (config.ClassifierSettings, {"pyramid": []}, "pyramid needs at least one grid"),
        (config.ClassifierSettings, {"C": float("inf")}, "C must be positive, not inf"),
        (config.DetectorConfig, {"score_threshold": float("nan")}, "a finite number, not nan"),
        (config.DetectorTraining, {"spare": 1}, "spare must be at least 0 and below 1, not 1"),
        (config.RescorerSettings, {"gamma": []}, "gamma needs at least one value"),
    ],
)
def test_out_of_range_value_is_refused(config_class, values, message):
    with pytest.raises(ClodError, match=message):
        config_class(**values)


def test_every_path_setting_takes_a_string():
    def make_config(config_class, path_type):
        values = {}
        for field in fields(config_class):
            if is_dataclass(field.type):
                values[field.name] = make_config(field.type, path_type)
            elif field.type == list[Path]:
                values[field.name] = [path_type("a"), path_type("b")]
            elif Path in (field.type, *get_args(field.type)):
                values[field.name] = path_type(field.name)
        return config_class(**values)

    for name in "Fit", "Test", "Predict", "Evaluate", "Data", "Cache", "Tagged":
        config_class = getattr(config, f"{name}Config")
        assert make_config(config_class, str) == make_config(config_class, Path)
    assert config.PredictConfig(images="a.jpg").images == [Path("a.jpg")]


@pytest.mark.parametrize(
    "values, message",
    [
        ({"images": [None]}, "images must be a path, not NoneType"),
        ({"out": 5}, "out must be a path, not int"),
        ({"cache": {"dir": "a"}}, "cache must be a CacheConfig, not dict"),
        ({"classes": "cat"}, "classes must be a list"),
        ({"min_score": 50}, "min_score must be from 0 to 1"),
        ({"format": "csv"}, "give --out"),
    ],
)
def test_invalid_predict_setting_is_refused(values, message):
    with pytest.raises(ClodError, match=message):
        config.PredictConfig(**{"images": ["a.jpg"]} | values)
