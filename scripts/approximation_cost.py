"""Measure the AP cost of pruning and of the two-level codebook search.

    python scripts/approximation_cost.py --model runs/release5 --data.root VOC --data.split LIST

It takes the arguments of `clod test`. The codebook search is measured only for a bag of words.
"""

import sys

import torch

from clod_torch import BagOfWordsClassifier, ops
from clod_torch.cli import parse_arguments
from clod_torch.commands.inference import Inference
from clod_torch.commands.outputs import OutputGuard
from clod_torch.data.dataset import DatasetIndex
from clod_torch.engine.runner import Runner
from clod_torch.errors import raise_first_error
from clod_torch.evaluation.average_precision import rank_detections, summarize_rankings
from clod_torch.structures import select_rows

SCORE_THRESHOLD = -0.95  # the paper's threshold for candidates
MATCH_IOU_THRESHOLD = 0.5


def compute_pruning_recall(pruned, exhaustive):
    """Return the fraction of exhaustive detections above `SCORE_THRESHOLD` that pruning keeps."""
    matches = []
    for actual, reference in zip(pruned, exhaustive, strict=True):
        expected = select_rows(reference, reference["scores"] > SCORE_THRESHOLD)
        is_match = ops.box_iou(expected["boxes"][:, None], actual["boxes"]) >= MATCH_IOU_THRESHOLD
        is_match &= expected["labels"][:, None] == actual["labels"]
        matches.append(is_match.any(1))
    return torch.cat(matches).float().mean()


def measure_approximations(config, runner):
    inference = Inference(config, runner, OutputGuard(False, set()), None, None)
    model = inference.model
    dataset_index = DatasetIndex(config.data)
    image_ids = dataset_index.get_split(dataset_index.test_split)
    samples = dataset_index.load(image_ids, model.classes).samples
    targets = [sample.target for sample in samples]

    def run_model():
        results = raise_first_error(inference.run(inference.make_requests(samples)))
        _, candidates, detections = zip(*results, strict=True)
        return candidates, detections

    def print_mean_ap(name, detections):
        rankings = rank_detections(detections, targets, len(model.classes))
        eleven_point_map = summarize_rankings(rankings, model.classes, all_points=False)["map"]
        all_point_map = summarize_rankings(rankings, model.classes, all_points=True)["map"]
        print(f"{name}: {100 * eleven_point_map:.2f} mAP, {100 * all_point_map:.2f} all-point")

    model.detector.settings.exhaustive = True
    exhaustive_candidates, _ = run_model()
    print_mean_ap("detector, exhaustive", exhaustive_candidates)
    model.detector.settings.exhaustive = False
    pruned_candidates, detections = run_model()
    print_mean_ap("detector, pruned", pruned_candidates)
    recall = compute_pruning_recall(pruned_candidates, exhaustive_candidates)
    print(f"pruning keeps {recall:.1%} of the detections above {SCORE_THRESHOLD}", flush=True)

    if isinstance(model.classifier, BagOfWordsClassifier):
        print_mean_ap("CLOD, two-level search", detections)
        for vocabulary in model.classifier.vocabularies.values():
            vocabulary.centres = vocabulary.centres[:0]  # without coarse centers, search is exact
        print_mean_ap("CLOD, exact search", run_model()[1])


def main():
    _, config = parse_arguments(["test", *sys.argv[1:]])
    runner = Runner(config)
    runner.run(lambda: measure_approximations(config, runner))


if __name__ == "__main__":
    main()
