"""One RBF SVM for each of k classes, on the paper's 2k + 6 features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from clod_torch.config import RescorerSettings
from clod_torch.errors import ClodError
from clod_torch.fitted import FittedModule
from clod_torch.ops.boxes import batched_nms_ioa
from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import argsort_by_group, get_index_in_segment
from clod_torch.structures import DetectionTable
from clod_torch.svm.kernels import compute_rbf_kernel

ScoreKind = Literal["margin", "probability"]

#: In a rescored class, probabilities are below this outside the budget, and above it within.
BUDGET_FLOOR = 1e-3
#: With `refine`, the IoA with a more probable box of its class that makes a box a duplicate.
_DUPLICATE_IOA_THRESHOLD = 0.5
_DUPLICATE_DECAY = 0.3  # multiplies a duplicate's probability
_MIN_SCORES_TO_INFER_KIND = 100  # fewer margins could all lie in 0..1 by coincidence
_DEFAULT_C = tuple(RescorerSettings().C)
_DEFAULT_GAMMA = tuple(RescorerSettings().gamma)


def infer_score_kind(scores: Tensor) -> ScoreKind:
    """Return "probability" if all `scores` lie in 0..1, and otherwise "margin"."""
    return "probability" if ((scores >= 0) & (scores <= 1)).all() else "margin"


@dataclass(frozen=True, kw_only=True)
class ScoredCandidates(DetectionTable):
    """A batch's candidates with the rescorer's other inputs.

    `from_list` builds it from one record for each image, with these keys besides the detections'.

    Attributes:
        region_scores: [N], the classifier's scores; NaN outside the budget.
        relative_boxes: [N, 4], the detector's boxes as fractions of the image's size.
    """

    region_scores: Tensor
    relative_boxes: Tensor

    @classmethod
    def from_candidates(
        cls, candidates: DetectionTable, indices: Tensor, region_scores: Tensor, bounds: Tensor
    ) -> Self:
        """Add the classifier's scores to a detector's candidates.

        Args:
            candidates: The candidates of a batch.
            indices: Int64 [n], the rows within the budget, from `Rescorer.select_top_k`.
            region_scores: [n], the classifier's scores of those rows.
            bounds: [images, 4], each image's `ImageSize.bounds`.
        """
        all_scores = region_scores.new_full((len(candidates),), torch.nan)
        return cls(
            **vars(candidates),
            region_scores=all_scores.index_copy_(0, indices, region_scores),
            relative_boxes=(candidates.boxes.float() / bounds[candidates.image_index]).clamp(0, 1),
        )

    @property
    def in_budget(self) -> Tensor:
        """Bool [N]: whether the row has a region score."""
        return ~self.region_scores.isnan()

    @property
    def score_pairs(self) -> Tensor:
        """Float32 [N, 2]: the detector's score and the classifier's."""
        return torch.stack([self.scores.float(), self.region_scores], 1)


class Rescorer(FittedModule):
    """Converts candidates and their classifier scores to calibrated probabilities.

    Fit it with `RescorerStage`. A class that gets no SVM keeps the detector's ranking.

    Args:
        classes: The k class names.
        score_kind: Whether the detector's scores are margins or probabilities.
        budget: The most candidates rescored in an image; the rest are ranked below them.
        min_score: Only candidates above this detector score are rescored. None sets no limit.
        C: The SVM penalties that cross-validation selects from.
        gamma: The RBF kernel coefficients that cross-validation selects from.
        context_weight: The scale of the box and context features, relative to the two scores.
        folds: The number of cross-validation folds.
        min_examples: A class needs this many true positives, and as many false positives.
        max_examples: The most candidates that one class's SVM is trained on.
        overrating: The mean bias of the detector's scores on the objects it was trained on.
        overrating_spread: The standard deviation of that bias.
        refine: Refine high-probability boxes, and lower the probabilities of duplicates.
        mirror: Refine on the mirrored image.
    """

    floors: Tensor  # [2]: the score pair that stands in for a class with no candidate in an image
    ranges: Tensor  # [k, (mean, standard deviation, minimum, maximum), 2] of the score pairs
    rescored: Tensor  # bool [k]: the class has an SVM
    refinable: Tensor  # bool [k]: false where fitting measured no gain from refinement
    support: Tensor  # [S, 2k + 6]: the support vectors of all classes
    coefficients: Tensor  # [S]: their dual coefficients
    owners: Tensor  # int64 [S]: their class labels
    gamma: Tensor  # []: the selected kernel coefficient
    calibration: Tensor  # [k, (detector, SVM), (slope, intercept)]

    def __init__(
        self,
        classes: Sequence[str],
        *,
        score_kind: ScoreKind = "margin",
        budget: int = RescorerSettings.budget,
        min_score: float | None = RescorerSettings.min_score,
        C: Sequence[float] = _DEFAULT_C,
        gamma: Sequence[float] = _DEFAULT_GAMMA,
        context_weight: float = RescorerSettings.context_weight,
        folds: int = RescorerSettings.folds,
        min_examples: int = RescorerSettings.min_examples,
        max_examples: int = RescorerSettings.max_examples,
        overrating: float = RescorerSettings.overrating,
        overrating_spread: float = RescorerSettings.overrating_spread,
        refine: bool = RescorerSettings.refine,
        mirror: bool = RescorerSettings.mirror,
    ) -> None:
        super().__init__()
        self.classes = list(classes)
        self.score_kind = score_kind
        self.settings = RescorerSettings(
            budget=budget,
            min_score=min_score,
            C=list(C),
            gamma=list(gamma),
            context_weight=context_weight,
            folds=folds,
            min_examples=min_examples,
            max_examples=max_examples,
            overrating=overrating,
            overrating_spread=overrating_spread,
            refine=refine,
            mirror=mirror,
        )
        self.register_empty_buffers("floors", "ranges", "rescored", "refinable", "calibration")
        self.register_empty_buffers("support", "coefficients", "owners", "gamma")

    def forward(self, candidates: ScoredCandidates, image_count: int) -> Tensor:
        """Return `compute_probabilities` for candidates on any device."""
        return self.compute_probabilities(candidates.to(self.device), image_count)

    def select_top_k(self, scores: Tensor, image_index: Tensor) -> Tensor:
        """Select the candidates within each image's budget, which need region scores.

        Args:
            scores: [N], the detector's scores.
            image_index: Int64 [N].

        Returns:
            Row indices by ascending image, then descending score; ties keep their order. There are
            none if the rescorer is fitted and no class is rescored.
        """
        is_fitted_without_svms = len(self.rescored) and not len(self.owners)
        budget = 0 if is_fitted_without_svms else self.settings.budget
        order = argsort_by_group(scores, image_index)
        mask = get_index_in_segment(image_index[order]) < budget
        if self.settings.min_score is not None:
            mask &= scores[order] > self.settings.min_score
        return order[mask]

    def scores_to_margins(self, scores: Tensor) -> Tensor:
        """Return detector scores as float64 margins s, whose probability is `sigmoid(2 s)`."""
        if self.score_kind == "margin":
            return scores.double()
        if ((scores < 0) | (scores > 1)).any():
            raise ClodError(
                "the model was fitted on probabilities, but the scores range from "
                f"{float(scores.min()):g} to {float(scores.max()):g}, which is not within 0..1"
            )
        return (scores.double() * (1 - 2e-6) + 1e-6).logit() / 2

    def check_score_kind(self, scores: Tensor) -> None:
        """Raise `ClodError` if the `scores` of a whole results file contradict `score_kind`."""
        self.scores_to_margins(scores)
        if (
            self.score_kind == "margin"
            and len(scores) >= _MIN_SCORES_TO_INFER_KIND
            and infer_score_kind(scores) == "probability"
        ):
            raise ClodError(
                f"the model was fitted on margins, but all {len(scores)} scores lie in 0..1, as "
                "probabilities do: fit a model on this detector's results"
            )

    def compute_context(self, candidates: ScoredCandidates, image_count: int) -> Tensor:
        """Compute each image's context features.

        Args:
            candidates: The candidates of a batch, with margins as their `scores`.
            image_count: The number of images in the batch.

        Returns:
            [image_count, 2k]: `sigmoid(2 s)` of each class's highest detector margin s, then of
            each class's highest region score. Neither is taken to be lower than `floors`.
        """
        class_count = len(self.classes)
        groups = candidates.image_index * class_count + candidates.labels
        score_pairs = candidates.score_pairs.nan_to_num(-torch.inf)
        maxima = self.floors.float().repeat(image_count * class_count, 1)
        maxima.scatter_reduce_(0, groups[:, None].expand(-1, 2), score_pairs, "amax")
        return (2 * maxima).sigmoid().view(image_count, class_count, 2).transpose(1, 2).flatten(1)

    def compute_features(self, candidates: ScoredCandidates, context: Tensor) -> Tensor:
        """Compute the SVMs' inputs.

        The two scores are standardized, so that they dominate the distance. They are clamped to
        their training range, beyond which an RBF SVM's output decays toward its bias.

        Args:
            candidates: N candidates within the budget, with margins as their `scores`.
            context: The result of `compute_context`.

        Returns:
            [N, 2k + 6]: the two scores, the relative box, and the image's context.
        """
        mean, std, minimum, maximum = self.ranges[candidates.labels].float().unbind(1)
        standardized = (candidates.score_pairs.clamp(minimum, maximum) - mean) / std
        auxiliary = torch.cat([candidates.relative_boxes, context[candidates.image_index]], 1)
        return torch.cat([standardized, auxiliary * self.settings.context_weight], 1)

    def decision_function(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the output [N] of each row's class's SVM, whose bias is in `calibration`."""
        decisions = features.new_zeros(len(features))
        gamma = self.gamma.float()
        for chunk in iter_chunks(len(features), len(self.support), self.device, multiple=16):
            kernel = compute_rbf_kernel(features[chunk], self.support.float(), gamma)
            kernel *= self.owners == labels[chunk, None]
            decisions[chunk] = kernel @ self.coefficients.float()
        return decisions

    @full_precision
    def compute_probabilities(self, candidates: ScoredCandidates, image_count: int) -> Tensor:
        """Compute the probability that each candidate is a true positive.

        Args:
            candidates: The N candidates of a batch, on this module's device.
            image_count: The number of images in the batch.

        Returns:
            Float32 [N]. In a rescored class, the candidates outside the budget keep the detector's
            order below `BUDGET_FLOOR`.
        """
        self.require_fitted(self.calibration)
        margins = self.scores_to_margins(candidates.scores)
        candidates = replace(candidates, scores=margins, parts=None, components=None)
        is_rescored = self.rescored[candidates.labels]
        slopes, intercepts = self.calibration[candidates.labels].double().unbind(2)
        probabilities = _soft_sigmoid(slopes[:, 0] * margins + intercepts[:, 0])
        probabilities *= torch.where(is_rescored, BUDGET_FLOOR, 1.0).double()

        (rows,) = (is_rescored & candidates.in_budget).nonzero(as_tuple=True)
        selected = candidates.select(rows)
        features = self.compute_features(selected, self.compute_context(candidates, image_count))
        decisions = self.decision_function(features, selected.labels)
        svm_probabilities = _soft_sigmoid(slopes[rows, 1] * decisions + intercepts[rows, 1])
        if self.settings.refine:
            svm_probabilities = self._decay_duplicates(selected, svm_probabilities)
        floor = 1.001 * BUDGET_FLOOR
        probabilities[rows] = floor + (1 - floor) * svm_probabilities
        return probabilities.float()

    def _decay_duplicates(self, candidates: DetectionTable, probabilities: Tensor) -> Tensor:
        """Lower the probabilities of the boxes that NMS would remove, in the refinable classes."""
        groups = candidates.image_index * len(self.classes) + candidates.labels
        kept_rows = batched_nms_ioa(
            candidates.boxes.float(), probabilities, groups, _DUPLICATE_IOA_THRESHOLD
        )
        is_refinable = self.refinable[candidates.labels]
        decayed = (_DUPLICATE_DECAY * probabilities).where(is_refinable, probabilities)
        return decayed.index_copy_(0, kept_rows, probabilities[kept_rows])


def _soft_sigmoid(logits: Tensor) -> Tensor:
    """Return the sigmoid, with logits compressed beyond +-8 so that float32 keeps them distinct."""
    excess = (logits.abs() - 8).clamp(min=0)
    return (logits - logits.sign() * (excess - excess.log1p())).sigmoid()
