import pytest
import torch
from helpers import has_equal_state, load_samples, make_argv
from PIL import Image
from torch.testing import assert_close

from clod_torch import cli, read_image
from clod_torch.engine.runner import Runner
from clod_torch.structures import Sample
from clod_torch.training import scrambling
from clod_torch.training.classifier_tasks import EncodeTask
from clod_torch.training.pipeline import TrainingPipeline
from clod_torch.training.plan import make_training_plan
from clod_torch.training.scrambling import (
    DetectScrambledTask,
    ScrambledRecord,
    scramble_objects,
    select_images_to_scramble,
)


@pytest.fixture
def fit_config(dataset_root, config_path, run_directory, tmp_path):
    """The settings of a run that reuses DPMs, and whose training images all show a fish."""
    samples = load_samples(dataset_root, "trainval")
    list_path = tmp_path / "fish.txt"
    list_path.write_text("\n".join(sample.id for sample in samples if sample.presence[0] > 0))
    argv = make_argv(
        "fit",
        config=config_path,
        data__root=dataset_root,
        data__train_split=list_path,
        detector__model=run_directory,
        out=tmp_path / "run",
    )
    return cli.parse_arguments(argv)[1]


def test_scramble_objects_swaps_quadrants_and_flips_a_copy():
    image = torch.arange(12).view(1, 3, 4)
    boxes = torch.tensor([[-3.0, 0.0, 2.0, 2.0], [3.1, 2.0, 3.2, 9.0]])  # clipped, and subpixel
    actual = scramble_objects(image, boxes)
    assert actual[0].tolist() == [[8, 9, 10, 11], [1, 0, 6, 7], [5, 4, 2, 3]]
    assert image.flatten().tolist() == list(range(12))


def test_selection_is_a_fraction_of_the_indices_without_crowds():
    crowd_flags = [torch.tensor([index % 2 == 1]) for index in range(40)]
    samples = [Sample("", None, {"crowd": crowd}, None) for crowd in crowd_flags]
    indices = select_images_to_scramble(samples, range(20, 40), seed=0)
    assert len(set(indices)) == 6
    assert set(indices) < set(range(20, 40, 2))


def test_tasks_process_the_scrambled_image_under_its_own_cache_key(
    fit_config, dataset_root, model, tmp_path
):
    sample = next(sample for sample in load_samples(dataset_root) if sample.presence.max() > 0)
    image = scramble_objects(read_image(sample.path), sample.target["boxes"])
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / "scrambled.png")
    runner = Runner(fit_config)
    reference_sample = Sample("", tmp_path / "scrambled.png", None, None)
    original, reference = runner.make_records([sample, reference_sample])
    record = ScrambledRecord.from_record(original, sample.target["boxes"]).with_arguments({})
    for task in (
        DetectScrambledTask(model.detector, runner.cache),
        EncodeTask(model.classifier, runner.cache),
    ):
        _, expected, actual = (
            next(runner.map(None, task, [item])) for item in (original, reference, record)
        )
        assert_close(actual, expected)


def test_scrambled_images_change_only_the_calibration_of_the_ubiquitous_class(
    fit_config, monkeypatch
):
    def fit_model():
        runner = Runner(fit_config)
        plan = make_training_plan(fit_config, runner)
        assert plan.recalibrated_labels == [0]
        return TrainingPipeline(plan, runner).run()

    model = fit_model()
    monkeypatch.setattr(scrambling, "_SCRAMBLED_FRACTION", 0)
    reference = fit_model()
    is_changed = (model.rescorer.calibration != reference.rescorer.calibration).flatten(1).any(1)
    assert is_changed.tolist() == [True, False, False]
    model.rescorer.calibration = reference.rescorer.calibration
    assert has_equal_state(model, reference)
