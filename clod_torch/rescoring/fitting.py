"""Fits a `Rescorer`: selects C and gamma, selects the classes to rescore, and calibrates."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from clod_torch.config import RescorerSettings
from clod_torch.ops.average_precision import (
    compute_average_precision,
    compute_bootstrap_ap,
    draw_bootstrap_counts,
)
from clod_torch.ops.matching import (
    FALSE_POSITIVE,
    IGNORED,
    TargetTable,
    concatenate_targets,
    count_objects,
)
from clod_torch.ops.numerics import full_precision, make_permutation
from clod_torch.rescoring.labeling import LabeledCandidates, label_candidates
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates
from clod_torch.structures import Metrics, Target, move_tensors
from clod_torch.svm import RBFSVM
from clod_torch.svm.calibration import fit_sigmoid

log = logging.getLogger(__name__)

BOOTSTRAP_RESAMPLE_COUNT = 200


class APGain(NamedTuple):
    """A bootstrap estimate of a change in AP."""

    mean: float
    standard_error: float

    @classmethod
    def from_resamples(cls, before: Tensor, after: Tensor) -> Self:
        """Estimate it from the APs [B] of paired resamples. One with no objects gains 0."""
        gains = (after - before).nan_to_num()
        return cls(float(gains.mean()), float(gains.std()))

    def __str__(self) -> str:
        return f"{100 * self.mean:+.1f} +- {100 * self.standard_error:.1f}"


class _Hyperparameters(NamedTuple):
    C: float
    gamma: float


@dataclass(frozen=True)
class _ClassProblem:
    """One class's training data.

    Attributes:
        label: The class.
        candidates: Its candidates that are not ignored. The n within the budget come first.
        features: [n, 2k + 6].
        sample_weights: [n]; 0 excludes a row from the SVM.
        object_counts: [images], the class's counted objects in each image.
    """

    label: int
    candidates: LabeledCandidates
    features: Tensor
    sample_weights: Tensor
    object_counts: Tensor

    @property
    def is_positive(self) -> Tensor:
        """Bool [n]: whether a row of `features` is a true positive."""
        return self.candidates.is_true_positive[: len(self.features)]

    def _extend_scores(self, decisions: Tensor) -> Tensor:
        """Append scores for the candidates outside the budget, below all `decisions` [n]."""
        margins = self.candidates.scores[len(decisions) :]
        return torch.cat([decisions.double(), margins.atan() + decisions.min() - 2])

    def compute_ap(self, decisions: Tensor) -> float:
        scores = self._extend_scores(decisions)
        object_count = int(self.object_counts.sum())
        return compute_average_precision(
            scores, self.candidates.outcomes, object_count, all_points=True
        )

    def estimate_gain(self, decisions: Tensor, draw_counts: Tensor) -> APGain:
        """Estimate the gain of ranking by `decisions` [n] instead of the detector's margins."""
        outcomes, image_index = self.candidates.outcomes, self.candidates.image_index
        before, after = (
            compute_bootstrap_ap(
                scores, outcomes, image_index, self.object_counts, draw_counts, all_points=True
            )
            for scores in (self.candidates.scores, self._extend_scores(decisions))
        )
        return APGain.from_resamples(before, after)


@full_precision
def fit_rescorer(
    rescorer: Rescorer,
    candidates: ScoredCandidates,
    targets: Sequence[Target],
    *,
    in_sample: bool | Sequence[bool],
    seed: int = 0,
) -> Iterator[Metrics]:
    """Fit `rescorer` in place, as the returned iterator is consumed.

    A class is rescored if cross-validation shows a gain in AP of over one standard error. If most
    images with objects are in-sample, the detector's AP on them is inflated, so a class is rescored
    unless it loses over two standard errors.

    Args:
        rescorer: The rescorer.
        candidates: The candidates of all images. Their region scores must be out-of-sample.
        targets: Each image's ground truth.
        in_sample: Whether the detector was trained on the images: one flag, or one for each.
        seed: Seeds the folds, the subsampling, the score noise and the bootstrap.

    Yields:
        The metrics of each solver iteration and, once, `C` and `cross_validated_map`.
    """
    image_count = len(targets)
    if isinstance(in_sample, bool):
        in_sample = [in_sample] * image_count
    target_table = move_tensors(concatenate_targets(targets), rescorer.device)
    labeled = label_candidates(rescorer, candidates, target_table, in_sample, seed)
    _reset_buffers(rescorer, labeled)
    problems = _make_problems(rescorer, labeled, target_table, image_count, seed)
    hyperparameters, class_decisions = yield from _search_grid(problems, rescorer.settings, seed)
    rescorer.gamma = torch.tensor(hyperparameters.gamma, device=rescorer.device)

    is_mostly_in_sample = _is_mostly_in_sample(targets, in_sample)
    draw_counts = draw_bootstrap_counts(
        image_count, BOOTSTRAP_RESAMPLE_COUNT, seed, rescorer.device
    )
    for problem, decisions in zip(problems, class_decisions, strict=True):
        gain = problem.estimate_gain(decisions, draw_counts)
        if not _is_gain_sufficient(gain, is_mostly_in_sample):
            log.warning(
                f"{rescorer.classes[problem.label]} keeps the detector's ranking: "
                f"rescoring changes its cross-validated AP by {gain}"
            )
            continue
        penalties = problem.features.new_full((1, 1), hyperparameters.C)
        svm = yield from _fit_svms(problem, hyperparameters.gamma, penalties)
        _add_class_svm(rescorer, problem, svm, decisions)


