"""The latent SVM's convex step: the optimal weights for fixed positives and cached negatives.

It minimizes `R(w) + C * sum(example weight * hinge loss)`. R is a soft maximum, over the
components, of half the squared norm. In that norm deformation costs have weight 10, and offsets
have weight 0.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.numerics import full_precision, gather_weighted_sum
from clod_torch.training.dpm.examples import Examples, NegativeExamples
from clod_torch.training.dpm.linear_model import LatentLinearModel

#: The hinge loss is quadratic over this width around the margin, so that L-BFGS converges.
_SMOOTHING_WIDTH = 0.04
#: A negative above this score has a nonzero smoothed loss.
SUPPORT_SCORE_THRESHOLD = -1 - _SMOOTHING_WIDTH / 2
#: A negative above this score is close enough to the margin to be in the working set.
WORKING_SET_SCORE_THRESHOLD = -1.1
_MIN_QUADRATIC_COST = 0.001
_DEFORMATION_REGULARIZATION = 10
_INVERSE_TEMPERATURE = 1000
_MAX_WORKING_SETS = 20
_MAX_OPTIMIZER_CALLS = 30
_GRADIENT_SHARDS = 8  # of the examples, so that several threads can sum them


class Objective(NamedTuple):
    """The terms of the objective, with the exact hinge loss."""

    regularizer_and_positive_loss: float
    negative_loss: float

    @property
    def total(self) -> float:
        return self.regularizer_and_positive_loss + self.negative_loss


@full_precision
def score_examples(model: LatentLinearModel, examples: Examples) -> Tensor:
    """Return the score [N] of each example under its own pair's weights."""
    vectors, pair_index = examples.vectors, examples.pair_index
    scores = model.offsets[pair_index]
    for chunk in iter_chunks(len(vectors), vectors.shape[1], vectors.device):
        rows = vectors[chunk].float()
        # With so few pairs, matrix-vector products are faster than one matrix product.
        products = torch.stack([rows @ weights for weights in model.weights], 1)
        scores[chunk] += products.gather(1, pair_index[chunk, None])[:, 0]
    return scores


def is_group_maximum(values: Tensor, group_ids: Tensor) -> Tensor:
    """Return whether each of `values` [N] equals its group's maximum, for `group_ids` below N."""
    maxima = torch.full_like(values, -torch.inf).scatter_reduce_(0, group_ids, values, "amax")
    return values == maxima[group_ids]


def compute_positive_loss(model: LatentLinearModel, positives: Examples) -> Tensor:
    """Return the unweighted sum of the positives' hinge losses."""
    return (1 - score_examples(model, positives)).clamp(min=0).sum()


def _compute_regularizer(weights: Tensor, deformation_columns: slice) -> tuple[Tensor, Tensor]:
    """Return R and its gradient [K, D]."""
    gradient = weights.clone()
    gradient[:, deformation_columns] *= _DEFORMATION_REGULARIZATION
    logits = _INVERSE_TEMPERATURE * (weights * gradient).sum(1) / 2
    return logits.logsumexp(0) / _INVERSE_TEMPERATURE, gradient * logits.softmax(0)[:, None]


def compute_objective(
    model: LatentLinearModel,
    positives: Examples,
    negatives: NegativeExamples,
    C: float,
    positive_weight: float,
) -> Objective:
    """Return the objective at `model`. The arguments are those of `solve`."""
    keys, group_ids = negatives.keys.unique(return_inverse=True)
    losses = (1 + score_examples(model, negatives)).clamp(min=0)
    position_losses = losses.new_zeros(len(keys)).scatter_reduce_(0, group_ids, losses, "amax")
    positive_loss = positive_weight * compute_positive_loss(model, positives)
    regularizer, _ = _compute_regularizer(model.weights.double(), model.deformation_columns)
    return Objective(float(regularizer + C * positive_loss), float(C * position_losses.sum()))


