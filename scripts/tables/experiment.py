"""One config's training pipeline and test images, with each stage's time and peak memory."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

from clod_torch.cli import parse_arguments
from clod_torch.detector import DeformablePartDetector
from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import DetectTask
from clod_torch.evaluation.average_precision import (
    Ranking,
    rank_detections,
    rank_images,
    summarize_rankings,
)
from clod_torch.structures import Detections, Sample
from clod_torch.training.pipeline import TrainingPipeline
from clod_torch.training.plan import make_training_plan


def _is_tuning_image(sample: Sample) -> bool:
    """Return whether a test image is in the quarter on which settings were selected."""
    return int(sample.id.split("_")[-1]) % 4 == 0


def _reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _read_peak_memory_gb() -> float:
    kibibytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return kibibytes * 1024 / 1e9


class Experiment:
    """The plan and pipeline that `clod fit` would run. A cached stage takes almost no time.

    Args:
        argv: The arguments of `clod fit`.
    """

    def __init__(self, argv: Sequence[str]) -> None:
        _, self.config = parse_arguments(["fit", *argv])
        self.runner = Runner(self.config)
        self.plan = make_training_plan(self.config, self.runner)
        self.pipeline = TrainingPipeline(self.plan, self.runner)
        self.classes = self.plan.classes
        self.stage_costs: dict[str, dict[str, float]] = {}

        dataset_index = self.plan.dataset_index
        positions, split = self.plan.get_test_positions(), dataset_index.test_split
        self.test_samples = dataset_index.load(positions, self.classes, split).samples
        self.test_records = self.runner.make_records(self.test_samples)
        self.tuning_indices: list[int] = []
        self.held_out_indices: list[int] = []
        for index, sample in enumerate(self.test_samples):
            subset = self.tuning_indices if _is_tuning_image(sample) else self.held_out_indices
            subset.append(index)

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        """Record the enclosed block's wall-clock time and peak memory in `stage_costs`."""
        _reset_peak_memory()
        start_time = time.perf_counter()
        yield
        minutes = (time.perf_counter() - start_time) / 60
        self.stage_costs[name] = {"minutes": minutes, "gb": _read_peak_memory_gb()}

    @cached_property
    def detector(self) -> DeformablePartDetector:
        if self.plan.detector:
            return self.plan.detector.to(self.runner.device)
        with self.measure_stage("DPM training"):
            detector = self.pipeline.train_detector()
        detector.save(self.config.out / "detector", overwrite=True)
        return detector

    def find_training_candidates(self) -> list[Detections]:
        detector = self.detector  # outside the block: training it is a separate stage
        with self.measure_stage("candidates in the training images"):
            return self.pipeline.find_candidates(detector)

    def find_test_candidates(self) -> list[Detections]:
        task = DetectTask(self.detector, self.runner.cache)
        with self.measure_stage(title := "candidates in the test images"):
            return list(self.runner.map(title, task, self.test_records))

    def rank_results(
        self, results: Sequence, indices: Sequence[int] | None = None
    ) -> list[Ranking]:
        """Return each class's ranking.

        Args:
            results: Each test image's detections or, for classification, its scores [classes].
            indices: The test images to use. Default: all.
        """
        if indices is None:
            indices = range(len(self.test_samples))
        samples = [self.test_samples[index] for index in indices]
        results = [results[index] for index in indices]
        if self.config.task == "classification":
            presence = torch.stack([sample.presence for sample in samples])
            return rank_images(torch.stack(results), presence)
        return rank_detections(results, [sample.target for sample in samples], len(self.classes))

    def summarize_results(self, results: Sequence) -> dict:
        """Return the AP on all test images, and as `untouched` the mAP on the held-out ones."""
        scores, held_out_scores = (
            summarize_rankings(self.rank_results(results, indices), self.classes, all_points=False)
            for indices in (None, self.held_out_indices)
        )
        return scores | {
            "images": len(self.test_samples),
            "untouched": held_out_scores["map"],
            "stages": self.stage_costs,
        }