def _is_mostly_in_sample(targets: Sequence[Target], in_sample: Sequence[bool]) -> bool:
    """Return whether the detector was trained on more than half of the images with objects."""
    flags = [flag for target, flag in zip(targets, in_sample, strict=True) if len(target["labels"])]
    return 2 * sum(flags) > len(flags)


def _is_gain_sufficient(gain: APGain, is_mostly_in_sample: bool) -> bool:
    if is_mostly_in_sample:
        return gain.mean >= -2 * gain.standard_error
    return gain.mean > gain.standard_error


def _reset_buffers(rescorer: Rescorer, candidates: LabeledCandidates) -> None:
    """Set `floors`, and give the other buffers the state in which no class is rescored."""
    class_count, device = len(rescorer.classes), rescorer.device
    score_pairs = candidates.score_pairs[candidates.in_budget]
    rescorer.floors = score_pairs.amin(0) if len(score_pairs) else score_pairs.new_zeros(2)
    rescorer.ranges = score_pairs.new_ones(class_count, 4, 2)
    rescorer.calibration = score_pairs.new_zeros(class_count, 2, 2)
    rescorer.rescored = torch.zeros(class_count, dtype=torch.bool, device=device)
    rescorer.refinable = torch.ones_like(rescorer.rescored)
    rescorer.support = torch.zeros(0, 2 * class_count + 6, device=device)
    rescorer.coefficients = torch.zeros(0, device=device)
    rescorer.owners = torch.zeros(0, dtype=torch.long, device=device)


def _make_problems(
    rescorer: Rescorer,
    candidates: LabeledCandidates,
    targets: TargetTable,
    image_count: int,
    seed: int,
) -> list[_ClassProblem]:
    """Set `ranges` and the detector's calibration; return the classes that have enough examples."""
    settings = rescorer.settings
    context = rescorer.compute_context(candidates, image_count)
    problems = []
    for label, name in enumerate(rescorer.classes):
        class_candidates = _select_class(candidates, label)
        rescorer.calibration[label, 0] = fit_sigmoid(
            class_candidates.scores, class_candidates.is_true_positive
        )
        examples = class_candidates.select(class_candidates.in_budget)
        positive_count = int(examples.is_true_positive.sum())
        negative_count = len(examples) - positive_count
        if min(positive_count, negative_count) < settings.min_examples:
            log.warning(
                f"{name} keeps the detector's ranking: {positive_count} true positives and "
                f"{negative_count} false positives are too few for "
                f"rescorer.min_examples={settings.min_examples}"
            )
            continue
        rescorer.ranges[label] = _compute_ranges(examples.score_pairs)
        problem = _ClassProblem(
            label=label,
            candidates=class_candidates,
            features=rescorer.compute_features(examples, context),
            sample_weights=_draw_sample_weights(examples, settings.max_examples, seed),
            object_counts=count_objects(targets, label, image_count),
        )
        problems.append(problem)
    return problems


def _select_class(candidates: LabeledCandidates, label: int) -> LabeledCandidates:
    """Return one class's candidates that are not ignored, with those in the budget first."""
    selected = candidates.select((candidates.labels == label) & (candidates.outcomes != IGNORED))
    return selected.select((~selected.in_budget).argsort(stable=True))


def _compute_ranges(score_pairs: Tensor) -> Tensor:
    std = score_pairs.std(0).clamp(min=1e-4)
    return torch.stack([score_pairs.mean(0), std, score_pairs.amin(0), score_pairs.amax(0)])


