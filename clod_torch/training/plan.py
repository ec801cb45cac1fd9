"""Reads and validates every input of a training run, before any stage starts."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from torch import nn

from clod_torch.classifier import RegionClassifier, create_classifier
from clod_torch.config import (
    DataConfig,
    DetectorConfig,
    DetectorSettings,
    FitConfig,
    get_field_values,
)
from clod_torch.data.dataset import DatasetIndex
from clod_torch.data.results import match_results, read_results, select_searched_classes
from clod_torch.detector import DeformablePartDetector
from clod_torch.detector.external import ExternalDetector
from clod_torch.engine.cache import compute_fingerprint
from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import ImageRecord
from clod_torch.errors import ClodError
from clod_torch.io.records import Results
from clod_torch.structures import Detections, Sample, normalize_class_name
from clod_torch.training.background import find_ubiquitous_labels, load_background_images
from clod_torch.training.dpm.image_selection import select_trainable_boxes
from clod_torch.training.dpm.initialization import MIN_BOX_AREA, MIN_BOXES
from clod_torch.training.splits import (
    DatasetSplit,
    StageSplit,
    add_background_images,
    split_dataset,
    split_stages,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The validated inputs of a training run. Build it with `make_training_plan`.

    At most one of `detector`, `external_detector` and `detections` is set. With none, a detection
    run trains DPMs.

    Attributes:
        config: The settings of the run.
        dataset_index: The data set.
        dataset_split: Its training and held-out images.
        stage_split: The training images of each stage.
        classes: The model's class names.
        samples: The training images' annotations, followed by the background images that a
            detector can search.
        records: Their image files, in the same order.
        listed_content_ids: The sorted content ids of the images in `detector_images`.
        weakly_labeled: Additional images for the classifier, with only image-level labels. The
            background images are among them if the run has no detector to search those.
        background_paths: Every image file in `data.background`.
        recalibrated_labels: The classes whose calibration also uses scrambled images: in a run
            with DPMs and no background images, those that nearly every training image shows.
        detector: The DPMs that the run reuses.
        external_detector: A module that proposes the candidates.
        detections: Each training image's candidates, from a results file.
        classifier: The unfitted classifier, which the pipeline fits in place.
        fingerprint: A hash of everything that determines the model, and of no input or output path.
    """

    config: FitConfig
    dataset_index: DatasetIndex
    dataset_split: DatasetSplit
    stage_split: StageSplit
    classes: list[str]
    samples: list[Sample]
    records: list[ImageRecord]
    listed_content_ids: list[str]
    weakly_labeled: list[tuple[Sample, ImageRecord]]
    background_paths: list[Path]
    recalibrated_labels: list[int]
    detector: DeformablePartDetector | None
    external_detector: ExternalDetector | None
    detections: list[Detections] | None
    classifier: RegionClassifier
    fingerprint: str = field(init=False)

    def __post_init__(self) -> None:
        # Computed now, because fitting changes the classifier's state.
        object.__setattr__(self, "fingerprint", _compute_plan_fingerprint(self))

    @property
    def trains_detector(self) -> bool:
        return bool(self.stage_split.detector_indices)

    def get_test_positions(self) -> list[int]:
        """Return the positions of the test images in `dataset_index`."""
        return self.dataset_split.get_test_positions(self.dataset_index)


