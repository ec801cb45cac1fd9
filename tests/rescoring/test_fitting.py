from collections import deque
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from pytorch_lightning import Trainer
from torch.testing import assert_close

from clod_torch import Rescorer, RescorerStage, VOCAveragePrecision
from clod_torch.ops.matching import concatenate_targets
from clod_torch.rescoring import ScoredCandidates
from clod_torch.rescoring.fitting import fit_rescorer
from clod_torch.rescoring.labeling import label_candidates
from clod_torch.rescoring.recalibration import recalibrate_classes
from clod_torch.structures import DetectionTable, ImageSize

BOXES = torch.arange(10.0)[:, None] * torch.tensor([10, 0, 10, 0]) + torch.tensor([0, 0, 9, 9])
IMAGE_SIZE = ImageSize(10, 100)
TEST_IMAGE_COUNT = 600


class Simulation(NamedTuple):
    candidates: ScoredCandidates
    targets: list[dict]
    is_object: torch.Tensor  # for each candidate


def make_rescorer(**settings):
    return Rescorer(["common", "rare"], min_score=None, **settings)


def simulate_images(rescorer, image_count, detector_snr, classifier_snr):
    """Each scorer's signal-to-noise ratio is the distance between objects and background."""
    detections, targets, region_scores, object_masks = [], [], [], []
    for _ in range(image_count):
        labels = (torch.rand(10) < 0.01).long()
        is_object = torch.rand(10) < 0.25
        scores = (detector_snr * is_object + torch.randn(10)) / 4
        detections.append({"boxes": BOXES, "scores": scores, "labels": labels})
        region_scores.append(classifier_snr * is_object + torch.randn(10))
        targets.append({"boxes": BOXES[is_object], "labels": labels[is_object]})
        object_masks.append(is_object)
    table = DetectionTable.from_list(detections, torch.device("cpu"))
    rows = rescorer.select_top_k(table.scores, table.image_index)
    bounds = torch.tensor([IMAGE_SIZE.bounds] * image_count)
    scored = ScoredCandidates.from_candidates(table, rows, torch.cat(region_scores)[rows], bounds)
    return Simulation(scored, targets, torch.cat(object_masks))


def fit_on_simulation(image_count, *, in_sample=False, budget=100, **snrs):
    """Return a fitted rescorer, and a test set from the same distribution."""
    rescorer = make_rescorer(budget=budget)
    candidates, targets, _ = simulate_images(rescorer, image_count, **snrs)
    deque(fit_rescorer(rescorer, candidates, targets, in_sample=in_sample))
    return rescorer, simulate_images(rescorer, TEST_IMAGE_COUNT, **snrs)


def compute_ap(simulation, scores):
    detections = replace(simulation.candidates, scores=scores).to_list(len(simulation.targets))
    return VOCAveragePrecision(2, all_points=True)(detections, simulation.targets)["ap"]


def test_informative_classifier_raises_ap_and_a_rare_class_keeps_its_ranking(caplog):
    rescorer, test_set = fit_on_simulation(150, detector_snr=1, classifier_snr=2)
    assert rescorer.rescored.tolist() == [True, False]
    assert "rare keeps the detector's ranking" in caplog.text
    assert "too few" in caplog.text

    probabilities = rescorer(test_set.candidates, TEST_IMAGE_COUNT)
    detector_ap = compute_ap(test_set, test_set.candidates.scores)
    rescored_ap = compute_ap(test_set, probabilities)
    assert rescored_ap[0] > detector_ap[0] + 0.25
    assert rescored_ap[1] == detector_ap[1]
    for bin_start in (0, 0.2, 0.5, 0.8):
        mask = (probabilities >= bin_start) & (probabilities < bin_start + 0.2)
        assert abs(test_set.is_object[mask].float().mean() - probabilities[mask].mean()) < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_uninformative_classifier_does_not_lower_ap(seed):
    torch.manual_seed(seed)
    rescorer, test_set = fit_on_simulation(40, detector_snr=2, classifier_snr=0)
    rescored_ap = compute_ap(test_set, rescorer(test_set.candidates, TEST_IMAGE_COUNT))
    assert rescored_ap[0] > compute_ap(test_set, test_set.candidates.scores)[0] - 0.005


