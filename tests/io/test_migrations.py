"""Saved models of every `format_version`."""

import json
import shutil

import pytest
import torch
from helpers import CLASSES, ROOT, make_random_image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from clod_torch import CLOD, BackboneClassifier, read_image
from clod_torch.io.checkpoint import FORMAT_VERSION, read_description

SAVED_DIRECTORY = ROOT / "tests" / "saved"
MODEL_DIRECTORIES = sorted(SAVED_DIRECTORY.iterdir())


def rewrite_as_format_5(directory, classifier_values):
    path = directory / "model.json"
    description = json.loads(path.read_text()) | {"format_version": 5}
    description["classifier"] |= classifier_values
    del description["classifier"]["encoder"]
    path.write_text(json.dumps(description))


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=lambda directory: directory.name)
def test_saved_model_gives_its_recorded_detections(directory):
    (detections,) = CLOD.load(directory)([read_image(directory / "image.png")])
    actual = {name: values[:3] for name, values in detections.items()}
    assert_close(actual, load_file(directory / "detections.safetensors"), atol=0.05, rtol=0)


def test_every_format_version_has_a_saved_model():
    versions = {read_description(directory)["format_version"] for directory in MODEL_DIRECTORIES}
    assert versions == set(range(1, FORMAT_VERSION + 1))


def test_format_5_bag_of_words_ignores_the_settings_of_other_encoders(tmp_path):
    shutil.copytree(SAVED_DIRECTORY / "format-6", tmp_path, dirs_exist_ok=True)
    expected = CLOD.load(tmp_path).classifier.settings
    rewrite_as_format_5(tmp_path, {"fisher_words": 8, "backbone_side": 768})
    assert CLOD.load(tmp_path).classifier.settings == expected


@pytest.mark.parametrize("module", [None, nn.AvgPool2d(32)], ids=["timm", "module"])
def test_format_5_backbone_takes_precedence_over_words(tmp_path, module):
    images = [make_random_image(60, 90, seed) for seed in range(3)]
    backbone = module or "test_resnet"
    classifier = BackboneClassifier(CLASSES, backbone, pretrained=False, backbone_side=96)
    CLOD(None, classifier.fit(images, torch.arange(3)), None).save(tmp_path)
    rewrite_as_format_5(tmp_path, {"words": 10_240, "pooling": "log"})
    assert_close(CLOD.load(tmp_path, backbone=module).classifier(images), classifier(images))
