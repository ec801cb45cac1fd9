"""`clod fit`: trains a model, and writes the files of its run directory."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import yaml
from torch import nn
lazy from pytorch_lightning import Callback
lazy from pytorch_lightning.loggers import Logger

from clod_torch.commands.inference import Inference, get_drawing_path
from clod_torch.commands.outputs import OutputGuard, guard_outputs
from clod_torch.commands.test import REPORT_FILE, run_test
from clod_torch.config import FitConfig, JobConfig, TestConfig, get_field_values
from clod_torch.data.training_images import HOLDOUT_FILE
from clod_torch.detector.external import ExternalDetector
from clod_torch.engine.runner import Runner
from clod_torch.errors import ClodError
from clod_torch.evaluation.tables import print_scores
from clod_torch.io import checkpoint, files
from clod_torch.model import CLOD
from clod_torch.training.plan import TrainingPlan, make_training_plan
from clod_torch.visualization.filters import draw_filters, get_filter_path
lazy from clod_torch.lightning.loggers import RunMonitors
lazy from clod_torch.training.pipeline import TrainingPipeline

log = logging.getLogger(__name__)

_CONFIG_FILE = "config.yaml"
_SCORES_FILE = "scores.json"
_FILTERS_DIRECTORY = "filters"
_DRAWINGS_DIRECTORY = "detections"


def fit(
    config: FitConfig,
    detector: ExternalDetector | None = None,
    *,
    backbone: nn.Module | None = None,
    loggers: Logger | Sequence[Logger] = (),
    callbacks: Callback | Sequence[Callback] = (),
) -> CLOD:
    """Train a model, and save it in `config.out`.

    If that directory already holds the model of the same inputs and settings, it is loaded instead.

    Args:
        config: The settings of the run.
        detector: An external detector that proposes the candidates, instead of DPMs.
        backbone: A module that computes the classifier's features, instead of hand-crafted ones.
        loggers: Lightning loggers, in addition to the CSV files. They get each metric as
            `<stage>/<metric>`, with steps that count through the whole run.
        callbacks: Lightning callbacks, for the `Trainer` of each stage that is not in the cache.

    Returns:
        The model.

    Raises:
        ClodError: If an input is invalid, or an output may not be written.
    """
    files.check_writable(config.out / checkpoint.DESCRIPTION_FILE)
    if config.data.synthetic and config.data.root is None:
        config = replace(config, data=replace(config.data, root=config.out / "synthetic"))
    monitors = RunMonitors(loggers or (), callbacks or ()) if loggers or callbacks else None
    runner = Runner(config, monitors)
    with guard_outputs(config.overwrite) as outputs:

        def run_command() -> CLOD:
            with monitors.finalize_on_exit() if monitors else nullcontext():
                return _run_fit(config, runner, outputs, detector, backbone)

        return runner.run(run_command)


def _run_fit(
    config: FitConfig,
    runner: Runner,
    outputs: OutputGuard,
    external_detector: ExternalDetector | None,
    backbone: nn.Module | None,
) -> CLOD:
    plan = make_training_plan(config, runner, external_detector, backbone)
    is_up_to_date = _check_existing_model(plan)
    outputs.add_inputs(_list_input_paths(plan))
    run_files = _make_run_files(plan, outputs)
    outputs.declare_outputs(_list_output_paths(plan, run_files, is_up_to_date))

    if is_up_to_date:
        log.info(f"{config.out} already holds this model")
        model = CLOD.load(config.out, backbone=backbone)
    else:
        model = TrainingPipeline(plan, runner).run()
    _write_run_directory(plan, model, run_files, outputs, is_up_to_date)

    if config.test:
        test_config = _make_test_config(config)
        inference = Inference(test_config, runner, outputs, external_detector, backbone)
        scores = run_test(test_config, inference)
        print_scores(scores)
        if runner.monitors:
            runner.monitors.log_test_scores(scores)
    return model


def _check_existing_model(plan: TrainingPlan) -> bool:
    """Return whether the saved model can be reused. Refuse to replace a different one unasked."""
    directory = plan.config.out
    if plan.config.overwrite or not checkpoint.is_model_directory(directory):
        return False
    if checkpoint.read_description(directory).get("recipe") != plan.fingerprint:
        raise ClodError(
            f"{directory} already holds a different model: "
            "choose another --out, or pass --overwrite true"
        )
    return True


def _list_input_paths(plan: TrainingPlan) -> list[Path]:
    """Return the images, and the files of a reused model."""
    paths = [entry.path for entry in plan.dataset_index.entries] + plan.background_paths
    if plan.detector and (model_path := plan.config.detector.model):
        paths += checkpoint.list_model_files(checkpoint.resolve_model_directory(model_path))
    return paths


def _make_run_files(plan: TrainingPlan, outputs: OutputGuard) -> dict[Path, str]:
    """Return the contents of the text files that describe the run, by path."""
    run_files = {}
    config_path = plan.config.out / _CONFIG_FILE
    if outputs.select_inputs([config_path]):
        log.info(f"{config_path} is an input of this command, and is not rewritten")
    else:
        settings = json.loads(json.dumps(asdict(plan.config), default=str)) | {"overwrite": False}
        run_files[config_path] = yaml.safe_dump(settings, sort_keys=False)
    if positions := plan.dataset_split.holdout_positions:
        lines = [f"{plan.dataset_index.ids[position]}\n" for position in positions]
        run_files[plan.config.out / HOLDOUT_FILE] = "".join(lines)
    return run_files


def _list_output_paths(
    plan: TrainingPlan, run_files: dict[Path, str], is_up_to_date: bool
) -> list[Path]:
    """Return every file that the run may write, so that all are checked before training."""
    config, directory = plan.config, plan.config.out
    paths = list(run_files)
    if not is_up_to_date:
        paths += checkpoint.list_model_files(directory)
    if plan.trains_detector:
        paths += [get_filter_path(directory / _FILTERS_DIRECTORY, name) for name in plan.classes]
    if config.test:
        paths.append(directory / _SCORES_FILE)
    if config.test and config.task == "detection":
        paths += [
            get_drawing_path(directory / _DRAWINGS_DIRECTORY, plan.dataset_index.ids[position])
            for position in plan.get_test_positions()
        ]
    return paths


def _list_stale_paths(plan: TrainingPlan, outputs: OutputGuard, is_up_to_date: bool) -> list[Path]:
    """Return the files in the run directory that describe only a previous model or split."""
    directory = plan.config.out
    paths = [] if plan.dataset_split.holdout_positions else [directory / HOLDOUT_FILE]
    image_paths: list[Path] = []
    if not is_up_to_date:
        paths += [directory / _SCORES_FILE, directory / REPORT_FILE]
        image_paths += (directory / _FILTERS_DIRECTORY).glob("*.png")
        image_paths += (directory / _DRAWINGS_DIRECTORY).glob("*.jpg")
    stale_paths = {path for path in paths + image_paths if outputs.is_own_output(path)}
    if not is_up_to_date and checkpoint.is_model_directory(directory):
        # These describe the model that is being replaced, even if the manifest does not list them.
        stale_paths.update(path for path in paths if path.is_file())
    return sorted(stale_paths.difference(outputs.select_inputs(stale_paths)))


def _write_run_directory(
    plan: TrainingPlan,
    model: CLOD,
    run_files: dict[Path, str],
    outputs: OutputGuard,
    is_up_to_date: bool,
) -> None:
    directory = plan.config.out
    # The run files are committed last, so a failed save keeps those of the previous model.
    with ExitStack() as pending_writes:
        for path, text in run_files.items():
            temporary_path = pending_writes.enter_context(files.atomic_write(path))
            temporary_path.write_bytes(text.encode())
        for path in _list_stale_paths(plan, outputs, is_up_to_date):
            path.unlink(missing_ok=True)
        if not is_up_to_date:
            model.save(directory, overwrite=True, recipe=plan.fingerprint)
            log.info(f"saved the model in {directory}")
    if model.detector and plan.trains_detector:
        draw_filters(model.detector, directory / _FILTERS_DIRECTORY)


def _make_test_config(config: FitConfig) -> TestConfig:
    return TestConfig(
        model=config.out,
        data=replace(config.data, classes=None, synthetic=0),
        json=config.out / _SCORES_FILE,
        draw=config.out / _DRAWINGS_DIRECTORY if config.task == "detection" else None,
        **get_field_values(config, JobConfig),
    )
