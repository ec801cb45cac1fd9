"""Time the pretrained model on a CUDA GPU, with the Triton back end and with plain torch.

    python scripts/benchmark/gpu.py --data VOC2007 [--split test]

`clod test` is timed after a warm-up run, from JPEG files to the AP table, with an empty cache.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import torch
from measuring import format_table_row
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import clod_torch
from clod_torch.config import CacheConfig, DataConfig, TestConfig, TrainerConfig
from clod_torch.data.dataset import DatasetIndex

COMMON_CLASSES = ["bicycle", "car", "cat", "horse", "person"]
BATCH_SIZE = 32


def measure_seconds(function, repeat_count):
    """Return the median duration of `function`, after one warm-up call."""
    durations = []
    for _ in range(repeat_count + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:])


def copy_dataset(samples, image_count, root):
    """Write a VOC tree of `image_count` images, repeating `samples` as often as necessary."""
    for name in ("JPEGImages", "Annotations"):
        (root / name).mkdir(parents=True)
    for index, sample in enumerate(islice(cycle(samples), image_count)):
        # Trailing bytes give each copy a distinct cache key, without changing its pixels.
        contents = sample.path.read_bytes() + index.to_bytes(4)
        (root / "JPEGImages" / f"{index:06}.jpg").write_bytes(contents)
        annotation = sample.path.parents[1] / "Annotations" / f"{sample.id}.xml"
        shutil.copyfile(annotation, root / "Annotations" / f"{index:06}.xml")
    return DataConfig(root=root, split="all")


def run_test_command(data, accelerator, model=None):
    """Return the seconds that `clod test` takes with an empty cache, and the classes' mean AP."""
    trainer = TrainerConfig(accelerator=accelerator, devices=1, enable_progress_bar=False)
    with tempfile.TemporaryDirectory() as directory:
        cache = CacheConfig(dir=Path(directory))
        start = time.perf_counter()
        scores = clod_torch.test(TestConfig(model=model, data=data, cache=cache, trainer=trainer))
        seconds = time.perf_counter() - start
    return seconds, 100 * statistics.mean(scores["ap"][name] for name in COMMON_CLASSES)


def profile_call(function):
    """Return one call's GPU events by descending time, and its number of host syncs."""
    function()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    averages = profiler.key_averages()
    events = [event for event in averages if event.device_type == DeviceType.CUDA]
    sync_count = sum(event.count for event in averages if event.key == "cudaStreamSynchronize")
    return sorted(events, key=lambda event: -event.self_device_time_total), sync_count


def measure_backend(samples, data, image_count):
    """Return the active back end's metrics by name, and the GPU events of one batch."""
    model = clod_torch.CLOD.pretrained().cuda()
    images = [clod_torch.read_image(sample.path) for sample in samples[: 5 * BATCH_SIZE]]
    _, mean_ap = run_test_command(data, "gpu")
    with tempfile.TemporaryDirectory() as directory:
        seconds, _ = run_test_command(copy_dataset(samples, image_count, Path(directory)), "gpu")
    detector_seconds = measure_seconds(lambda: model.detector(images), 3)
    model_seconds = measure_seconds(lambda: model(images), 3)
    latencies = [measure_seconds(partial(model, [image]), 3) for image in images[:20]]
    metrics = {
        "`clod test`, images/s": f"{image_count / seconds:.0f}",
        "model on decoded images, images/s": f"{len(images) / model_seconds:.0f}",
        "detector alone, images/s": f"{len(images) / detector_seconds:.0f}",
        "single-image latency, ms": f"{1e3 * statistics.median(latencies):.1f}",
        "mean AP of five classes": f"{mean_ap:.2f}",
    }
    for batch_size in (1, BATCH_SIZE):
        torch.cuda.reset_peak_memory_stats()
        events, sync_count = profile_call(partial(model, images[:batch_size]))
        launch_count = sum(event.count for event in events)
        peak_gigabytes = torch.cuda.max_memory_allocated() / 1e9
        metrics[f"launches, batch of {batch_size}"] = f"{launch_count:,}"
        metrics[f"host syncs, batch of {batch_size}"] = f"{sync_count:,}"
        metrics[f"peak GB, batch of {batch_size}"] = f"{peak_gigabytes:.1f}"
    return metrics, events


def measure_cpu_ap(data):
    """Return the mean AP of the CPU's exhaustive search."""
    model = clod_torch.CLOD.pretrained()
    model.detector.settings.exhaustive = True
    with tempfile.TemporaryDirectory() as directory:
        model.save(directory)
        return run_test_command(data, "cpu", Path(directory))[1]


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(format_table_row(row))
    print(flush=True)


def print_kernel_times(backend, events, row_count=16):
    def format_row(name, group):
        milliseconds = sum(event.self_device_time_total for event in group) / 1e3 / BATCH_SIZE
        return name[:70], sum(event.count for event in group), f"{milliseconds:.3f}"

    rows = [format_row(event.key, [event]) for event in events[:row_count]]
    rows += [format_row("other", events[row_count:]), format_row("total", events)]
    print_table([f"kernel ({backend})", "launches", "ms per image"], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a VOC tree")
    parser.add_argument("--split", default="test", help="a split name or an image list file")
    parser.add_argument("--images", type=int, default=4952, help="images for timing `clod test`")
    parser.add_argument("--no-cpu", action="store_true", help="omit the CPU's AP, which is slow")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA device is available")

    data = DataConfig(root=options.data, split=options.split)
    dataset_index = DatasetIndex(data)
    samples = dataset_index.load(dataset_index.get_split(options.split), COMMON_CLASSES).samples
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} cores\n")
    columns = {}
    for backend, image_count in ("triton", options.images), ("torch", options.images // 10):
        with patch.dict(os.environ, CLOD_BACKEND=backend):
            columns[backend], events = measure_backend(samples, data, image_count)
        print_kernel_times(backend, events)
    rows = [(name, *(column[name] for column in columns.values())) for name in columns["triton"]]
    print_table(["", *columns], rows)
    if not options.no_cpu:
        print(f"mean AP of five classes, exhaustive on the CPU: {measure_cpu_ap(data):.2f}")


if __name__ == "__main__":
    main()
