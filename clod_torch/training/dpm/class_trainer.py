"""Trains one class's DPM, one mining round at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from clod_torch.detector.regression import fit_regression
from clod_torch.engine.cache import compute_fingerprint
from clod_torch.errors import ClodError
from clod_torch.structures import Metrics, move_tensors, select_prefix
from clod_torch.training.dpm import image_selection, initialization, latent_svm
from clod_torch.training.dpm.context import DPMTrainingContext
from clod_torch.training.dpm.examples import (
    Examples,
    LatentPositives,
    NegativeExamples,
    add_prefix,
)
from clod_torch.training.dpm.image_selection import select_trainable_boxes
from clod_torch.training.dpm.linear_model import PART_SIZE, LatentLinearModel, build_scanner
from clod_torch.training.dpm.negative_cache import MiningRound, NegativeCache
from clod_torch.training.dpm.schedule import FINAL_SHARD_SIZE, Phase, Progress, advance_progress
from clod_torch.training.dpm.tasks import (
    ClassMiner,
    CropPatchesTask,
    RelabelPositivesTask,
    WarpPositivesTask,
)

#: A class with fewer boxes has them weighted up to this count, so that its scores keep their scale.
_REFERENCE_BOX_COUNT = 200
#: A class has about five support vectors per box, and loses some if they fill its cache.
_CACHE_EXAMPLES_PER_BOX = 10
#: Relabeling has converged if it leaves more than this fraction of the positives' loss.
_RELABELING_CONVERGENCE_RATIO = 0.999
#: Mining has converged if the objective on the images is below this multiple of the cache's.
_MINING_CONVERGENCE_RATIO = 1.05


class ClassTrainer:
    """The training state of one class's DPM.

    A round is `start_round`, a mining pass that fills `mining_round`, then `finish_round`. Between
    rounds, `save_checkpoint` records everything that later rounds depend on.

    Args:
        name: The class's name.
        label: Its label in the samples.
        context: The training images and settings.

    Attributes:
        progress: The next round.
        model: The current model.
        objects: The class's objects in each training image.
        positives: The current positives, or None outside training.
        negatives: The cache of hard negatives.
        mining_round: The negatives mined in the current round.
        regression: The weights of box prediction, or None until training is done.
    """

    mining_round: MiningRound

    def __init__(self, name: str, label: int, context: DPMTrainingContext) -> None:
        self.name = name
        self.label = label
        self.context = context
        self.settings = settings = context.settings
        self.device = context.runner.device

        image_boxes = [
            select_trainable_boxes(sample, record.size, label, context.preprocessor.max_side)
            for sample, record in zip(context.samples, context.records, strict=True)
        ]
        assignment, self._positive_images = image_selection.assign_positives(context, image_boxes)
        self._box_pair_index = assignment.pair_index
        box_count = len(assignment.pair_index)
        # Each box also represents its mirror image, which would give the same feature vector.
        self._positive_weight = 2 * max(_REFERENCE_BOX_COUNT / box_count, 1)

        self.objects = [image_selection.select_objects(sample, label) for sample in context.samples]
        negative_images = image_selection.find_negative_images(
            context.samples, self.objects, settings.negative_images
        )
        # Background images join only the final rounds. In the earlier ones, which determine the
        # roots and parts, they would displace the harder negatives of the annotated images.
        self._background_images = negative_images.background[: settings.final_images]
        self._early_images = negative_images.annotated[: settings.negative_images]
        self._final_images = sorted(
            negative_images.annotated[: settings.final_images] + self._background_images
        )
        capacity = max(_CACHE_EXAMPLES_PER_BOX * box_count, settings.cache_examples)
        self.negatives = NegativeCache(min(capacity, 2 * settings.cache_examples))

        channels = context.preprocessor.features.channels
        root_sizes = assignment.root_sizes.to(self.device)
        self.model = LatentLinearModel.from_root_sizes(channels, root_sizes)
        self.progress = Progress(Phase.WARPED)
        self.positives: Examples | None = None
        self.regression: Tensor | None = None
        self._relabeling_converged = False
        self._checkpoint_key = self._compute_checkpoint_key(image_boxes)

    @property
    def is_done(self) -> bool:
        return self.progress.phase == Phase.DONE

    def estimate_memory(self) -> int:
        """Return the maximum bytes of the float16 feature vectors."""
        root_cell_count = int(self.model.root_sizes.prod(1).max())
        cell_count = root_cell_count + PART_SIZE**2 * self.settings.parts
        example_count = self.negatives.capacity + len(self._box_pair_index)
        return 2 * cell_count * self.model.channels * example_count

    def release_examples(self) -> None:
        """Free the positives and negatives. `load_checkpoint` restores them."""
        self.positives = None
        self.negatives.examples = None

    def _compute_checkpoint_key(self, image_boxes: Sequence[Tensor]) -> str:
        context = self.context
        return compute_fingerprint(
            "dpm checkpoint",
            replace(self.settings, memory_gb=1, spare=0),  # neither affects a class's result
            context.preprocessor,
            context.seed,
            [record.digest for record in context.records],
            self.objects,
            image_boxes,
            *self._background_images,
        )

    def save_checkpoint(self) -> None:
        """Write the state between two rounds to the cache."""
        positives, negatives = self.positives, self.negatives.examples
        has_examples = [positives is not None, negatives is not None]
        record = {
            "progress": torch.tensor(self.progress, device="cpu"),
            "has_examples": torch.tensor(has_examples, device="cpu"),
            "anchors": self.model.anchors,
            "weights": self.model.weights,
            "offsets": self.model.offsets,
        }
        if positives is not None:
            record |= add_prefix(positives.serialize(), "positives")
        if negatives is not None:
            record |= add_prefix(negatives.serialize(), "negatives")
        if self.regression is not None:
            record["regression"] = self.regression
        self.context.runner.cache.put(self._checkpoint_key, record)

    def load_checkpoint(self) -> None:
        """Restore the state from the cache, if it has a checkpoint for these inputs."""
        if (record := self.context.runner.cache.get(self._checkpoint_key)) is None:
            return
        phase, relabel_index, round_index = record["progress"].tolist()
        has_positives, has_negatives = record["has_examples"].tolist()
        record = move_tensors(record, self.device)
        self.progress = Progress(Phase(phase), relabel_index, round_index)
        self.model = replace(
            self.model,
            anchors=record["anchors"],
            weights=record["weights"],
            offsets=record["offsets"],
        )
        self.regression = record["regression"] if self.is_done else None
        self.release_examples()
        if has_positives:
            self.positives = Examples.deserialize(select_prefix(record, "positives"))
        if has_negatives:
            negatives = select_prefix(record, "negatives")
            self.negatives.examples = NegativeExamples.deserialize(negatives)

    def start_round(self) -> tuple[list[int], ClassMiner]:
        """Update the positives if the schedule requires it, and prepare `mining_round`.

        Returns:
            The indices of the training images to mine, and the parameters for mining them.
        """
        self._relabeling_converged = False
        if self.progress.phase == Phase.WARPED:
            self.positives = self._warp_positives()
        elif self.progress.phase < Phase.FINAL and self.progress.round_index == 0:
            self._relabel_positives()

        image_indices = self._select_round_images()
        free_capacity = self.negatives.capacity - self.negatives.example_count
        self.mining_round = MiningRound(len(image_indices), free_capacity, self.device)
        return image_indices, ClassMiner(
            model=self.model,
            scanner=build_scanner([self.model], self.context.preprocessor.features),
            max_per_image=self._get_max_per_image(free_capacity, len(image_indices)),
            seed=self.context.seed + self.progress.seed_offset,
        )

    def finish_round(self) -> Metrics:
        """Train on the mined negatives, shrink the cache, and advance the schedule.

        Returns:
            The round's `phase`, `objective` and number of negative `support_vectors`.
        """
        mining_converged = self._has_mining_converged()
        self.negatives.add_round(self.mining_round, self.model)
        self.model = latent_svm.solve(self.model, *self._get_svm_arguments())
        objective = latent_svm.compute_objective(self.model, *self._get_svm_arguments())
        support_count = self.negatives.evict_easy_examples(self.model)

        phase = self.progress.phase
        self.progress = advance_progress(
            self.progress,
            self.settings,
            final_shard_count=self.count_final_shards(),
            mining_converged=mining_converged,
            relabeling_converged=self._relabeling_converged,
        )
        if self.progress.phase != phase:
            self._start_phase()
        return {
            "phase": float(phase),
            "objective": objective.total,
            "support_vectors": support_count,
        }

    def _start_phase(self) -> None:
        phase = self.progress.phase
        if phase in (Phase.ROOTS, Phase.PARTS):
            self.negatives.examples = None
        if phase == Phase.PARTS and self.settings.parts:
            features = self.context.preprocessor.features
            self.model = initialization.add_parts(
                self.model, self.settings.parts, features, self.context.seed
            )
        if phase == Phase.DONE:
            self.regression = self._fit_box_prediction()
            self.release_examples()

    def _warp_positives(self) -> Examples:
        """Return the warped positives, sorted by pair and with a common orientation in each."""
        task = WarpPositivesTask(self.context.preprocessor, self.model.root_sizes)
        box_cells = [
            cells
            for record in self.context.runner.map(None, task, self._positive_images)
            for cells in task.deserialize_result(record)
        ]
        mirror_matrix = self.context.preprocessor.features.get_mirror_matrix()
        vectors = []
        for pair in range(self.model.pair_count):
            box_indices = (self._box_pair_index == pair).nonzero()[:, 0].tolist()
            cells = torch.stack([box_cells[index] for index in box_indices]).to(self.device)
            cells = initialization.cluster_orientations(cells, mirror_matrix, self.context.seed)
            vectors.append(self.model.make_root_vectors(cells).half())
        return Examples(torch.cat(vectors), self._box_pair_index.sort().values.to(self.device))

    def _find_latent_positives(self) -> LatentPositives:
        runner = self.context.runner
        task = RelabelPositivesTask(
            CropPatchesTask(self.context.preprocessor, self.model.root_sizes, runner.cache),
            self.model,
            assigned_pair_only=self.progress.phase == Phase.ROOTS,
        )
        records = runner.map(None, task, self._positive_images)
        positives = LatentPositives.concatenate(list(map(LatentPositives.deserialize, records)))
        if not len(positives):
            raise ClodError(f"no window has enough IoU with any {self.name} box to be a positive")
        return positives.to(self.device)

    def _relabel_positives(self) -> None:
        previous_loss = math.inf
        if self.progress.relabel_index > 0 and self.positives is not None:
            previous_loss = float(latent_svm.compute_positive_loss(self.model, self.positives))
        latent_positives = self._find_latent_positives()
        self.positives = Examples(latent_positives.vectors, latent_positives.pair_index)
        loss = float(latent_svm.compute_positive_loss(self.model, self.positives))
        self._relabeling_converged = loss > _RELABELING_CONVERGENCE_RATIO * previous_loss

    def _fit_box_prediction(self) -> Tensor:
        positives = self._find_latent_positives()
        inputs = (
            positives.windows,
            positives.filter_boxes,
            positives.target_boxes,
            positives.is_mirrored,
        )
        masks = (positives.pair_index == pair for pair in range(self.model.pair_count))
        return torch.stack([fit_regression(*(field[mask] for field in inputs)) for mask in masks])

    def _select_round_images(self) -> list[int]:
        if self.progress.phase < Phase.FINAL:
            return self._early_images
        shard = self.progress.round_index
        return [index for index in self._final_images if index // FINAL_SHARD_SIZE == shard]

    def count_final_shards(self) -> int:
        """Return the number of rounds in the final phase."""
        return self._final_images[-1] // FINAL_SHARD_SIZE + 1 if self._final_images else 0

    def _get_max_per_image(self, free_capacity: int, image_count: int) -> int:
        quota = math.ceil(free_capacity / max(image_count, 1))
        if self.progress.phase == Phase.WARPED:
            return quota
        if self.negatives.examples is None:
            return math.ceil(quota / 2)
        # Most images now have few hard negatives, so the others may exceed their quota.
        return 2 * quota

    def _get_svm_arguments(self) -> tuple[Examples, NegativeExamples, float, float]:
        assert self.positives is not None, "start_round has not been called"
        return self.positives, self.negatives.get_examples(), self.settings.C, self._positive_weight

    def _has_mining_converged(self) -> bool:
        """Return whether the cache accounts for nearly all of the objective on the mined images."""
        if self.negatives.examples is None:
            return False
        cached = latent_svm.compute_objective(self.model, *self._get_svm_arguments())
        full = cached._replace(negative_loss=self.settings.C * self.mining_round.loss)
        return full.total < _MINING_CONVERGENCE_RATIO * cached.total
