"""The settings of each command."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from clod_torch.config.checks import (
    check_choices,
    check_fields,
    check_holdout_fraction,
    check_minimum,
    check_positive,
    check_range,
    convert_paths,
)
from clod_torch.config.classifier import ClassifierSettings
from clod_torch.config.detector import DetectorConfig
from clod_torch.config.rescorer import RescorerSettings
from clod_torch.errors import ClodError

ResultsFormat = Literal["coco", "csv", "devkit", "yolo"]
DRAW_THRESHOLD = 0.5


@dataclass(kw_only=True)
class _PathConfig:
    """Settings whose paths may be given as strings."""

    def __post_init__(self) -> None:
        convert_paths(self)


@dataclass(kw_only=True)
class DataConfig(_PathConfig):
    """The data set.

    Args:
        root: A VOC tree, a directory of images and XML, COCO JSON, a YOLO data YAML, .data file or
            directory, or, for classification, one directory per class.
        train_split: The images to fit on: a split's name, a list file, or "all".
            Default: trainval, else train.
        split: The images to score, likewise. Default: test, else val.
        background: For fit, a directory of images that show none of the classes. They are
            negatives for the detector, the classifier and the calibration.
        classes: The classes to use. Default: all.
        holdout: The probability that fit holds an image out, if the data set has no splits.
        download: Download VOC2007 into root, unless it is there.
        synthetic: Generate this many synthetic images in root, unless they are there.
    """

    root: Path | None = None
    train_split: str | None = None
    split: str | None = None
    background: Path | None = None
    classes: list[str] | None = None
    holdout: float = 0.2
    download: bool = False
    synthetic: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(
            self,
            "synthetic",
            is_valid=lambda count: count == 0 or count >= 30,
            requirement="0, or at least 30",
        )
        check_holdout_fraction(self, "holdout")


@dataclass(kw_only=True)
class TaggedConfig(_PathConfig):
    """Weakly labeled images for the classifier, which need only image-level labels.

    Args:
        root: One directory per class, or a data set in any other layout, whose boxes are ignored.
        split: A split's name, a list file, or "all". Default: trainval, else train, else all.
    """

    root: Path | None = None
    split: str | None = None


@dataclass(kw_only=True)
class CacheConfig(_PathConfig):
    """The cache of stage outputs.

    Args:
        dir: The directory. Default: clod-torch in $XDG_CACHE_HOME, or in ~/.cache.
        max_gb: Above this size, the least recently used entries are evicted.
    """

    dir: Path | None = None
    max_gb: float = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimum(self, "max_gb", minimum=0)

    @property
    def directory(self) -> Path:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        return (self.dir or cache_home / "clod-torch").expanduser()


@dataclass(kw_only=True)
class TrainerConfig:
    """Hardware and logging. Each stage owns its stopping rule and precision.

    Args:
        accelerator: auto takes a CUDA GPU if there is one.
        devices: Processes on each node, or a list of GPUs. auto is every GPU, or one CPU process.
        num_nodes: Machines that share the per-image work.
        enable_progress_bar: Show progress bars.
        logger: Write each stage's metrics as CSV files under logs/ in the run directory.
        log_every_n_steps: Solver steps between logged rows.
    """

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int | list[int] | Literal["auto"] = "auto"
    num_nodes: int = 1
    enable_progress_bar: bool = True
    logger: bool = True
    log_every_n_steps: int = 1

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "num_nodes", "log_every_n_steps")
        if isinstance(self.devices, int):
            check_positive(self, "devices")


@dataclass(kw_only=True)
class CandidatesConfig(_PathConfig):
    """Detections read from a file.

    Args:
        detections: COCO results JSON, CSV, or a file or directory of devkit or YOLO text.
        detection_classes: The names for the detections' class indices: a classes.txt, data.yaml
            or COCO JSON. Default: such a file beside them, else the data set's class order.
            A COCO JSON also gives the images' ids.
    """

    detections: Path | None = None
    detection_classes: Path | None = None


@dataclass(kw_only=True)
class OutputConfig:
    """A command that writes files.

    Args:
        overwrite: Replace output files that clod did not write, or that were edited since. For
            fit, also replace a different model in the run directory. Inputs are never replaced.
    """

    overwrite: bool = False


@dataclass(kw_only=True)
class JobConfig(CandidatesConfig, OutputConfig):
    """A command that processes images."""

    cache: CacheConfig = field(default_factory=CacheConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choices(self)


@dataclass(kw_only=True)
class FitConfig(JobConfig):
    """Train a model.

    Args:
        out: The run directory, which receives the model.
        task: classification trains the image classifier alone.
        seed: Seeds every random choice.
        test: Then test the model, and draw some of its detections into the run directory.
        detector_images: A list of the images that the external detector was trained on.
        rescorer_images: Find candidates in only this many training images, drawn at random, and
            fit the rescorer on those. The classifier still uses every ground-truth box.
    """

    out: Path
    task: Literal["detection", "classification"] = "detection"
    seed: int = 0
    test: bool = False
    detector_images: Path | None = None
    rescorer_images: int | None = None
    data: DataConfig = field(default_factory=DataConfig)
    tagged: TaggedConfig = field(default_factory=TaggedConfig)
    detector: DetectorConfig = field(default_factory=DetectorConfig)
    classifier: ClassifierSettings = field(default_factory=ClassifierSettings)
    rescorer: RescorerSettings = field(default_factory=RescorerSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "seed", minimum=0, maximum=2**32 - 1)
        check_positive(self, "rescorer_images")


@dataclass(kw_only=True)
class ScoringConfig(_PathConfig):
    """How results are scored.

    Args:
        json: Write the scores to this file.
        all_points: Integrate the whole precision-recall curve, not VOC2007's 11 points.
        coco: Also compute COCO's AP, with pycocotools.
    """

    json: Path | None = None
    all_points: bool = False
    coco: bool = False
    data: DataConfig = field(default_factory=DataConfig)


@dataclass(kw_only=True)
class TestConfig(ScoringConfig, JobConfig):
    """Score a model on annotated images.

    Args:
        model: A run directory. Default: the pretrained model.
        task: Refuse a model that was fitted for another task.
        report: The HTML report. Default: report.html in the run directory; none if pretrained.
        out: Also write the results here.
        format: The format of out. Default: coco for a .json file, csv for a .csv file, else devkit.
        draw: Draw the detections in the first few images into this directory.
    """

    __test__ = False  # not for pytest to collect

    model: Path | None = None
    task: Literal["detection", "classification"] | None = None
    report: Path | None = None
    out: Path | None = None
    format: ResultsFormat | None = None
    draw: Path | None = None


@dataclass(kw_only=True)
class PredictConfig(JobConfig):
    """Run a model on images.

    Args:
        images: Image files, or directories to search recursively.
        model: A run directory. Default: the pretrained model.
        out: The results: a .json or .csv file, or a directory. With neither out nor draw, the
            command line prints them.
        format: The format of out. Default: coco for a .json file, csv for a .csv file, else devkit.
        min_score: Keep only detections with at least this probability. Default: write every
            candidate.
        classes: Keep only these classes, such as person,car. Default: all.
        draw: Draw the detections into this directory.
        draw_threshold: Draw or print only detections with at least this probability.
            Default: min_score, else 0.5.
        draw_parts: Also draw a DPM's parts.
    """

    images: list[Path]
    model: Path | None = None
    out: Path | None = None
    format: ResultsFormat | None = None
    min_score: float | None = None
    classes: list[str] | None = None
    draw: Path | None = None
    draw_threshold: float | None = None
    draw_parts: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "min_score", "draw_threshold", minimum=0, maximum=1)
        if self.classes is not None and (isinstance(self.classes, str) or not self.classes):
            raise ClodError(f"the setting classes must be a list of names, not {self.classes!r}")
        if self.format and self.out is None and self.draw is None:
            raise ClodError(f"format={self.format} needs an output path: give --out")

    @property
    def display_threshold(self) -> float:
        """The lowest probability that is drawn or printed."""
        thresholds = [value for value in (self.min_score, self.draw_threshold) if value is not None]
        return max(thresholds, default=DRAW_THRESHOLD)


@dataclass(kw_only=True)
class EvaluateConfig(ScoringConfig, CandidatesConfig, OutputConfig):
    """Score a results file against annotations."""
