"""Trains the detector: the PCA, then groups of classes that mine each image's pyramid together."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import torch
from torch import Tensor

from clod_torch.config import DetectorSettings, get_field_values
from clod_torch.detector import DeformablePartDetector
from clod_torch.detector.features import CellFeatures
from clod_torch.lightning.stages import Stage
from clod_torch.ops.numerics import make_permutation
from clod_torch.structures import Metrics
from clod_torch.training.background import split_background_indices
from clod_torch.training.context import TrainingContext
from clod_torch.training.detector_progress import DetectorProgress
from clod_torch.training.dpm.class_trainer import ClassTrainer
from clod_torch.training.dpm.context import DPMTrainingContext
from clod_torch.training.dpm.examples import (
    MinedNegatives,
    MiningRequest,
    deserialize_by_label,
    serialize_by_label,
)
from clod_torch.training.dpm.schedule import FINAL_SHARD_SIZE, Phase
from clod_torch.training.dpm.tasks import (
    DetectorPreprocessor,
    MineNegativesTask,
    MiningPyramidTask,
    SampleCellsTask,
)

log = logging.getLogger(__name__)

_PCA_IMAGE_COUNT = 200
_PCA_CELLS_PER_IMAGE = 500
#: This many images of each shard are mined first, to estimate each class's priority threshold.
_PILOT_IMAGE_COUNT = 32
#: The fraction of a round that its mining pass counts for in the progress bar.
_MINING_FRACTION = 0.8


class PCAStage(Stage):
    """Fits the PCA of HOG and LBP features, and logs `variance_kept`.

    Args:
        features: The module to fit in place.
        cells: [N, 90], from `compute_hog_lbp_maps`.
        dimensions: The number of axes to keep.
        lbp_weight: The scale of the LBP channels relative to HOG.
    """

    def __init__(
        self, features: CellFeatures, cells: Tensor, dimensions: int, lbp_weight: float
    ) -> None:
        super().__init__()
        self.features = features
        self.cells = cells
        self.dimensions = dimensions
        self.lbp_weight = lbp_weight

    def iter_steps(self) -> Iterator[Metrics]:
        yield {"variance_kept": self.features.fit(self.cells, self.dimensions, self.lbp_weight)}


class PartModelStage(Stage):
    """Trains the DPMs of a group of classes, resuming from their checkpoints.

    A step is one class's mining round. It logs the class's `label` and the metrics of
    `ClassTrainer.finish_round`.

    Args:
        class_trainers: The classes to train in place.
        context: The context that they were built with.
        progress: The progress bar to advance. Default: none.
    """

    has_progress_bar = True

    def __init__(
        self,
        class_trainers: Sequence[ClassTrainer],
        context: DPMTrainingContext,
        progress: DetectorProgress | None = None,
    ) -> None:
        super().__init__()
        self.class_trainers = class_trainers
        self.context = context
        self.progress = progress or DetectorProgress(class_trainers, is_enabled=False)
        self._class_name = ""

    @property
    def metric_prefix(self) -> str:
        return f"{self.name}/{self._class_name}"

    def iter_steps(self) -> Iterator[Metrics]:
        for trainer in self.class_trainers:
            trainer.load_checkpoint()
        while active_trainers := self._select_active_trainers():
            self._run_mining_pass(active_trainers)
            for trainer in active_trainers:
                self.progress.start_activity([trainer], "solving")
                with self.context.runner.report_progress(self.progress.report_images):
                    metrics = trainer.finish_round()
                trainer.save_checkpoint()
                self.progress.finish_round(trainer)
                self._class_name = trainer.name
                yield {"label": trainer.label} | metrics

    def _select_active_trainers(self) -> list[ClassTrainer]:
        """Return the classes that take part in the next mining pass."""
        pending = [trainer for trainer in self.class_trainers if not trainer.is_done]
        # Each final round reads new images, so a class waits until the others reach its shard.
        if early := [trainer for trainer in pending if trainer.progress.phase < Phase.FINAL]:
            return early
        shard = min((trainer.progress.round_index for trainer in pending), default=0)
        return [trainer for trainer in pending if trainer.progress.round_index == shard]

    def _run_mining_pass(self, trainers: Sequence[ClassTrainer]) -> None:
        """Start a round of each class, and mine the pilot images, then the remaining ones."""
        miners = {}
        trainers_by_image: dict[int, list[ClassTrainer]] = defaultdict(list)
        for trainer in trainers:
            self.progress.start_activity([trainer], "labeling positives")
            with self.context.runner.report_progress(self.progress.report_images):
                image_indices, miners[trainer.label] = trainer.start_round()
            for index in image_indices:
                trainers_by_image[index].append(trainer)

        # The final phase reads each image once, so its pyramids are not cached.
        is_final = trainers[0].progress.phase == Phase.FINAL
        cache = None if is_final else self.context.runner.cache
        task = MineNegativesTask(MiningPyramidTask(self.context.preprocessor, cache), miners)
        self.progress.start_activity(trainers, "mining negatives")
        mined_count = 0
        for is_pilot in (True, False):
            images = {
                index: trainers_by_image[index]
                for index in sorted(trainers_by_image)
                if (index % FINAL_SHARD_SIZE < _PILOT_IMAGE_COUNT) == is_pilot
            }
            thresholds = {
                trainer.label: trainer.mining_round.get_priority_threshold() for trainer in trainers
            }
            for _ in self._mine_images(task, images, thresholds):
                mined_count += 1
                round_count = _MINING_FRACTION * len(trainers)
                self.progress.report_images(mined_count, len(trainers_by_image), round_count)

    def _mine_images(
        self,
        task: MineNegativesTask,
        trainers_by_image: Mapping[int, Sequence[ClassTrainer]],
        priority_thresholds: Mapping[int, Tensor],
    ) -> Iterator[None]:
        """Add each image's negatives to the rounds of its classes, and yield after each image."""
        records = []
        for index, trainers in trainers_by_image.items():
            requests = {
                trainer.label: MiningRequest(
                    trainer.objects[index], priority_thresholds[trainer.label]
                )
                for trainer in trainers
            }
            records.append(self.context.records[index].with_arguments(serialize_by_label(requests)))
        results = self.context.runner.map(None, task, records)
        for (index, trainers), result in zip(trainers_by_image.items(), results, strict=True):
            negatives = deserialize_by_label(MinedNegatives, result)
            for trainer in trainers:
                trainer.mining_round.add_negatives(index, negatives[trainer.label])
            yield


