"""Collects the rows of a results file compactly, with a progress bar if that takes long."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from tqdm import tqdm

from clod_torch.io.records import Results

_PROGRESS_DELAY_SECONDS, _PROGRESS_STEP = 2, 10_000


class ResultsBuilder:
    """Stores numbers unboxed, and each distinct image or class name once."""

    def __init__(self, progress_bar: tqdm) -> None:
        self._images: list[str] = []
        self._classes: list[str | int] = []
        self._boxes, self._scores = array("d"), array("d")
        self._image_names: dict[str, str] = {}
        self._class_names: dict[str | int, str | int] = {}
        self._progress_bar = progress_bar

    def __len__(self) -> int:
        return len(self._scores)

    def add(self, image: str, label: str | int, box: Iterable[float], score: float) -> None:
        self._images.append(self._image_names.setdefault(image, image))
        self._classes.append(self._class_names.setdefault(label, label))
        self._boxes.extend(box)
        self._scores.append(score)
        if len(self._scores) % _PROGRESS_STEP == 0:
            self._progress_bar.update(_PROGRESS_STEP)

    def build(self) -> Results:
        boxes = torch.from_numpy(np.asarray(self._boxes))
        scores = torch.from_numpy(np.asarray(self._scores))
        return Results(self._images, self._classes, boxes.view(-1, 4), scores)


@contextmanager
def collect_results() -> Iterator[ResultsBuilder]:
    """Yield a builder whose progress bar appears only if reading is slow."""
    options = {"unit": " detections", "unit_scale": True, "mininterval": 1}
    with tqdm(desc="read results", delay=_PROGRESS_DELAY_SECONDS, **options) as progress_bar:
        yield ResultsBuilder(progress_bar)
