"""Benchmark cases for whole models and commands. Each yields `BenchmarkResult` rows."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from baselines import measure_convolution_baseline
from measuring import BenchmarkResult, Launches, Timing, measure_time, parse_megabytes

from clod_torch import CLOD
from clod_torch.ops.chunking import limit_threads
from clod_torch.ops.image_batch import ImageBatch

CONVOLUTION_BASELINE = "convolution baseline"
# The child prints its own status: its `getrusage` would include the parent's peak memory.
_CLI_PROGRAM = (
    "from clod_torch.cli import main; assert not main(); print(open('/proc/self/status').read())"
)


def measure_detector(inputs):
    model, images = inputs.model, list(inputs.images)
    for search, exhaustive in (("exhaustive", True), ("pruned", False)):
        model.detector.settings.exhaustive = exhaustive
        seconds = measure_convolution_baseline(inputs.device)
        timing = measure_time(partial(model.detector, images), len(images), 2)
        yield BenchmarkResult(f"detector, {search} search", timing, CONVOLUTION_BASELINE, seconds)
    timing = measure_time(partial(model, images), len(images), 2)
    with limit_threads(1), Launches() as counts:  # a dispatch mode counts only its own thread
        model(images)
    op_count, sync_count = counts.kernels // len(images), counts.syncs // len(images)
    notes = f"{op_count:,} ops and {sync_count} host syncs per image"
    yield BenchmarkResult("whole model", timing, CONVOLUTION_BASELINE, seconds, notes)


def measure_rescoring(inputs):
    images = list(inputs.images)
    for directory in (inputs.model_directory, *inputs.other_model_directories):
        model = CLOD.load(directory).to(inputs.device)
        candidates = model.detector(images)
        timing = measure_time(partial(model.rescore, images, candidates), len(images), 2)
        classifier_name = type(model.classifier).__name__
        yield BenchmarkResult(f"`rescore`, {directory.name}", timing, notes=classifier_name)


def _measure_tenfold_input(workload, function, small_input, large_input):
    small_timing = measure_time(partial(function, [small_input]), repeat_count=2)
    large_timing = measure_time(partial(function, [large_input]), repeat_count=2)
    notes = f"{large_timing.seconds / small_timing.seconds:.1f}x the time for 10x the input"
    return BenchmarkResult(workload, large_timing, notes=notes)


def measure_scaling(inputs):
    """Time the detector on 10 times the pixels, and the classifier on 10 times the regions."""
    model, image = inputs.model, inputs.images[0]
    model.detector.settings.max_side = 2000
    large_image = F.interpolate(image[None], (1186, 1581))[0]
    yield _measure_tenfold_input("detector, 1581 x 1186", model.detector, image, large_image)

    corners = torch.rand(1000, 2) * 250
    candidates = {
        "boxes": torch.cat([corners, corners + 120], 1),
        "scores": torch.rand(1000),
        "labels": torch.randint(len(model.classes), (1000,)),
    }
    subset = {key: values[:100] for key, values in candidates.items()}
    encoding = model.classifier.encode_batch(ImageBatch.from_stack(image))
    score_regions = partial(model.classifier.score_records, encoding)
    yield _measure_tenfold_input("scoring 1,000 regions", score_regions, subset, candidates)


def _measure_command(command, image_count, *arguments):
    """Return the wall time and the total peak memory of a command in a new process."""
    argv = [sys.executable, "-c", _CLI_PROGRAM, command, *map(str, arguments)]
    start = time.perf_counter()
    output = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    timing = Timing(time.perf_counter() - start, parse_megabytes(output, "VmHWM"), None)
    workload = f"`clod {command}`, {image_count} image{'s' * (image_count > 1)}"
    return BenchmarkResult(workload, timing, notes="cold start; total time and memory")


def measure_commands(inputs):
    accelerator = "cpu" if inputs.device.type == "cpu" else "gpu"
    with tempfile.TemporaryDirectory() as directory:
        split_path = Path(directory, "ids.txt")
        results_path = Path(directory, "detections.json")
        model_flags = ["--model", inputs.model_directory, "--out", results_path]
        model_flags += ["--cache.max_gb", 0, "--trainer.accelerator", accelerator]
        for count in (1, 10, 100):
            yield _measure_command("predict", count, *inputs.image_paths[:count], *model_flags)
        split_path.write_text("".join(f"{path.stem}\n" for path in inputs.image_paths[:10]))
        data_flags = ["--data.root", inputs.image_paths[0].parents[1], "--data.split", split_path]
        report_flags = ["--report", Path(directory, "report.html")]
        yield _measure_command("test", 10, *model_flags, *data_flags, *report_flags)
        yield _measure_command("evaluate", 10, "--detections", results_path, *data_flags)
