"""Time the models and ops beside baseline libraries, and print one Markdown table.

    pip install -e '.[dev,benchmark]'   # and Debian's libvlfeat1
    python scripts/benchmark --images VOC2007/JPEGImages [--model RUN] [--only detector,sift]

Run it on an idle Linux machine. A case is skipped if its baseline library is not installed.
"""

import argparse
import platform
import re
import sys
from pathlib import Path

import model_cases
import op_cases
import torch
from baselines import CaseUnavailableError
from inputs import BenchmarkInputs
from measuring import format_table_row

CASES = {
    "detector": model_cases.measure_detector,
    "models": model_cases.measure_rescoring,
    "hog": op_cases.measure_hog,
    "lbp": op_cases.measure_lbp,
    "sift": op_cases.measure_sift,
    "coding": op_cases.measure_llc_coding,
    "kmeans": op_cases.measure_kmeans,
    "linear_svm": op_cases.measure_linear_svm,
    "rbf_svm": op_cases.measure_rbf_svm,
    "precision": op_cases.measure_average_precision,
    "other_ops": op_cases.measure_other_ops,
    "growth": model_cases.measure_scaling,
    "commands": model_cases.measure_commands,
}
HEADER = ["workload", "time, ms", "memory, MB", "baseline", "baseline, ms", "speedup", "notes"]


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--images", type=Path, required=True, help="VOC2007's JPEGImages")
    parser.add_argument(
        "--model", type=Path, default=Path("pretrained"), help="a model directory (%(default)s)"
    )
    parser.add_argument("--others", type=Path, nargs="*", default=[], help="more models to time")
    parser.add_argument("--only", default=",".join(CASES), help="the cases to run (%(default)s)")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if unknown_cases := set(options.only.split(",")) - CASES.keys():
        parser.error(f"--only has unknown cases: {', '.join(sorted(unknown_cases))}")
    return options


def describe_device(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = match[1] if match else platform.machine()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{cpu_name} ({capability}), {torch.get_num_threads()} threads"


def format_result(result):
    timing, baseline_seconds = result.timing, result.baseline_seconds
    cells = [result.workload, f"{1e3 * timing.seconds:,.1f}", f"{timing.megabytes:.0f}"]
    if baseline_seconds is None:
        return format_table_row([*cells, "", "", "", result.notes])
    speedup = baseline_seconds / timing.seconds
    cells += [result.baseline, f"{1e3 * baseline_seconds:,.1f}", f"{speedup:.2f}x"]
    return format_table_row([*cells, result.notes])


def main():
    options = parse_options()
    inputs = BenchmarkInputs(options.images, options.model, options.others, options.device)
    print(f"Measured on {describe_device(options.device)}, with torch {torch.__version__}.\n")
    print(format_table_row(HEADER))
    print(format_table_row(["---"] * len(HEADER)))
    for name in options.only.split(","):
        try:
            for result in CASES[name](inputs):
                print(format_result(result), flush=True)
        except CaseUnavailableError as error:
            print(f"skipped the remaining rows of case {name}: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
