"""Regenerate the VOC2007 tables and the precision-recall figure. Requires Linux.

    python scripts/tables --root VOC --out runs/tables [--rows detector,clod] [--release5 MODELS]

A row whose JSON file is in OUT is not run again, and an interrupted row resumes from the cache.
Other arguments are passed to `clod fit`, after the row's: `--detector.model null` trains the DPMs,
instead of using the pretrained ones.
"""

import argparse
import json
import logging
from pathlib import Path

from experiment import Experiment
from render import print_tables
from rows import ROWS

from clod_torch.evaluation.tables import write_scores


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    """Return this script's options, and the remaining arguments, which are for `clod fit`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--root", required=True, help="the VOC2007 directory")
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument("--rows", default=",".join(ROWS), help="default: %(default)s")
    parser.add_argument("--release5", help="voc-release5's models, for the row release5")
    options, fit_arguments = parser.parse_known_args()
    options.rows = [name for name in options.rows.split(",") if name]
    if unknown_names := [name for name in options.rows if name not in ROWS]:
        parser.error(f"--rows has unknown names: {', '.join(unknown_names)}")
    if "release5" in options.rows and not options.release5:
        parser.error("the row release5 needs --release5")
    return options, fit_arguments


def measure_row(name: str, options: argparse.Namespace, fit_arguments: list[str]) -> dict:
    row = ROWS[name]
    argv = [*row.arguments.split(), "--data.root", options.root, "--out", str(options.out / name)]
    if name == "release5":
        argv += ["--detector.release5", options.release5]
    else:
        argv += ["--detector.model", "pretrained"]
    return row.measure(Experiment([*argv, *fit_arguments]))


def main() -> None:
    options, fit_arguments = parse_options()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    paths = {name: options.out / f"{name}.json" for name in ROWS}
    for name in options.rows:
        if not paths[name].exists():
            logging.info(f"row {name}")
            write_scores(paths[name], measure_row(name, options, fit_arguments))
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    print_tables(results)


if __name__ == "__main__":
    main()
