"""Regions as pooled LLC codes."""

import torch
from helpers import CLASSES, load_samples
from torch.testing import assert_close

from clod_torch import BagOfWordsClassifier, ops, read_image


def test_bag_of_words_fits_in_memory_and_scores_regions(dataset_root):
    samples = load_samples(dataset_root)
    labels = torch.cat([sample.target["labels"] for sample in samples])
    crops = []
    for sample in samples:
        image, boxes = read_image(sample.path), sample.target["boxes"].long().tolist()
        crops += [image[:, y1:y2, x1:x2] for x1, y1, x2, y2 in boxes]
    classifier = BagOfWordsClassifier(
        CLASSES, words=64, codebook_samples=3000, sift_sizes=[12], lbp_sizes=[]
    )
    classifier.fit(crops[30:], labels[30:])
    assert (classifier(crops[:30]).argmax(1) == labels[:30]).float().mean() > 0.8
    height, width = crops[0].shape[1:]
    candidates = {
        "boxes": torch.tensor([[0.0, 0, width, height]] * 2),
        "scores": torch.ones(2),
        "labels": torch.ones(2).long(),
    }
    (actual,) = classifier.score_regions(crops[:1], [candidates])
    # The first box leaves its duplicate an empty supporting region, whose score is the bias.
    assert_close(actual, torch.stack([classifier(crops[:1])[0, 1], classifier.svm.bias[1]]))


def test_default_dimensions_match_the_paper():
    assert BagOfWordsClassifier(CLASSES).dimensions == 184_320


def test_pool_boxes_applies_pooling_and_lbp_weight(model, dataset_root):
    classifier = model.classifier
    classifier.settings.pooling = "log"
    classifier.settings.lbp_weight = 0.25
    images = [read_image(sample.path) for sample in load_samples(dataset_root)[:2]]
    boxes = torch.tensor([[10.0, 20, 150, 120]])
    records = classifier.encode(images)
    expected = []
    for descriptor_type, scale in (("sift", 1), ("lbp", 0.25)):
        words, weights, points = (
            records[1][f"{descriptor_type}.{name}"] for name in ("words", "weights", "points")
        )
        codes = ops.Codes(words, weights)
        expected.append(scale * ops.spm_pool(codes, points, boxes, 128, pooling="log"))
    (actual,) = classifier.pool_boxes(classifier.join_encodings(records), 1, boxes)
    assert_close(actual, torch.cat(expected, 1))