def make_training_plan(
    config: FitConfig,
    runner: Runner,
    external_detector: ExternalDetector | None = None,
    backbone: nn.Module | None = None,
) -> TrainingPlan:
    """Read the inputs of a run, and select the images of each stage.

    Args:
        config: The settings of the run.
        runner: Decodes the images that the cache has no record of.
        external_detector: A module that proposes the candidates, instead of DPMs.
        backbone: A module that computes the classifier's features.

    Returns:
        The plan, for a `TrainingPipeline`.

    Raises:
        ClodError: If an input is unreadable, or the settings conflict.
    """
    _check_detector_sources(config, external_detector)
    is_detection = config.task == "detection"
    dataset_index = DatasetIndex(config.data, config.task)
    detector = load_detector(config.detector, config.data.classes) if is_detection else None
    dataset_split = split_dataset(config, dataset_index, detector)
    positions = dataset_split.train_positions
    dataset_index.log_summary(positions, dataset_index.train_split)

    existing_detector = detector or external_detector
    if existing_detector:
        classes = existing_detector.classes
    else:
        classes = dataset_index.list_classes(positions)
    results = None
    if is_detection and config.detections:
        classes, results = _read_detections_file(config, dataset_index, classes)
    samples = dataset_index.load(positions, classes, dataset_index.train_split).samples
    records = runner.make_records(samples)

    trains_detector = is_detection and not (existing_detector or results)
    stage_split = split_stages(
        config, dataset_index, dataset_split, detector, trains_detector=trains_detector
    )
    if trains_detector:
        trainable = _select_trainable_classes(config, classes, samples, records, stage_split)
        if trainable != classes:
            classes, samples = trainable, dataset_index.load(positions, trainable).samples
    if config.test and not (dataset_index.test_split or dataset_split.holdout_positions):
        raise ClodError(
            f"test=true needs a test split or held-out images, but {config.data.root} has no test "
            f"split and data.holdout={config.data.holdout} holds out none"
        )

    detections = None
    if results:
        detections = _match_detections_file(results, dataset_index, classes, samples, records)
        if not any(len(detections[index]["scores"]) for index in stage_split.rescorer_indices):
            raise ClodError(f"{config.detections}: no detections in the images to fit on")

    weakly_labeled = _load_weakly_labeled_images(
        config, runner, dataset_index, dataset_split, classes, records
    )
    background = load_background_images(
        runner, dataset_index, classes, [record.content_id for _, record in weakly_labeled]
    )
    ubiquitous_labels = []
    if not background.samples:
        ubiquitous_labels = find_ubiquitous_labels(classes, samples) if is_detection else []
    elif is_detection and not results:
        stage_split = add_background_images(
            config, stage_split, detector, background.records, first_index=len(samples)
        )
        samples, records = samples + background.samples, records + background.records
    else:
        weakly_labeled += zip(background.samples, background.records, strict=True)
        if results:
            log.warning(
                f"detections={config.detections} has no candidates in data.background, so those "
                "images train only the classifier, and do not calibrate the probabilities"
            )
    return TrainingPlan(
        config=config,
        dataset_index=dataset_index,
        dataset_split=dataset_split,
        stage_split=stage_split,
        classes=classes,
        samples=samples,
        records=records,
        listed_content_ids=_hash_listed_images(dataset_index, dataset_split),
        detector=detector,
        external_detector=external_detector,
        detections=detections,
        classifier=create_classifier(classes, asdict(config.classifier), backbone),
        weakly_labeled=weakly_labeled,
        background_paths=background.paths,
        recalibrated_labels=ubiquitous_labels if detector or trains_detector else [],
    )


def _check_detector_sources(config: FitConfig, external_detector: ExternalDetector | None) -> None:
    sources = {
        "detector.model": config.detector.model,
        "detector.release5": config.detector.release5,
        "detections": config.detections,
        "detector": external_detector and type(external_detector).__name__,
    }
    arguments = [f"{name}={value}" for name, value in sources.items() if value is not None]
    if len(arguments) > 1:
        raise ClodError(
            f"{' and '.join(arguments)} are mutually exclusive: specify only one detector"
        )


def load_detector(
    config: DetectorConfig, classes: Sequence[str] | None
) -> DeformablePartDetector | None:
    """Load the DPMs that `config.model` or `config.release5` names, with the settings of `config`.

    Args:
        config: The detector's settings.
        classes: The classes to load. None loads all.

    Returns:
        The detector, or None if `config` names none.
    """
    settings = get_field_values(config, DetectorSettings)
    names = classes and [normalize_class_name(name) for name in classes]
    if config.model:
        return DeformablePartDetector.load(config.model, classes=names, **settings)
    if config.release5:
        return DeformablePartDetector.from_release5(config.release5, classes=names, **settings)
    return None


def _read_detections_file(
    config: FitConfig, dataset_index: DatasetIndex, classes: list[str]
) -> tuple[list[str], Results]:
    """Return the classes, limited to the file's unless `data.classes` is set, and its rows."""
    results = read_results(config, classes, dataset_index.layout.category_names)
    if not config.data.classes:
        classes = select_searched_classes(classes, {str(name) for name in results.classes})
    return classes, results


