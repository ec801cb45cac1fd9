"""The inputs that the DPMs of all classes are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

from clod_torch.config import DetectorTraining
from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import ImageRecord
from clod_torch.structures import Sample
from clod_torch.training.dpm.tasks import DetectorPreprocessor


@dataclass(frozen=True)
class DPMTrainingContext:
    """The images, features and settings that all classes have in common.

    Attributes:
        settings: The training settings.
        preprocessor: The features and the maximum image side.
        runner: The devices and the cache.
        samples: The training images' annotations, shuffled.
        records: Their image files, in the same order.
        seed: Seeds every random choice.
    """

    settings: DetectorTraining
    preprocessor: DetectorPreprocessor
    runner: Runner
    samples: Sequence[Sample]
    records: Sequence[ImageRecord]
    seed: int
