"""Fits the rescorer on cross-fitted classifier scores."""

from collections.abc import Mapping, Sequence

import torch

from clod_torch.engine.cache import CacheRecord
from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import ImageRecord, ImageTask
from clod_torch.lightning.stages import RescorerStage
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates
from clod_torch.structures import Detections, DetectionTable, Target, get_tensors
from clod_torch.svm import LinearSVM
from clod_torch.training.classifier_tasks import EncodeTask, ScoreRegionsTask
from clod_torch.training.context import TrainingContext

_CPU = torch.device("cpu")


def select_within_budget(rescorer: Rescorer, candidates: Detections) -> Detections:
    """Return a copy of one image's candidates that are within the budget, by descending score."""
    rows = rescorer.select_top_k(candidates["scores"], torch.zeros_like(candidates["labels"]))
    return Detections(
        boxes=candidates["boxes"][rows],
        scores=candidates["scores"][rows],
        labels=candidates["labels"][rows],
    )


def map_by_fold(
    runner: Runner, title: str, tasks: Sequence[ImageTask], records: Mapping[int, ImageRecord]
) -> list[CacheRecord]:
    """Run each image's task, in one pass for each distinct task.

    Args:
        runner: Runs the passes.
        title: The title of the progress bars.
        tasks: Each image's task. The images of a fold share one instance.
        records: The images to process, by their index in `tasks`.

    Returns:
        The results, in the order of `records`.
    """
    results: dict[int, CacheRecord] = {}
    fold_tasks = dict.fromkeys(tasks)
    for fold_number, task in enumerate(fold_tasks, 1):
        indices = [index for index in records if tasks[index] is task]
        fold_title = f"{title}, fold {fold_number}" if len(fold_tasks) > 1 else title
        fold_results = runner.map(fold_title, task, [records[index] for index in indices])
        results.update(zip(indices, fold_results, strict=True))
    return [results[index] for index in records]


def score_candidates(
    runner: Runner,
    rescorer: Rescorer,
    encode: EncodeTask,
    svms: Sequence[LinearSVM],
    records: Sequence[ImageRecord],
    candidates: Sequence[Detections],
) -> ScoredCandidates:
    """Score the supporting regions of the candidates within the budget.

    An image with no such candidate is not encoded.

    Args:
        runner: Runs the per-image tasks.
        rescorer: Defines the budget.
        encode: Encodes an image with the fitted classifier.
        svms: The SVM for each image. For cross-fitting, one that was not trained on it.
        records: The images.
        candidates: Each image's candidates.

    Returns:
        All the candidates, on the CPU.
    """
    requests = {}
    for index, (record, image_candidates) in enumerate(zip(records, candidates, strict=True)):
        selected = select_within_budget(rescorer, image_candidates)
        if len(selected["labels"]):
            requests[index] = record.with_arguments(get_tensors(selected))
    tasks = {svm: ScoreRegionsTask(encode, runner.cache, svm) for svm in dict.fromkeys(svms)}
    results = map_by_fold(runner, "classify regions", [tasks[svm] for svm in svms], requests)
    score_chunks = [result["scores"] for result in results] or [torch.zeros(0, device=_CPU)]
    region_scores = torch.cat(score_chunks)

    table = DetectionTable.from_list(candidates, _CPU)
    rows = rescorer.select_top_k(table.scores, table.image_index)
    bounds = region_scores.new_tensor([record.size.bounds for record in records])
    return ScoredCandidates.from_candidates(table, rows, region_scores, bounds)


def train_rescorer(
    context: TrainingContext,
    rescorer: Rescorer,
    candidates: ScoredCandidates,
    targets: Sequence[Target],
    in_sample: Sequence[bool],
) -> None:
    """Load `rescorer` from the cache, or run a `RescorerStage` with these arguments."""
    seed = context.config.seed
    settings = rescorer.settings, rescorer.score_kind, rescorer.classes
    context.fit_module(
        "rescorer",
        rescorer,
        (settings, candidates, targets, in_sample, seed),
        lambda: RescorerStage(rescorer, candidates, targets, in_sample=in_sample, seed=seed),
    )
