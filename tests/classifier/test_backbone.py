"""Regions as pooled feature maps of a timm model or of the user's module."""

import json
import sys
from dataclasses import asdict

import pytest
import timm
import torch
from helpers import (
    CLASSES,
    get_error_line,
    load_samples,
    make_argv,
    make_noisy_detections,
    make_random_boxes,
    make_random_image,
    run_cli,
)
from torch import nn
from torch.testing import assert_close

import clod_torch
from clod_torch import CLOD, BackboneClassifier, ClodError, cli, ops, read_image
from clod_torch.classifier import create_classifier
from clod_torch.engine.cache import compute_fingerprint


class HOGLayer(nn.Module):
    def forward(self, images):
        return 5 * ops.hog(images.sigmoid())


class ChannelsLastPooling(nn.AvgPool2d):
    def forward(self, images):
        return super().forward(images).permute(0, 2, 3, 1)


def make_network(activation=nn.ReLU):
    layers = HOGLayer(), nn.Conv2d(32, 48, 1), nn.BatchNorm2d(48), nn.Dropout(), activation()
    return nn.Sequential(*layers)


def make_candidates(count, class_count, side=100):
    boxes = make_random_boxes(count, side)
    return {
        "boxes": boxes,
        "scores": torch.rand(count),
        "labels": torch.arange(count) % class_count,
    }


def encode_image(classifier, image):
    """Return each stage's feature map [h, w, C]."""
    return [maps[0] for maps in classifier.join_encodings(classifier.encode([image])).stages]


def test_backbone_runs_once_per_image_and_leaves_the_module_unchanged():
    module, batch_sizes = make_network(), []
    classifier = BackboneClassifier(CLASSES, module, backbone_side=128).train()
    images = [make_random_image(90, 120, seed) for seed in range(6)]
    images += [make_random_image(3, 700), make_random_image(1, 1)[:1]]
    classifier.fit(images, torch.arange(8) % 3)
    classifier.network.register_forward_hook(lambda _, __, maps: batch_sizes.append(len(maps)))
    candidates = make_candidates(300, 3)
    batched_scores = classifier.score_regions(images, [candidates] * 8)
    assert sum(batch_sizes) == 8
    assert all(scores.isfinite().all() for scores in batched_scores)
    assert_close(classifier.score_regions([images[1] / 255], [candidates])[0], batched_scores[1])
    assert module.training and module[1].weight.requires_grad


@pytest.mark.parametrize("margin", [0, 0.2])
def test_batched_region_scores_match_pooled_vectors(margin):
    classifier = BackboneClassifier(
        CLASSES, nn.AvgPool2d(16), backbone_side=160, margin=margin, whole_share=0.25
    )
    sizes = (60, 90), (80, 50), (70, 70), (60, 90)
    images = [make_random_image(*size, seed) for seed, size in enumerate(sizes)]
    classifier.fit(images, torch.arange(4) % 3)
    records = [make_candidates(count, 2, side=50) for count in (6, 3, 0, 1)]
    encoding = classifier.join_encodings(classifier.encode(images))
    actual = classifier.score_records(encoding, records)
    assert len(actual[2]) == 0
    for index in 0, 1, 3:
        record = records[index]
        support_vectors = torch.cat([*classifier.pool_supporting_regions(encoding, index, record)])
        box_vectors = torch.cat([*classifier.pool_boxes(encoding, index, record["boxes"])])
        class_scores = classifier.svm(support_vectors).lerp(classifier.svm(box_vectors), 0.25)
        assert_close(actual[index], class_scores.gather(1, record["labels"][:, None])[:, 0])


def test_encoder_state_distinguishes_modules_with_equal_weights():
    def compute_key(activation):
        torch.manual_seed(0)
        classifier = BackboneClassifier(CLASSES, make_network(activation))
        return compute_fingerprint(classifier.encoder_state)

    assert compute_key(nn.ReLU) == compute_key(nn.ReLU) != compute_key(nn.Tanh)


def test_fit_with_a_module_saves_a_model_that_needs_it(
    dataset_root, config_path, detections_path, tmp_path
):
    options = {
        "config": config_path,
        "data__root": dataset_root,
        "detections": detections_path,
        "test": True,
    }
    argv = make_argv("fit", out=tmp_path, classifier__backbone_side=192, **options)
    model = clod_torch.fit(cli.parse_arguments(argv)[1], backbone=make_network())
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["map"] > scores["detector"]["map"] + 0.05
    with pytest.raises(ClodError, match="needs its backbone"):
        CLOD.load(tmp_path)
    with pytest.raises(ClodError, match="cannot read the model"):
        CLOD.load(tmp_path, backbone=nn.Conv2d(3, 32, 1))
    samples = load_samples(dataset_root)[:2]
    inputs = [read_image(sample.path) for sample in samples], make_noisy_detections(samples)
    loaded = CLOD.load(tmp_path, backbone=make_network())
    assert_close(loaded.rescore(*inputs), model.rescore(*inputs))


