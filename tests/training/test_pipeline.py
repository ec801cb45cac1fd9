import copy

from helpers import make_argv
from torch.testing import assert_close

from clod_torch import cli, read_image
from clod_torch.engine.runner import Runner
from clod_torch.io.images import get_content_id
from clod_torch.training import pipeline
from clod_torch.training.plan import make_training_plan


def test_spare_fits_the_rescorer_only_on_images_that_the_detector_was_not_trained_on(
    dataset_root, config_path, model, tmp_path, monkeypatch
):
    detector_paths, rescorer_calls = [], []
    train_rescorer = pipeline.train_rescorer

    def reuse_detector(context, classes, indices):
        """Record the images, and skip the slow DPM training, which has its own tests."""
        detector_paths.extend(context.records[index].path for index in indices)
        return copy.deepcopy(model.detector)

    def record_rescorer_call(context, rescorer, *arguments):
        rescorer_calls.append(arguments)
        train_rescorer(context, rescorer, *arguments)

    monkeypatch.setattr(pipeline, "train_detector", reuse_detector)
    monkeypatch.setattr(pipeline, "train_rescorer", record_rescorer_call)
    options = {"data__root": dataset_root, "out": tmp_path, "detector__training__spare": 0.4}
    _, fit_config = cli.parse_arguments(make_argv("fit", config=config_path, **options))
    runner = Runner(fit_config)
    plan = make_training_plan(fit_config, runner)
    trained = pipeline.TrainingPipeline(plan, runner).run()

    held_out = [sample for sample in plan.samples if sample.path not in detector_paths]
    assert (len(detector_paths), len(held_out)) == (38, 25)
    ((candidates, targets, in_sample),) = rescorer_calls
    assert in_sample == [False] * 25
    assert_close(targets, [sample.target for sample in held_out])
    expected = model.detector([read_image(sample.path) for sample in held_out])
    for actual, reference in zip(candidates.to_list(25), expected, strict=True):
        assert_close(actual["boxes"], reference["boxes"], atol=0.01, rtol=0)

    assert trained.detector.training_images == {get_content_id(path) for path in detector_paths}
    assert trained.training_images == {get_content_id(sample.path) for sample in plan.samples}