def test_in_sample_class_is_rescored_without_a_measured_gain():
    for in_sample in (True, False):
        rescorer, _ = fit_on_simulation(100, detector_snr=8, classifier_snr=2, in_sample=in_sample)
        assert rescorer.rescored[0] == in_sample


def test_images_without_objects_do_not_make_a_class_out_of_sample():
    rescorer = make_rescorer()
    candidates, targets, _ = simulate_images(rescorer, 100, detector_snr=8, classifier_snr=2)
    targets += [{"boxes": BOXES[:0], "labels": torch.zeros(0, dtype=torch.long)}] * 200
    deque(fit_rescorer(rescorer, candidates, targets, in_sample=[True] * 100 + [False] * 200))
    assert rescorer.rescored[0]


def test_in_sample_bias_is_removed_before_calibration():
    reference, rescorer = make_rescorer(), make_rescorer()
    candidates, targets, is_object = simulate_images(reference, 300, 1, 1)
    biased_scores = candidates.scores + rescorer.settings.overrating * is_object
    biased_candidates = replace(candidates, scores=biased_scores)
    deque(fit_rescorer(reference, candidates, targets, in_sample=False))
    deque(fit_rescorer(rescorer, biased_candidates, targets, in_sample=True))
    assert (rescorer(candidates, 300) - reference(candidates, 300)).abs().mean() < 0.005


@pytest.mark.parametrize("min_examples", [10, 1000])
def test_recalibration_keeps_the_ranking_and_matches_the_new_positive_count(min_examples):
    rescorer = make_rescorer(min_examples=min_examples)
    training_set = simulate_images(rescorer, 60, detector_snr=1, classifier_snr=2)
    candidates, targets, is_object = training_set
    negatives = simulate_images(rescorer, 60, detector_snr=1, classifier_snr=2).candidates
    deque(fit_rescorer(rescorer, candidates, targets, in_sample=False))
    assert rescorer.rescored[0] == (min_examples == 10)
    before = rescorer(candidates, 60)
    labeled = label_candidates(rescorer, candidates, concatenate_targets(targets), [False] * 60, 0)
    recalibrate_classes(rescorer, [0], labeled, negatives)

    after = rescorer(candidates, 60)
    assert_close(compute_ap(training_set, after), compute_ap(training_set, before), equal_nan=True)
    is_common = candidates.labels == 0
    assert torch.equal(after[~is_common], before[~is_common])
    # A logistic regression's probabilities sum to its number of positives.
    total = after[is_common].sum() + rescorer(negatives, 60)[negatives.labels == 0].sum()
    assert float(total) == pytest.approx(int(is_object[is_common].sum()), rel=0.02)


def test_candidates_outside_the_budget_keep_their_order_below_the_rest():
    rescorer, test_set = fit_on_simulation(150, detector_snr=1, classifier_snr=2, budget=6)
    candidates = test_set.candidates
    assert int(candidates.region_scores.isnan().sum()) == 4 * TEST_IMAGE_COUNT
    probabilities = rescorer(candidates, TEST_IMAGE_COUNT)
    inside = (candidates.labels == 0) & candidates.in_budget
    outside = (candidates.labels == 0) & ~candidates.in_budget
    assert probabilities[outside].max() < probabilities[inside].min()
    assert (probabilities[outside][candidates.scores[outside].argsort()].diff() >= 0).all()


def test_rescorer_stage_matches_fit_rescorer():
    reference, rescorer = make_rescorer(), make_rescorer()
    candidates, targets, _ = simulate_images(reference, 40, 1, 3)
    deque(fit_rescorer(reference, candidates, targets, in_sample=False))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, **options)
    trainer.fit(RescorerStage(rescorer, candidates, targets, in_sample=False))
    assert rescorer.rescored[0]
    assert torch.equal(rescorer(candidates, 40), reference(candidates, 40))
