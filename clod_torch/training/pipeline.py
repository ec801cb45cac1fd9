"""Runs the stages of a `TrainingPlan` in order. Each stage resumes from the cache."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

from clod_torch.detector import DeformablePartDetector
from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import DetectTask
from clod_torch.model import CLOD
from clod_torch.ops.matching import concatenate_targets
from clod_torch.rescoring.labeling import label_candidates
from clod_torch.rescoring.recalibration import recalibrate_classes
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates, infer_score_kind
from clod_torch.structures import Detections, move_tensors, select_rows
from clod_torch.svm import LinearSVM
from clod_torch.training.classifier import fit_encoder, fit_image_classifier, fit_region_classifier
from clod_torch.training.classifier_tasks import EncodeTask
from clod_torch.training.context import TrainingContext
from clod_torch.training.detector_training import train_detector
from clod_torch.training.plan import TrainingPlan
from clod_torch.training.refinement_guard import make_cross_fitted_refiner, select_refinable_classes
from clod_torch.training.rescorer import score_candidates, select_within_budget, train_rescorer
from clod_torch.training.scrambling import (
    DetectScrambledTask,
    ScrambledRecord,
    select_images_to_scramble,
)

log = logging.getLogger(__name__)


class TrainingPipeline:
    """The stages of one training run. `run` calls them all; an ablation may call a subset.

    Args:
        plan: The run's inputs.
        runner: Its devices and cache.
    """

    def __init__(self, plan: TrainingPlan, runner: Runner) -> None:
        self.plan = plan
        self.runner = runner
        self.context = TrainingContext(
            plan.config, runner, plan.samples, plan.records, plan.weakly_labeled
        )

    def run(self) -> CLOD:
        """Train the model, and return it on the runner's device."""
        encode = self.fit_encoder()
        if self.plan.config.task == "classification":
            fit_image_classifier(self.context, encode)
            return self._assemble_model(detector=None, rescorer=None)

        detector = self.train_detector() if self.plan.trains_detector else self.plan.detector
        candidates = self.find_candidates(detector)
        rescorer = self.create_rescorer(candidates)
        fold_svms = self.fit_region_classifier(encode, rescorer, candidates)
        scored_candidates = self.cross_fit_scores(encode, fold_svms, rescorer, candidates)
        self.fit_rescorer(rescorer, scored_candidates)
        if detector and self.plan.recalibrated_labels:
            self.recalibrate_rescorer(detector, encode, fold_svms, rescorer, scored_candidates)
        if rescorer.settings.refine:
            self.select_refinable_classes(encode, fold_svms, rescorer, scored_candidates)
        return self._assemble_model(detector, rescorer)

    def fit_encoder(self) -> EncodeTask:
        """Fit the classifier's codebooks, and return the task that encodes an image with them."""
        return fit_encoder(self.context, self.plan.classifier.to(self.runner.device))

    def train_detector(self) -> DeformablePartDetector:
        """Train a DPM for each class, and record the images that they were trained on."""
        indices = self.plan.stage_split.detector_indices
        detector = train_detector(self.context, self.plan.classes, indices)
        detector.training_images = frozenset(
            self.plan.records[index].content_id for index in indices
        )
        return detector

    def find_candidates(self, detector: DeformablePartDetector | None) -> list[Detections]:
        """Return each training image's candidates; none outside `candidate_indices`.

        Args:
            detector: The DPMs. With None, the plan's external detector or results file is used.
        """
        plan, indices = self.plan, self.plan.stage_split.candidate_indices
        if plan.detections:
            detections = [plan.detections[index] for index in indices]
        else:
            module = detector or plan.external_detector
            assert module is not None, "a detection plan has a source of candidates"
            task = DetectTask(module.to(self.runner.device), self.runner.cache)
            records = [plan.records[index] for index in indices]
            detections = list(self.runner.map("detect", task, records))
        detections_by_index = dict(zip(indices, detections, strict=True))
        no_detections = select_rows(detections[0], slice(0))
        return [detections_by_index.get(index, no_detections) for index in range(len(plan.records))]

    def create_rescorer(self, candidates: Sequence[Detections]) -> Rescorer:
        """Return an unfitted rescorer that suits the detector which proposed `candidates`."""
        plan, settings = self.plan, self.plan.config.rescorer
        if plan.detector or plan.trains_detector:
            return Rescorer(plan.classes, **asdict(settings)).to(self.runner.device)
        score_kind = infer_score_kind(torch.cat([record["scores"] for record in candidates]))
        log.info(f"interpreting each of the external detector's scores as a {score_kind}")
        settings = replace(settings, min_score=None, refine=False)  # both apply only to DPMs
        rescorer = Rescorer(plan.classes, score_kind=score_kind, **asdict(settings))
        return rescorer.to(self.runner.device)

    def fit_region_classifier(
        self, encode: EncodeTask, rescorer: Rescorer, candidates: Sequence[Detections]
    ) -> list[LinearSVM]:
        """Fit the classifier, and return for each training image an SVM that excludes its fold."""
        within_budget = [select_within_budget(rescorer, record) for record in candidates]
        return fit_region_classifier(self.context, encode, within_budget)

    def cross_fit_scores(
        self,
        encode: EncodeTask,
        fold_svms: Sequence[LinearSVM],
        rescorer: Rescorer,
        candidates: Sequence[Detections],
    ) -> ScoredCandidates:
        """Return the candidates of the rescorer's images, with out-of-fold region scores."""
        return score_candidates(
            self.runner,
            rescorer,
            encode,
            self.select_rescorer_images(fold_svms),
            self.select_rescorer_images(self.plan.records),
            self.select_rescorer_images(candidates),
        )

    def fit_rescorer(self, rescorer: Rescorer, candidates: ScoredCandidates) -> None:
        """Fit `rescorer` on the scored candidates of the rescorer's images."""
        targets = [sample.target for sample in self.select_rescorer_images(self.plan.samples)]
        train_rescorer(self.context, rescorer, candidates, targets, self.plan.stage_split.in_sample)

    def recalibrate_rescorer(
        self,
        detector: DeformablePartDetector,
        encode: EncodeTask,
        fold_svms: Sequence[LinearSVM],
        rescorer: Rescorer,
        candidates: ScoredCandidates,
    ) -> None:
        """Add scrambled images to the calibration of the plan's `recalibrated_labels`."""
        plan, runner, seed = self.plan, self.runner, self.plan.config.seed
        indices = select_images_to_scramble(plan.samples, plan.stage_split.rescorer_indices, seed)
        if not indices:
            return
        records = [
            ScrambledRecord.from_record(plan.records[index], plan.samples[index].target["boxes"])
            for index in indices
        ]
        task = DetectScrambledTask(detector, runner.cache)
        detections = list(runner.map("detect in scrambled images", task, records))
        svms = [fold_svms[index] for index in indices]
        negatives = score_candidates(runner, rescorer, encode, svms, records, detections)

        targets = [sample.target for sample in self.select_rescorer_images(plan.samples)]
        target_table = move_tensors(concatenate_targets(targets), runner.device)
        in_sample = plan.stage_split.in_sample
        labeled = label_candidates(rescorer, candidates, target_table, in_sample, seed)
        recalibrate_classes(rescorer, plan.recalibrated_labels, labeled, negatives)

    def select_refinable_classes(
        self,
        encode: EncodeTask,
        fold_svms: Sequence[LinearSVM],
        rescorer: Rescorer,
        candidates: ScoredCandidates,
    ) -> None:
        """Disable refinement for the classes that do not gain from it on the rescorer's images."""
        refine = make_cross_fitted_refiner(
            self.runner,
            encode,
            self.select_rescorer_images(fold_svms),
            self.select_rescorer_images(self.plan.records),
            rescorer.settings.mirror,
        )
        select_refinable_classes(
            rescorer,
            candidates,
            [sample.target for sample in self.select_rescorer_images(self.plan.samples)],
            refine,
            in_sample=self.plan.stage_split.in_sample,
            seed=self.plan.config.seed,
        )

    def select_rescorer_images[T](self, values: Sequence[T]) -> list[T]:
        """Return the entries for the rescorer's images, of one entry for each training image."""
        return [values[index] for index in self.plan.stage_split.rescorer_indices]

    def _assemble_model(
        self, detector: DeformablePartDetector | None, rescorer: Rescorer | None
    ) -> CLOD:
        plan = self.plan
        category_ids = plan.dataset_index.get_category_ids(plan.classes)
        model = CLOD(detector, plan.classifier, rescorer, category_ids)
        content_ids = {*(record.content_id for record in plan.records), *plan.listed_content_ids}
        content_ids.update(record.content_id for _, record in plan.weakly_labeled)
        if detector and detector.training_images:
            content_ids.update(detector.training_images)
        model.training_images = frozenset(content_ids)
        return model
