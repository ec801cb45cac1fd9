import shutil

import pytest
import torch
from helpers import load_samples, run_cli

from clod_torch import CLOD, ops, read_image
from clod_torch.training.classifier_tasks import RefineBoxesTask


def test_class_whose_ap_refinement_lowers_keeps_its_boxes(
    dataset_root, config_path, run_directory, tmp_path, monkeypatch, capsys
):
    target_boxes = {sample.path: sample.target["boxes"] for sample in load_samples(dataset_root)}

    def move_boxes(task, records, encodings):
        """Move each house off its object, and every other box onto the nearest one."""
        results = []
        for record in records:
            boxes, labels = record.arguments["boxes"], record.arguments["labels"]
            object_boxes = torch.cat([target_boxes[record.path], torch.zeros(1, 4)])
            nearest = object_boxes[ops.box_iou(boxes[:, None], object_boxes).argmax(1)]
            moved = (boxes + 40).where(labels[:, None] == 1, nearest)
            results.append({"boxes": moved, "scores": torch.zeros(len(boxes))})
        return results

    monkeypatch.setattr(RefineBoxesTask, "compute", move_boxes)
    options = {
        "data__root": dataset_root,
        "detector__model": run_directory,
        "rescorer__refine": True,
    }
    cache_directory = shutil.copytree(config_path.parent / "cache", tmp_path / "cache")
    # A margin that no other test uses keeps their cached boxes out of this run.
    options |= {"cache__dir": cache_directory, "classifier__margin": 0.01}
    assert run_cli("fit", config=config_path, out=tmp_path / "run", **options) == 0
    assert "house is not refined" in capsys.readouterr().err
    model = CLOD.load(tmp_path / "run")
    assert model.rescorer.refinable.tolist() == [True, False, True]

    images = [read_image(sample.path) for sample in load_samples(dataset_root, "test")[:6]]
    refined_results = model(images)
    model.rescorer.settings.refine = False
    for refined, baseline in zip(refined_results, model(images), strict=True):
        refined_mask, baseline_mask = refined["labels"] == 1, baseline["labels"] == 1
        assert torch.equal(
            refined["boxes"][refined_mask].sum(1).sort().values,
            baseline["boxes"][baseline_mask].sum(1).sort().values,
        )
        # The other classes' refined scores are context features, so its scores change slightly.
        expected = pytest.approx(baseline["scores"][baseline_mask].tolist(), abs=0.03)
        assert refined["scores"][refined_mask].tolist() == expected
