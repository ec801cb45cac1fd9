import pytest
import torch

from clod_torch.structures import Sample
from clod_torch.training.background import BackgroundSample
from clod_torch.training.dpm.image_selection import (
    find_negative_images,
    select_objects,
)


def make_sample(code):
    """Return an annotated image with an object ("o") or none ("-"), or a background image ("b")."""
    count = int(code == "o")
    target = {
        "boxes": torch.ones(count, 4),
        "labels": torch.zeros(count, dtype=torch.long),
        "crowd": torch.zeros(count, dtype=torch.bool),
    }
    return (BackgroundSample if code == "b" else Sample)("", None, target, None)


@pytest.mark.parametrize(
    "codes, annotated, background",
    [
        ("o-o-", [1, 3], []),
        ("oo-o", [0, 1, 2, 3], []),
        ("bo-o-b", [2, 4], [0, 5]),
        ("bbobob", [2, 4], [0, 1, 3, 5]),
    ],
)
def test_background_images_do_not_change_which_annotated_images_are_mined(
    codes, annotated, background
):
    samples = [make_sample(code) for code in codes]
    objects = [select_objects(sample, 0) for sample in samples]
    assert find_negative_images(samples, objects, min_count=3) == (annotated, background)
