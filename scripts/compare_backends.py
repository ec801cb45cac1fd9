"""Compare the Triton back end's detections with those of plain torch's exhaustive search.

    python scripts/compare_backends.py IMAGE... [--model RUN | --release5 MODELS]

Without a GPU, set TRITON_INTERPRET=1; each image then takes minutes. The exit status is 1 unless
98% of the detections are reproduced: the same class, an IoU over 0.95, and a score within 0.01.
"""

import argparse
import copy
import os
import sys
from pathlib import Path

import torch

from clod_torch import CLOD, DeformablePartDetector, ops, read_image
from clod_torch.ops.image import shrink_image


def get_score_errors(actual, expected):
    """Return each expected detection's score error, or infinity where no box matches it."""
    is_match = ops.box_iou(expected["boxes"][:, None], actual["boxes"]) > 0.95
    is_match &= expected["labels"][:, None] == actual["labels"]
    errors = (expected["scores"][:, None] - actual["scores"]).abs().where(is_match, torch.inf)
    return torch.nn.functional.pad(errors, (0, 1), value=torch.inf).amin(1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--model", type=Path, default=Path("pretrained"))
    parser.add_argument("--release5", type=Path, help="voc-release5 models, instead of --model")
    parser.add_argument(
        "--max-side", type=int, default=200, help="downscale images to this many pixels"
    )
    options = parser.parse_args()
    if options.release5:
        detector = DeformablePartDetector.from_release5(options.release5)
        model = detector
    else:
        model = CLOD.load(options.model)
        detector = model.detector
    detector.settings.exhaustive = True
    images = [shrink_image(read_image(path), options.max_side)[0] for path in options.images]

    os.environ["CLOD_BACKEND"] = "triton"
    results = copy.deepcopy(model).to("cuda" if torch.cuda.is_available() else "cpu")(images)
    results = [{key: values.cpu() for key, values in result.items()} for result in results]
    os.environ["CLOD_BACKEND"] = "torch"
    errors = torch.cat(
        [get_score_errors(*pair) for pair in zip(results, model(images), strict=True)]
    )
    if not len(errors):
        sys.exit(f"no detections to compare at --max-side {options.max_side}")
    reproduced_count = int((errors <= 0.01).sum())
    actual_count = sum(len(result["scores"]) for result in results)
    print(f"{reproduced_count} of {len(errors)} detections reproduced; Triton gave {actual_count}")
    print(f"largest score error of a matching box: {errors.nan_to_num(posinf=0).max():.4f}")
    sys.exit(reproduced_count < 0.98 * len(errors))


if __name__ == "__main__":
    main()