def _make_dpm_context(context: TrainingContext, image_indices: Sequence[int]) -> DPMTrainingContext:
    settings, seed = context.config.detector, context.config.seed
    # Background images come last, so that adding them does not reorder the annotated images.
    annotated, background = split_background_indices(context.samples, image_indices)
    order = [annotated[index] for index in make_permutation(len(annotated), seed).tolist()]
    order += background
    features = CellFeatures().to(context.runner.device)
    return DPMTrainingContext(
        settings=settings.training,
        preprocessor=DetectorPreprocessor(features, settings.max_side),
        runner=context.runner,
        samples=[context.samples[index] for index in order],
        records=[context.records[index] for index in order],
        seed=seed,
    )


def _fit_pca(context: TrainingContext, dpm_context: DPMTrainingContext) -> None:
    """Fit the features of `dpm_context` in place, or load them from the cache."""
    settings, runner = context.config.detector, context.runner
    preprocessor = dpm_context.preprocessor
    task = SampleCellsTask(preprocessor, _PCA_CELLS_PER_IMAGE, dpm_context.seed, runner.cache)
    annotated, _ = split_background_indices(dpm_context.samples, range(len(dpm_context.samples)))
    records = [dpm_context.records[index] for index in annotated[:_PCA_IMAGE_COUNT]]
    parameters = settings.pca_dimensions, settings.lbp_weight

    def make_stage() -> Stage:
        cells = torch.cat([result["cells"] for result in runner.map("sample cells", task, records)])
        return PCAStage(preprocessor.features, cells, *parameters)

    key = task.identity, [record.digest for record in records], parameters
    context.fit_module("pca", preprocessor.features, key, make_stage)


def _iter_groups(
    trainers: Sequence[ClassTrainer], max_bytes: float
) -> Iterator[list[ClassTrainer]]:
    """Yield runs of classes whose examples fit in `max_bytes`, each of at least one class."""
    group: list[ClassTrainer] = []
    for trainer in trainers:
        if group and sum(member.estimate_memory() for member in [*group, trainer]) > max_bytes:
            yield group
            group = []
        group.append(trainer)
    if group:
        yield group


def train_detector(
    context: TrainingContext, classes: Sequence[str], image_indices: Sequence[int]
) -> DeformablePartDetector:
    """Train a DPM for each class, resuming from any checkpoints in the cache.

    Args:
        context: The images and settings of the run.
        classes: The class names, in label order. Each needs a trainable box.
        image_indices: The indices in `context.samples` of the images to train on.

    Returns:
        The detector, on the runner's device.
    """
    settings = context.config.detector
    dpm_context = _make_dpm_context(context, image_indices)
    if settings.features == "hog_lbp":
        _fit_pca(context, dpm_context)

    trainers = [ClassTrainer(name, label, dpm_context) for label, name in enumerate(classes)]
    for trainer in trainers:
        trainer.load_checkpoint()
        trainer.release_examples()  # the stage reloads them when the class's group starts
    pending = [trainer for trainer in trainers if not trainer.is_done]
    with closing(DetectorProgress(pending, context.config.trainer.enable_progress_bar)) as progress:
        for group in _iter_groups(pending, settings.training.memory_gb * 1e9):
            log.info(f"training DPMs for {', '.join(trainer.name for trainer in group)}")
            context.run_stage("part models", PartModelStage(group, dpm_context, progress))

    mixtures = {trainer.name: trainer.model.get_mixture(trainer.regression) for trainer in trainers}
    options = get_field_values(settings, DetectorSettings)
    features = dpm_context.preprocessor.features
    return DeformablePartDetector.from_mixtures(mixtures, features, **options)
