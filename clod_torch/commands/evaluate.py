"""`clod evaluate`."""

from collections.abc import Sequence
from typing import Any

from clod_torch.commands.outputs import OutputGuard, guard_outputs
from clod_torch.config import EvaluateConfig
from clod_torch.data.dataset import DatasetIndex
from clod_torch.data.results import (
    check_matched_results,
    match_results,
    read_results,
    select_searched_classes,
)
from clod_torch.evaluation.average_precision import rank_detections, summarize_rankings
from clod_torch.evaluation.tables import write_scores
from clod_torch.io.images import read_image_size
from clod_torch.structures import Detections
lazy from clod_torch.evaluation.coco import compute_coco_ap


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    """Score a results file against a data set's annotations.

    Returns:
        The scores, as they are written to `config.json`.
    """
    with guard_outputs(config.overwrite) as outputs:
        return _run_evaluation(config, outputs)


def compute_split_coco_ap(
    dataset_index: DatasetIndex,
    indices: Sequence[int],
    detections: Sequence[Detections],
    classes: Sequence[str],
    scored_classes: Sequence[str] | None = None,
) -> dict[str, float]:
    """Compute COCO's AP as pycocotools does from the data set's own annotation file.

    Args:
        dataset_index: The data set.
        indices: The images to score.
        detections: One record for each of those images.
        classes: The names of the detections' labels.
        scored_classes: The classes to average over. Default: all of `classes`.
    """
    labels = {name: classes.index(name) for name in scored_classes or classes}
    targets = dataset_index.make_coco_targets(indices, labels)
    # pycocotools breaks ties between images by ascending id.
    coco_ids = [dataset_index.entries[index].coco_id or 0 for index in indices]
    order = sorted(
        range(len(indices)), key=lambda row: (isinstance(coco_ids[row], str), coco_ids[row])
    )
    return compute_coco_ap(
        [detections[row] for row in order], [targets[row] for row in order], len(classes)
    )


def _run_evaluation(config: EvaluateConfig, outputs: OutputGuard) -> dict[str, Any]:
    dataset_index = DatasetIndex(config.data)
    split = dataset_index.test_split
    indices = dataset_index.get_split(split or "all")
    dataset_index.log_summary(indices, split)
    classes = dataset_index.list_classes(indices)
    results = read_results(config, classes, dataset_index.layout.category_names)
    if results.declared and not config.data.classes:
        classes = select_searched_classes(classes, results.declared)
    samples = dataset_index.load(indices, classes).samples
    outputs.add_inputs(entry.path for entry in dataset_index.entries)
    outputs.declare_outputs([config.json])
    detections = match_results(
        results,
        samples,
        classes,
        get_size=lambda index: samples[index].size or read_image_size(samples[index].path),
        known=dataset_index.index,
    )
    targets = [sample.target for sample in samples]
    assert config.detections is not None
    check_matched_results(config.detections, results, detections, () if split else targets)
    rankings = rank_detections(detections, targets, len(classes))
    scores = summarize_rankings(rankings, classes, config.all_points) | {"images": len(samples)}
    if config.coco:
        scores["coco"] = compute_split_coco_ap(dataset_index, indices, detections, classes)
    return write_scores(config.json, scores)
