"""How config files and flags override one another's choice of encoder."""

import json
from dataclasses import asdict

import pytest
import yaml

from clod_torch import ClodError, cli
from clod_torch.config import ClassifierSettings

DINOV2 = {"backbone": "timm/vit_small_patch14_reg4_dinov2.lvd142m"}
HANDCRAFTED = {"max_examples": 24_000, "whole_share": 0.5}
VOC2007 = {"words": 10_240, "pooling": "log", "lbp_weight": 0.3}


def parse_classifier(arguments, allow_backbone_module=False):
    argv = ["fit", "--out=run", *arguments.split()]
    return cli.parse_arguments(argv, allow_backbone_module=allow_backbone_module)[1].classifier


def assert_same_settings(actual, expected_values):
    expected = ClassifierSettings(**expected_values)
    assert actual.resolve_defaults(32) == expected.resolve_defaults(32)


def write_classifier_config(path, values):
    path.write_text(json.dumps({"classifier": values}))
    return path


def write_config_without_encoder(path, values):
    """Write every classifier setting except `encoder`, as `fit` did up to version 0.9.0."""
    all_values = asdict(ClassifierSettings()) | {"pyramid": [(1, 1), (3, 3)]} | values
    del all_values["encoder"]
    return write_classifier_config(path, all_values)


@pytest.mark.parametrize(
    "arguments, expected_values",
    [
        ("--config voc2007", VOC2007),
        ("--config voc2007 --config paper", {"words": 10_240, "examples": "boxes"}),
        ("--config voc2007 --config handcrafted", HANDCRAFTED),
        ("--config demo --config handcrafted", HANDCRAFTED | {"codebook_samples": 30_000}),
        ("--config backbone --config handcrafted", HANDCRAFTED),
        ("--config handcrafted --config voc2007", HANDCRAFTED | VOC2007),
        ("--config voc2007 --config backbone", DINOV2),
        ("--config backbone --config voc2007", DINOV2),
        (
            "--config demo --config backbone",
            DINOV2 | {"codebook_samples": 30_000, "max_examples": 1500},
        ),
        (
            "--config small --config backbone",
            DINOV2 | {"codebook_samples": 100_000, "max_examples": 4000},
        ),
        ("--config voc2007 --classifier.backbone name", {"backbone": "name"}),
        ("--classifier.backbone name --config voc2007", {"backbone": "name"}),
        ("--config voc2007 --classifier.encoder fisher", {}),
        ("--classifier.encoder=fisher --config=voc2007", {}),
        ("--config voc2007 --classifier.words null", {}),
        ("--config handcrafted --classifier.words 64", HANDCRAFTED | {"words": 64}),
        ("--config backbone --classifier.encoder bag_of_words", {"words": 10_240}),
        (
            "--config voc2007 --config handcrafted --classifier.words 64",
            HANDCRAFTED | {"words": 64},
        ),
        ("--classifier.shortlist 0 --config voc2007", VOC2007 | {"shortlist": 0}),
    ],
)
def test_later_choice_resets_the_settings_of_earlier_configs(arguments, expected_values):
    assert_same_settings(parse_classifier(arguments), expected_values)


@pytest.mark.parametrize(
    "arguments, name",
    [
        ("--classifier.shortlist 0", "shortlist"),
        ("--classifier.pooling log", "pooling"),
        ("--classifier.backbone_side 128", "backbone_side"),
        ("--config voc2007 --classifier.fisher_words 8", "fisher_words"),
        ("--config backbone --classifier.words 64", "words"),
        ("--config voc2007 --classifier.pooling log --config handcrafted", "pooling"),
        ("--classifier.fisher_words 8 --classifier.words 64", "fisher_words"),
    ],
)
def test_flag_of_another_encoder_is_refused(arguments, name):
    with pytest.raises(ClodError, match=rf"the setting classifier\.{name} is .*: set classifier\."):
        parse_classifier(arguments)


@pytest.mark.parametrize("values", [{}, {"encoder": "fisher"}, {"backbone": "name"}])
def test_config_with_a_setting_of_another_encoder_is_refused(tmp_path, values):
    path = write_classifier_config(tmp_path / "config.yaml", values | {"shortlist": 0})
    with pytest.raises(ClodError, match=r"classifier\.shortlist is 0"):
        parse_classifier(f"--config {path}")


@pytest.mark.parametrize("earlier_arguments", ["", "--config handcrafted", "--config backbone"])
@pytest.mark.parametrize(
    "used_values, unused_values",
    [
        ({"fisher_words": 8}, {"backbone_side": 768, "pooling": "log"}),
        ({"words": 64, "shortlist": 0}, {"fisher_words": 8}),
        ({"backbone": "name", "backbone_side": 128}, VOC2007),
    ],
)
def test_saved_config_without_encoder_keeps_its_choice(
    tmp_path, earlier_arguments, used_values, unused_values
):
    path = write_config_without_encoder(tmp_path / "config.yaml", used_values | unused_values)
    actual = parse_classifier(f"{earlier_arguments} --config {path}")
    assert_same_settings(actual, used_values | {"pyramid": [(1, 1), (3, 3)]})


def test_backbone_side_is_kept_for_a_module(tmp_path):
    path = write_config_without_encoder(tmp_path / "config.yaml", {"backbone_side": 192})
    assert parse_classifier(f"--config {path}", allow_backbone_module=True).backbone_side == 192


def test_print_config_shows_the_resets(tmp_path, capsys):
    arguments = "--config voc2007 --config handcrafted"
    with pytest.raises(SystemExit):
        parse_classifier(f"--print_config {arguments}")
    path = tmp_path / "printed.yaml"
    path.write_text(capsys.readouterr().out)
    assert yaml.safe_load(path.read_text())["classifier"]["pooling"] == "max"
    assert parse_classifier(f"--config {path}") == parse_classifier(arguments)