def _draw_sample_weights(examples: LabeledCandidates, max_examples: int, seed: int) -> Tensor:
    """Return weights [n] that are nonzero for up to `max_examples` random rows.

    Half of those are positives, where there are enough of both. A positive's weight is the square
    root of the ratio of negatives to positives.
    """
    order = make_permutation(len(examples), seed, examples.outcomes.device)
    positive_rows = order[examples.is_true_positive[order]]
    negative_rows = order[examples.outcomes[order] == FALSE_POSITIVE]
    positive_rows = positive_rows[: max(max_examples // 2, max_examples - len(negative_rows))]
    negative_rows = negative_rows[: max_examples - len(positive_rows)]
    weights = torch.zeros_like(examples.outcomes, dtype=torch.float32)
    weights[negative_rows] = 1
    weights[positive_rows] = (len(negative_rows) / len(positive_rows)) ** 0.5
    return weights


def _search_grid(
    problems: Sequence[_ClassProblem], settings: RescorerSettings, seed: int
) -> Generator[Metrics, None, tuple[_Hyperparameters, list[Tensor]]]:
    """Return the C and gamma with the best cross-validated mAP, and each class's decisions."""
    if not problems:
        return _Hyperparameters(C=1.0, gamma=1.0), []
    penalties = list(dict.fromkeys(settings.C))
    trials: dict[_Hyperparameters, list[Tensor]] = {}
    for gamma in dict.fromkeys(settings.gamma):
        for problem in problems:
            decisions = yield from _cross_validate(problem, gamma, penalties, settings.folds, seed)
            for penalty, trial_decisions in zip(penalties, decisions, strict=True):
                trials.setdefault(_Hyperparameters(penalty, gamma), []).append(trial_decisions)

    # All classes share the hyperparameters: a single class's AP is too noisy to select by.
    mean_aps = {trial: _compute_mean_ap(problems, trials[trial]) for trial in trials}
    best = max(mean_aps, key=mean_aps.__getitem__)
    log.info(f"cross-validation selected C={best.C:g} and gamma={best.gamma:g} for the rescorer")
    yield {"C": best.C, "cross_validated_map": mean_aps[best]}
    return best, trials[best]


def _compute_mean_ap(problems: Sequence[_ClassProblem], class_decisions: Sequence[Tensor]) -> float:
    pairs = zip(problems, class_decisions, strict=True)
    return sum(problem.compute_ap(decisions) for problem, decisions in pairs) / len(problems)


def _assign_folds(problem: _ClassProblem, fold_count: int, seed: int) -> Tensor:
    """Return each example's fold [n]. Folds hold whole images, stratified by true positives."""
    image_index = problem.candidates.image_index[: len(problem.features)]
    image_count = len(problem.object_counts)
    positive_counts = image_index[problem.is_positive].bincount(minlength=image_count)
    order = make_permutation(image_count, seed, image_index.device)
    order = order[positive_counts[order].argsort(stable=True)]
    return (order.argsort() % fold_count)[image_index]


def _cross_validate(
    problem: _ClassProblem, gamma: float, penalties: Sequence[float], fold_count: int, seed: int
) -> Generator[Metrics, None, Tensor]:
    """Return out-of-fold decisions [len(penalties), n]."""
    folds = _assign_folds(problem, fold_count, seed)
    is_training = folds[:, None] != torch.arange(fold_count, device=folds.device)
    # [n, penalties, folds]: the SVMs of every penalty and fold are solved together.
    row_penalties = problem.features.new_tensor(penalties)[:, None] * is_training[:, None]
    svm = yield from _fit_svms(problem, gamma, row_penalties.flatten(1))
    decisions = svm(problem.features).view_as(row_penalties)
    return decisions.gather(2, folds[:, None, None].expand(-1, len(penalties), 1))[..., 0].T


def _fit_svms(
    problem: _ClassProblem, gamma: float, penalties: Tensor
) -> Generator[Metrics, None, RBFSVM]:
    """Fit one SVM for each column of `penalties` [n or 1, K], which holds each row's C."""
    mask = problem.sample_weights > 0
    weights = (problem.sample_weights[:, None] * penalties)[mask]
    is_positive = problem.is_positive[mask][:, None].expand_as(weights)
    svm = RBFSVM(gamma=gamma, tol=1e-3)
    yield from svm.iter_fit(problem.features[mask], is_positive, weights)
    return svm


def _add_class_svm(
    rescorer: Rescorer, problem: _ClassProblem, svm: RBFSVM, out_of_fold_decisions: Tensor
) -> None:
    """Calibrate one class's SVM, and append it to the rescorer's buffers."""
    label = problem.label
    slope, intercept = fit_sigmoid(out_of_fold_decisions, problem.is_positive)
    rescorer.calibration[label, 1] = torch.stack([slope, intercept + slope * svm.bias[0]])
    rescorer.rescored[label] = True
    support_labels = rescorer.owners.new_full((len(svm.support),), label)
    rescorer.support = torch.cat([rescorer.support, svm.support])
    rescorer.coefficients = torch.cat([rescorer.coefficients, svm.coefficients[:, 0]])
    rescorer.owners = torch.cat([rescorer.owners, support_labels])