@pytest.mark.parametrize("name", ["timm/test_resnet", "timm/test_vit"])
def test_timm_model_loads_without_a_download(
    dataset_root, config_path, detections_path, tmp_path, monkeypatch, name
):
    create_model, download_requests = timm.create_model, []

    def create_model_offline(name, pretrained, **options):
        download_requests.append(pretrained)
        return create_model(name, False, **options)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    options = {"config": config_path, "data__root": dataset_root, "detections": detections_path}
    options |= {"classifier__backbone": name, "classifier__backbone_side": 128}
    model = clod_torch.fit(cli.parse_arguments(make_argv("fit", out=tmp_path, **options))[1])
    images = [make_random_image(100, 80)]
    assert_close(CLOD.load(tmp_path).classifier(images), model.classifier(images))
    assert download_requests == [True, False]


@pytest.mark.parametrize(
    "name, expected_side",
    [("test_resnet", 768), ("test_vit", 384), ("eva02_tiny_patch14_224", 336), (None, 768)],
)
def test_default_backbone_side_spans_24_cells(name, expected_side):
    argv = ["fit", "--out=run", "--config=backbone"]
    argv += [f"--classifier.backbone={name}"] if name else []
    module = None if name else nn.AvgPool2d(32)
    settings = asdict(cli.parse_arguments(argv)[1].classifier)
    classifier = create_classifier(CLASSES, settings, module, pretrained=False)
    assert classifier.settings.backbone_side == expected_side
    assert encode_image(classifier, make_random_image(30, 90))[-1].shape[:2] == (8, 24)
    assert encode_image(classifier, make_random_image(700, 3))[-1].shape[:2] == (24, 2)


def test_transformer_flag_without_the_config_spans_24_patches():
    _, config = cli.parse_arguments(["fit", "--out=run", "--classifier.backbone=test_vit"])
    classifier = create_classifier(CLASSES, asdict(config.classifier), pretrained=False)
    assert classifier.settings.backbone_side == 24 * 16
    assert config.classifier.backbone_side is None


def test_transformer_maps_are_the_patch_tokens_of_its_last_blocks():
    classifier = BackboneClassifier(CLASSES, "test_vit", pretrained=False, backbone_side=96)
    image, transformer = make_random_image(64, 96), classifier.network.model
    mean, std = (
        torch.tensor(transformer.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    block_outputs = []
    for block in transformer.blocks[-2:]:
        block.register_forward_hook(lambda _, __, tokens: block_outputs.append(tokens))
    transformer.forward_features((image[None] / 255 - mean) / std)
    expected = [tokens[0, 1:].view(4, 6, -1) for tokens in block_outputs]
    actual = [feature_map.float() for feature_map in encode_image(classifier, image)]
    assert_close(actual, expected, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_float16_backbone_matches_float32(name):
    images = [make_random_image(60, 90, seed) for seed in range(6)]
    classifier = BackboneClassifier(CLASSES, name, pretrained=False, backbone_side=96)
    expected = classifier.fit(images, torch.arange(6) % 3)(images)
    assert_close(classifier.half()(images).float(), expected, atol=0.02, rtol=0)


def test_channels_last_maps_match_channels_first():
    images = [make_random_image(60, 90, seed) for seed in range(4)]
    reference, classifier = (
        BackboneClassifier(CLASSES, layer(32), backbone_side=128).fit(images, torch.arange(4) % 3)
        for layer in (nn.AvgPool2d, ChannelsLastPooling)
    )
    assert_close(classifier(images), reference(images))
    mamba = BackboneClassifier(CLASSES, "mambaout_femto", pretrained=False, backbone_side=128)
    assert mamba.channel_counts == mamba.network.feature_info.channels()
    assert encode_image(mamba, images[0])[1].shape == (3, 4, mamba.channel_counts[1])


@pytest.mark.parametrize("name", ["timm/nonesuch", "hf-hub:timm/resnet18", "resnet18.nonesuch"])
def test_unknown_backbone_is_named_in_the_error(dataset_root, config_path, tmp_path, capsys, name):
    options = {"config": config_path, "data__root": dataset_root, "classifier__backbone": name}
    assert run_cli("fit", out=tmp_path, **options) == 1
    assert name.removeprefix("timm/") in get_error_line(capsys)


def test_module_without_feature_maps_is_refused():
    with pytest.raises(ClodError, match="feature maps"):
        BackboneClassifier(CLASSES, nn.Flatten())


def test_missing_timm_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ClodError, match=r"clod-torch\[timm\]"):
        BackboneClassifier(CLASSES, "resnet18")


def test_overflowing_backbone_is_refused():
    module = nn.Conv2d(3, 4, 32, 32)
    nn.init.constant_(module.weight, 1000)
    classifier = BackboneClassifier(CLASSES, module, backbone_side=64).half()
    with pytest.raises(ClodError, match=r"NaN or infinity.*float16"):
        classifier.encode([torch.ones(3, 64, 64)])