def _match_detections_file(
    results: Results,
    dataset_index: DatasetIndex,
    classes: Sequence[str],
    samples: Sequence[Sample],
    records: Sequence[ImageRecord],
) -> list[Detections]:
    return match_results(
        results,
        samples,
        classes,
        get_size=lambda index: records[index].size,
        known=dataset_index.index,
    )


def _select_trainable_classes(
    config: FitConfig,
    classes: list[str],
    samples: Sequence[Sample],
    records: Sequence[ImageRecord],
    stage_split: StageSplit,
) -> list[str]:
    """Return the classes that have enough large boxes in the detector's images to train a DPM."""
    max_side = config.detector.max_side

    def count_boxes(label: int) -> int:
        return sum(
            len(select_trainable_boxes(samples[index], records[index].size, label, max_side))
            for index in stage_split.detector_indices
        )

    untrainable = [name for label, name in enumerate(classes) if count_boxes(label) < MIN_BOXES]
    if not untrainable:
        return classes
    reason = (
        f"too few or too small boxes of {', '.join(untrainable)}: a class needs {MIN_BOXES} of at "
        f"least {MIN_BOX_AREA} pixels after images are resized to detector.max_side={max_side}"
    )
    if config.data.classes or len(untrainable) == len(classes):
        raise ClodError(reason)
    log.warning(f"left out for {reason}")
    return [name for name in classes if name not in untrainable]


def _hash_listed_images(dataset_index: DatasetIndex, dataset_split: DatasetSplit) -> list[str]:
    return sorted(
        dataset_index.get_content_id(position)
        for position in dataset_split.listed_positions
        if dataset_index.entries[position].path.is_file()
    )


def _load_weakly_labeled_images(
    config: FitConfig,
    runner: Runner,
    dataset_index: DatasetIndex,
    dataset_split: DatasetSplit,
    classes: Sequence[str],
    training_records: Sequence[ImageRecord],
) -> list[tuple[Sample, ImageRecord]]:
    """Return each distinct image of `config.tagged` that is not a training or test image."""
    if config.tagged.root is None:
        return []
    data_config = DataConfig(root=config.tagged.root, train_split=config.tagged.split)
    source = DatasetIndex(data_config, "classification")
    split = source.train_split
    samples = source.load(source.get_split(split or "all"), classes, split).samples

    # Only the path and size of a sample are inspected, so the test annotations need not be read.
    test_samples = [
        replace(samples[0], path=dataset_index.entries[position].path, size=None)
        for position in dataset_split.get_test_positions(dataset_index)
    ]
    excluded_digests = {
        record.digest
        for record in (*training_records, *runner.inspect_samples(test_samples))
        if isinstance(record, ImageRecord)
    }

    images: dict[str, tuple[Sample, ImageRecord]] = {}
    for sample, record in zip(samples, runner.make_records(samples), strict=True):
        if record.digest in images:  # an image in several class directories has all their labels
            previous_sample, _ = images[record.digest]
            sample = replace(sample, presence=previous_sample.presence.maximum(sample.presence))
        if record.digest not in excluded_digests:
            images[record.digest] = sample, record
    log.info(
        f"adding {len(images)} tagged images, and leaving out {len(samples) - len(images)} "
        "duplicates of training, test or tagged images"
    )
    return list(images.values())


def _compute_plan_fingerprint(plan: TrainingPlan) -> str:
    config = plan.config
    detector_settings = vars(config.detector) | {"model": None, "release5": None}
    training_images = [
        (record.digest, sample.target, sample.presence)
        for sample, record in zip(plan.samples, plan.records, strict=True)
    ]
    return compute_fingerprint(
        (config.task, config.seed, detector_settings, config.classifier, config.rescorer),
        (plan.detector, plan.external_detector, plan.detections),
        plan.classifier.encoder_state,
        plan.classes,
        training_images,
        [(record.digest, sample.presence) for sample, record in plan.weakly_labeled],
        plan.stage_split,
        plan.listed_content_ids,
        plan.recalibrated_labels,
    )
