"""Labels the rescorer's training candidates, and corrects the detector's in-sample score bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from clod_torch.config import RescorerSettings
from clod_torch.ops.matching import TRUE_POSITIVE, TargetTable, match_detections
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates


@dataclass(frozen=True, kw_only=True)
class LabeledCandidates(ScoredCandidates):
    """Training candidates, whose `scores` are float64 margins.

    Attributes:
        outcomes: Int64 [N], from `match_detections`.
    """

    outcomes: Tensor

    @property
    def is_true_positive(self) -> Tensor:
        return self.outcomes == TRUE_POSITIVE


def label_candidates(
    rescorer: Rescorer,
    candidates: ScoredCandidates,
    targets: TargetTable,
    in_sample: Sequence[bool],
    seed: int,
) -> LabeledCandidates:
    """Match candidates to the ground truth, and convert their scores to out-of-sample margins.

    Args:
        rescorer: Provides the settings and the device. It need not be fitted.
        candidates: The candidates of all training images.
        targets: Their ground truth, on the rescorer's device.
        in_sample: For each image, whether the detector was trained on it. The true positives in
            those images get `subtract_score_bias`, and may then fall outside the budget.
        seed: Seeds the bias.

    Returns:
        The same rows, on the rescorer's device.
    """
    candidates = candidates.to(rescorer.device)
    outcomes = match_detections(candidates, targets)
    candidates = replace(candidates, scores=rescorer.scores_to_margins(candidates.scores))
    labeled = LabeledCandidates(**vars(candidates), outcomes=outcomes)
    if not any(in_sample) or not len(labeled):
        return labeled

    settings = rescorer.settings
    is_in_sample = torch.tensor(in_sample, device=rescorer.device)[labeled.image_index]
    margins = subtract_score_bias(labeled.scores, outcomes, settings, seed)
    margins = margins.where(is_in_sample, labeled.scores)
    thresholds = _compute_budget_thresholds(labeled, len(in_sample), settings.min_score)
    in_budget = margins >= thresholds[labeled.image_index]
    region_scores = labeled.region_scores.where(in_budget, torch.nan)
    return replace(labeled, scores=margins, region_scores=region_scores)


def subtract_score_bias(
    margins: Tensor, outcomes: Tensor, settings: RescorerSettings, seed: int
) -> Tensor:
    """Simulate the margins of a detector that was not trained on these objects.

    Args:
        margins: [N].
        outcomes: [N], from `match_detections`. Only true positives are changed.
        settings: The bias is Gaussian, with mean `overrating` and deviation `overrating_spread`.
        seed: Seeds the bias, identically on every device.

    Returns:
        The corrected margins [N].
    """
    generator = torch.Generator("cpu").manual_seed(seed)
    noise = torch.randn(len(margins), generator=generator, device="cpu").to(margins.device)
    bias = settings.overrating + settings.overrating_spread * noise
    return margins - bias * (outcomes == TRUE_POSITIVE)


def _compute_budget_thresholds(
    candidates: ScoredCandidates, image_count: int, min_score: float | None
) -> Tensor:
    """Return the margin [image_count] that a candidate needs to stay in its image's budget."""
    margins = candidates.scores
    minimum = margins.min().clamp(min=-torch.inf if min_score is None else min_score)
    is_excluded = ~candidates.in_budget
    return minimum.repeat(image_count).scatter_reduce_(
        0, candidates.image_index[is_excluded], margins[is_excluded], "amax"
    )
