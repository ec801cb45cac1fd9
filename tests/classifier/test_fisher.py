"""Fisher vectors of RootSIFT and color descriptors."""

import json

import pytest
import torch
from helpers import load_samples, make_argv, make_random_image
from torch.testing import assert_close

from clod_torch import CLOD, FisherClassifier, cli, read_image


def test_color_separates_classes_of_similar_gray_level():
    tints = torch.tensor([[1, 0.5, 0.5], [0.5, 0.75, 0.5]])[:, :, None, None]
    labels = torch.arange(40) % 2
    images = [torch.rand(1, 48, 48) * tints[label] for label in labels]
    classifier = FisherClassifier(["red", "green"], fisher_words=4, codebook_samples=500)
    classifier.fit(images[10:], labels[10:])
    assert torch.equal(classifier(images[:10]).argmax(1), labels[:10])
    black, tiny = torch.zeros(3, 60, 60), make_random_image(3, 3)
    scores = classifier([black, tiny, make_random_image(50, 70)[:1]])
    assert scores.isfinite().all()
    assert torch.equal(scores[1], classifier.svm.bias)


@pytest.mark.parametrize("whole_weight", [0, 0.25, 1])
def test_score_interpolates_the_supporting_region_and_the_whole_box(whole_weight):
    images = [make_random_image(64, 64, seed) for seed in range(4)]
    classifier = FisherClassifier(
        "ab", fisher_words=4, codebook_samples=500, whole_share=whole_weight
    )
    classifier.fit(images, torch.arange(4) % 2)
    boxes = torch.tensor([[0.0, 0, 40, 64], [20, 10, 64, 60], [20, 10, 64, 60]])
    labels = torch.tensor([0, 0, 1])
    candidates = {"boxes": boxes, "scores": -torch.arange(3.0), "labels": labels}
    encoding = classifier.join_encodings(classifier.encode(images[:1]))
    support_vectors = torch.cat([*classifier.pool_supporting_regions(encoding, 0, candidates)])
    box_vectors = torch.cat([*classifier.pool_boxes(encoding, 0, boxes)])
    support_scores = classifier.svm(support_vectors)[range(3), labels]
    box_scores = classifier.svm(box_vectors)[range(3), labels]
    assert (support_scores != box_scores).tolist() == [False, True, False]
    (actual,) = classifier.score_regions(images[:1], [candidates])
    assert_close(actual, support_scores.lerp(box_scores, whole_weight))
    selection_mask = torch.tensor([False, True, False])
    (selected,) = classifier.pool_supporting_regions(encoding, 0, candidates, selection_mask)
    assert_close(selected, support_vectors[selection_mask])


def test_fisher_classifier_improves_a_detector_and_reloads(
    dataset_root, config_path, run_directory, tmp_path
):
    options = {"data__root": dataset_root, "classifier__fisher_words": 8, "test": True}
    argv = make_argv("fit", config=config_path, out=tmp_path, **options)
    assert cli.main([*argv, "--config", "handcrafted"]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["map"] > scores["detector"]["map"] + 0.02
    model, image = CLOD.load(tmp_path), read_image(load_samples(dataset_root)[0].path)
    assert isinstance(model.classifier, FisherClassifier)
    with torch.autocast("cpu", torch.bfloat16):
        _, actual = model([make_random_image(50, 300), image / 255])
    assert_close(actual, model([image])[0], atol=1e-3, rtol=0)