def _gather_rows(vectors: Tensor, indices: Tensor, out: Tensor) -> None:
    for chunk in iter_chunks(len(indices), vectors.shape[1], vectors.device):
        out[chunk] = vectors.index_select(0, indices[chunk])


class _WorkingSetProblem:
    """The smoothed objective on the positives and the negatives in `working_set` (bool [N]).

    Its variables [K, D + 1] are the weights and the offset, reparameterized to be well scaled
    and unconstrained: a quadratic cost is `_MIN_QUADRATIC_COST + (x / 2)^2`, and a linear cost
    is `x / 4`.
    """

    def __init__(
        self,
        model: LatentLinearModel,
        positives: Examples,
        negatives: NegativeExamples,
        working_set: Tensor,
        C: float,
        positive_weight: float,
    ) -> None:
        self.model = model
        self.matrices = []  # each pair's examples, positives first
        targets, keys = [], []
        for pair in range(model.pair_count):
            (positive_rows,) = (positives.pair_index == pair).nonzero(as_tuple=True)
            (negative_rows,) = (working_set & (negatives.pair_index == pair)).nonzero(as_tuple=True)
            row_count = len(positive_rows) + len(negative_rows)
            matrix = model.weights.new_empty(row_count, model.weights.shape[1])
            _gather_rows(positives.vectors, positive_rows, matrix[: len(positive_rows)])
            _gather_rows(negatives.vectors, negative_rows, matrix[len(positive_rows) :])
            self.matrices.append(matrix)
            targets += [torch.ones_like(positive_rows), -torch.ones_like(negative_rows)]
            # Keys below 0 put each positive in a separate group.
            keys += [-1 - positive_rows, negatives.keys[negative_rows]]
        self.targets = torch.cat(targets).double()
        self.group_ids = torch.cat(keys).unique(return_inverse=True)[1]
        self.costs = torch.where(self.targets > 0, C * positive_weight, C).double()

        # Offsets are unregularized, so centering improves conditioning and keeps the optimum.
        self.means = torch.stack([matrix.mean(0).nan_to_num() for matrix in self.matrices])
        for matrix, mean in zip(self.matrices, self.means, strict=True):
            matrix -= mean
        columns = model.deformation_columns
        self.quadratic_columns = slice(columns.start, columns.stop, 2)
        self.linear_columns = slice(columns.start + 1, columns.stop, 2)

    def get_initial_variables(self) -> Tensor:
        offsets = self.model.offsets + (self.model.weights * self.means).sum(1)
        variables = torch.cat([self.model.weights, offsets[:, None]], 1).double()
        excess_costs = variables[:, self.quadratic_columns] - _MIN_QUADRATIC_COST
        variables[:, self.quadratic_columns] = 2 * excess_costs.clamp(min=1e-4).sqrt()
        variables[:, self.linear_columns] *= 4
        return variables

    def _compute_weights(self, variables: Tensor) -> Tensor:
        weights = variables[:, :-1].clone()
        excess_costs = (variables[:, self.quadratic_columns] / 2) ** 2
        weights[:, self.quadratic_columns] = _MIN_QUADRATIC_COST + excess_costs
        weights[:, self.linear_columns] /= 4
        return weights

    def make_model(self, variables: Tensor) -> LatentLinearModel:
        weights = self._compute_weights(variables)
        offsets = variables[:, -1] - (weights * self.means).sum(1)
        return replace(self.model, weights=weights.float(), offsets=offsets.float())

    def _compute_loss(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the smoothed hinge loss and its gradient with respect to `scores`."""
        violations = (1 + _SMOOTHING_WIDTH / 2 - self.targets * scores).clamp(min=0)
        # Only a group's largest violation counts, and ties split its weight equally.
        weights = is_group_maximum(violations, self.group_ids).double()
        tie_counts = torch.zeros_like(weights).index_add_(0, self.group_ids, weights)
        weights /= tie_counts[self.group_ids]
        slopes = (violations / _SMOOTHING_WIDTH).clamp(max=1)
        weighted_slopes = self.costs * weights * slopes
        loss = (weighted_slopes * (violations - slopes * _SMOOTHING_WIDTH / 2)).sum()
        return loss, -self.targets * weighted_slopes

    def evaluate_objective(self, variables: Tensor) -> Tensor:
        """Return the objective at `variables`, and set `variables.grad`."""
        weights = self._compute_weights(variables)
        pairs = zip(self.matrices, weights.float(), variables[:, -1], strict=True)
        scores = torch.cat([(matrix @ row).double() + offset for matrix, row, offset in pairs])
        loss, score_gradient = self._compute_loss(scores)
        regularizer, gradient = _compute_regularizer(weights, self.model.deformation_columns)

        score_gradients = score_gradient.split([len(matrix) for matrix in self.matrices])
        for pair, matrix in enumerate(self.matrices):
            _accumulate_rows(matrix, score_gradients[pair], out=gradient[pair])
        gradient[:, self.quadratic_columns] *= variables[:, self.quadratic_columns] / 2
        gradient[:, self.linear_columns] /= 4
        offset_gradient = torch.stack([values.sum() for values in score_gradients])
        variables.grad = torch.cat([gradient, offset_gradient[:, None]], 1)
        return regularizer + loss


def _accumulate_rows(matrix: Tensor, coefficients: Tensor, out: Tensor) -> None:
    """Add `coefficients @ matrix` to `out`, reading only the rows with a nonzero coefficient."""
    rows = coefficients.nonzero()[:, 0]
    if not len(rows):
        return
    padding = -len(rows) % _GRADIENT_SHARDS
    indices = torch.cat([rows, rows[:1].expand(padding)]).view(_GRADIENT_SHARDS, -1)
    weights = F.pad(coefficients[rows], (0, padding)).view(_GRADIENT_SHARDS, -1)
    out += gather_weighted_sum(matrix, 0, indices, weights).sum(0)


def _minimize_objective(
    problem: _WorkingSetProblem, tolerance: float
) -> tuple[LatentLinearModel, float, bool]:
    """Run L-BFGS. Return the model, the objective before the last call, and convergence."""
    variables = problem.get_initial_variables()
    optimizer = torch.optim.LBFGS(
        [variables], max_iter=10, max_eval=25, history_size=30, line_search_fn="strong_wolfe"
    )
    for _ in range(_MAX_OPTIMIZER_CALLS):
        objective = float(optimizer.step(lambda: problem.evaluate_objective(variables)))
        decrease = objective - float(problem.evaluate_objective(variables))
        if converged := decrease < tolerance * objective:
            break
    return problem.make_model(variables), objective, converged


@full_precision
def solve(
    model: LatentLinearModel,
    positives: Examples,
    negatives: NegativeExamples,
    C: float,
    positive_weight: float,
    tolerance: float = 1e-3,
) -> LatentLinearModel:
    """Minimize the objective by L-BFGS on a working set of the negatives near the margin.

    The working set is rebuilt until the negatives outside it have a negligible loss.

    Args:
        model: The starting point.
        positives: The positives, with their latent values fixed.
        negatives: The cached negatives.
        C: The weight of the hinge loss.
        positive_weight: The weight of a positive relative to a negative.
        tolerance: The relative decrease over 10 iterations below which L-BFGS stops.

    Returns:
        `model` with the optimized weights and offsets.
    """
    scores = score_examples(model, negatives)
    for _ in range(_MAX_WORKING_SETS):
        working_set = scores > WORKING_SET_SCORE_THRESHOLD
        problem = _WorkingSetProblem(model, positives, negatives, working_set, C, positive_weight)
        model, objective, converged = _minimize_objective(problem, tolerance)
        del problem  # otherwise two problems would be in memory at once
        scores = score_examples(model, negatives)
        excluded_loss = C * float((scores[~working_set] + 1).clamp(min=0).sum())
        if converged and excluded_loss < tolerance * objective:
            break
    return model
