"""`fit` with the user's loggers and callbacks, and the progress that it shows."""

import csv
import json
import re
from contextlib import redirect_stderr
from io import StringIO
from types import SimpleNamespace

import pytest
from helpers import CLASSES, make_argv
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import clod_torch
from clod_torch import ClodError, cli
from clod_torch.data.synthetic import generate_dataset
from clod_torch.engine import progress


def parse_fit_config(config_path, root, directory, **options):
    paths = {"data__root": root, "out": directory / "run", "cache__dir": directory / "cache"}
    return cli.parse_arguments(make_argv("fit", config=config_path, **paths, **options))[1]


@pytest.fixture(scope="module")
def monitored_run(tmp_path_factory, config_path):
    """A fit of two classes from an empty cache, with every update of its progress bars."""
    directory = tmp_path_factory.mktemp("monitored")
    generate_dataset(directory / "voc", 30)
    options = {"data__classes": CLASSES[:2], "test": True, "trainer__enable_progress_bar": True}
    config = parse_fit_config(config_path, directory / "voc", directory, **options)
    logger, stage_names = TensorBoardLogger(directory / "tensorboard"), []
    callback = LambdaCallback(on_fit_end=lambda trainer, stage: stage_names.append(stage.name))
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(StringIO()) as stderr:
        patch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
        patch.setattr(progress, "_REDRAW_INTERVAL_SECONDS", 0)
        clod_torch.fit(config, loggers=[logger], callbacks=[callback])
    return SimpleNamespace(
        config=config, logger=logger, stage_names=stage_names, stderr=stderr.getvalue()
    )


def test_tensorboard_gets_the_csv_rows_of_each_stage_at_distinct_steps(monitored_run):
    events = EventAccumulator(monitored_run.logger.log_dir).Reload()
    directory, steps = monitored_run.config.out, []
    for stage, metric, series_names in (
        ("sift codebook", "inertia", ["sift codebook"]),
        ("lbp codebook", "inertia", ["lbp codebook"]),
        ("pca", "variance_kept", ["pca"]),
        ("part models", "objective", ["part models/fish", "part models/house"]),
        ("linear svm", "gap", ["linear svm"]),
        ("rescorer", "cross_validated_map", ["rescorer"]),
    ):
        assert stage in monitored_run.stage_names
        scalars = [scalar for name in series_names for scalar in events.Scalars(f"{name}/{metric}")]
        scalars.sort(key=lambda scalar: scalar.step)
        text = (directory / "logs" / stage / "version_0" / "metrics.csv").read_text()
        expected = [float(row[metric]) for row in csv.DictReader(StringIO(text)) if row[metric]]
        assert [scalar.value for scalar in scalars] == pytest.approx(expected)
        steps += [scalar.step for scalar in scalars]
    assert steps == sorted(set(steps))
    (test_map,) = events.Scalars("test/map")
    scores = json.loads((directory / "scores.json").read_text())
    assert test_map.value == pytest.approx(scores["map"]) and test_map.step > steps[-1]


def test_loggers_and_callbacks_do_not_change_the_run(monitored_run, caplog):
    config_path = monitored_run.config.out / "config.yaml"
    expected = config_path.read_text()
    with caplog.at_level("INFO", "clod_torch"):
        clod_torch.fit(monitored_run.config)
    assert "already holds this model" in caplog.text and config_path.read_text() == expected


def test_dpm_progress_names_classes_and_phases_and_reaches_its_total(monitored_run):
    lines = [line for line in monitored_run.stderr.splitlines() if line.startswith("DPMs")]
    for pattern in (
        r"house \(warped positives\): labeling positives, 2/\d+ images",
        r"fish \(roots\): labeling positives, 2/\d+ images",
        r"\[\d\d:\d\d<\d\d:\d\d\], fish, house \(mixture\): mining negatives, 2/\d+ images",
        r"house \(parts\): solving",
    ):
        assert any(re.search(pattern, line) for line in lines), pattern
    counts = [tuple(map(float, line.split()[1].split("/"))) for line in lines]
    done_counts, totals = map(list, zip(*counts, strict=True))
    assert done_counts == sorted(done_counts) and totals == sorted(totals, reverse=True)
    metrics_path = monitored_run.config.out / "logs" / "part models" / "version_0" / "metrics.csv"
    _, *rounds, _ = metrics_path.read_text().splitlines()  # Lightning repeats the last row
    assert done_counts[-1] == totals[-1] == len(rounds)


def test_fit_caches_no_stage_that_a_callback_stopped(monitored_run, config_path, tmp_path):
    root, statuses = monitored_run.config.data.root, []
    config = parse_fit_config(config_path, root, tmp_path, task="classification")
    logger = CSVLogger(tmp_path / "csv")
    logger.finalize = statuses.append
    callback = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True)
    )
    for _ in range(2):
        with pytest.raises(ClodError, match="stopped the stage 'sift codebook'"):
            clod_torch.fit(config, loggers=logger, callbacks=callback)
    assert statuses == ["failed", "failed"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"loggers": ["tensorboard"]}, "loggers must be instances of .* Logger"),
        ({"callbacks": [print]}, "callbacks must be instances of .* Callback"),
        ({"callbacks": [ModelCheckpoint()]}, "must not include a ModelCheckpoint"),
    ],
)
def test_fit_rejects_invalid_loggers_and_callbacks(config_path, tmp_path, options, message):
    with pytest.raises(ClodError, match=message):
        clod_torch.fit(parse_fit_config(config_path, tmp_path, tmp_path), **options)
