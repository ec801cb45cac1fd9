"""A primal-dual interior-point solver for linear SVMs with few features.

The weights are explicit variables, not sums over the examples, so convergence does not depend on
the features' scales. Each step solves one (D + 1) x (D + 1) system for each problem.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.svm.solvers.interior_point import STEP_FRACTION, compute_max_step_length

_MIN_COMPLEMENTARITY = 1e-30


class _NewtonStep(NamedTuple):
    solution: Tensor  # [P, D + 1]
    slacks: Tensor  # [2, P, N]
    duals: Tensor  # [2, P, N]
    max_length: Tensor  # [P, 1]


class PrimalSolver:
    """Solves P problems on the same examples, by Mehrotra's predictor-corrector method.

    Args:
        x: Tensor [N, D].
        signs: Tensor [P, N] of +1 and -1.
        costs: Tensor [P, N], each example's C. 0 excludes the example.

    Attributes:
        solution: Tensor [P, D + 1], the weights and then the bias, for `x - mean`.
        mean: Tensor [D], the column means of `x`.
        objective: Tensor [P], the primal objective.
        gap: Tensor [P], the relative duality gap.
        iterations: The number of calls to `step`.
    """

    def __init__(self, x: Tensor, signs: Tensor, costs: Tensor) -> None:
        self.mean = x.mean(0, dtype=torch.float64)
        self.design = F.pad(x - self.mean, (0, 1), value=1)
        self.signs = signs.double()
        self.costs = costs.double()
        self.iterations = 0
        self.penalty = F.pad(torch.ones_like(self.mean), (0, 1))  # the bias is not penalized
        self.solution = self.design.new_zeros(len(signs), x.shape[1] + 1)
        # Index 0 is the margin constraint, and index 1 the constraint that the loss is at least 0.
        # The dual variables are fractions of the example's cost, and sum to 1.
        self.slacks = self.design.new_ones(2, *signs.shape)
        self.duals = self.slacks / 2

        # A problem with one class is already solved: a bias equal to its sign has no loss.
        has_positives = ((signs > 0) & (costs > 0)).any(1)
        has_negatives = ((signs < 0) & (costs > 0)).any(1)
        self.solution[:, -1] = has_positives.double() - has_negatives.double()
        self.gap = (has_positives & has_negatives).double()
        self.objective = self.gap * self.costs.sum(1)

    def step(self, problem_indices: Tensor) -> None:
        """Take one Newton step for each problem in `problem_indices`."""
        for chunk in iter_chunks(len(problem_indices), self.design.numel(), problem_indices.device):
            self._take_newton_step(problem_indices[chunk])
            self._update_duality_gap(problem_indices[chunk])
        self.iterations += 1

    def _take_newton_step(self, problem_indices: Tensor) -> None:
        step = self._compute_newton_step(problem_indices)
        length = STEP_FRACTION * step.max_length
        # At the precision limit of float64 a step is not finite, and the iterate is kept.
        self.solution[problem_indices] += (length * step.solution).nan_to_num(0, 0, 0)
        self.slacks[:, problem_indices] += (length * step.slacks).nan_to_num(0, 0, 0)
        self.duals[:, problem_indices] += (length * step.duals).nan_to_num(0, 0, 0)

    def _compute_newton_step(self, problem_indices: Tensor) -> _NewtonStep:
        signs = self.signs[problem_indices]
        costs = self.costs[problem_indices]
        solution = self.solution[problem_indices]
        slacks = self.slacks[:, problem_indices]
        duals = self.duals[:, problem_indices]

        curvature = 1 / (slacks / duals).sum(0)
        factors = self._factorize_normal_equations(costs * curvature)
        margin_violation = 1 - signs * (solution @ self.design.T)
        constraint_signs = slacks.new_tensor([1, -1])[:, None, None]

        def solve_newton_system(targets: Tensor) -> _NewtonStep:
            residual = margin_violation + (constraint_signs * targets / duals).sum(0)
            right_side = (costs * signs * (duals[0] + curvature * residual)) @ self.design
            right_side -= self.penalty * solution
            solution_step = torch.cholesky_solve(right_side[..., None], factors)[..., 0]
            margin_step = signs * (solution_step @ self.design.T)
            dual_step = constraint_signs * curvature * (residual - margin_step)
            slack_step = (targets - slacks * dual_step) / duals - slacks
            max_length = compute_max_step_length(slacks, slack_step, duals, dual_step)
            return _NewtonStep(solution_step, slack_step, dual_step, max_length)

        predictor = solve_newton_system(torch.zeros_like(slacks))
        affine_slacks = slacks + predictor.max_length * predictor.slacks
        affine_duals = duals + predictor.max_length * predictor.duals
        affine_gap = _compute_complementarity(affine_slacks, affine_duals, costs)
        complementarity = _compute_complementarity(slacks, duals, costs)
        barrier = (affine_gap**3 / complementarity**2).clamp(min=_MIN_COMPLEMENTARITY)
        return solve_newton_system(barrier - predictor.slacks * predictor.duals)

    def _factorize_normal_equations(self, example_weights: Tensor) -> Tensor:
        """Return the Cholesky factors [P, D + 1, D + 1] for `example_weights` [P, N]."""
        matrices = self.penalty.diag().repeat(len(example_weights), 1, 1)
        for chunk in iter_chunks(len(self.design), self.design.shape[1], self.design.device):
            block = self.design[chunk]
            matrices += (block.T * example_weights[:, None, chunk]) @ block
        matrices.diagonal(dim1=1, dim2=2).mul_(1 + 1e-14)  # collinear features are allowed
        return torch.linalg.cholesky_ex(matrices).L

    def _update_duality_gap(self, problem_indices: Tensor) -> None:
        signs = self.signs[problem_indices]
        costs = self.costs[problem_indices]
        solution = self.solution[problem_indices]
        losses = (1 - signs * (solution @ self.design.T)).clamp(min=0)
        objective = solution[:, :-1].square().sum(1) / 2 + (costs * losses).sum(1)

        # The dual objective is a lower bound only if both classes' variables have the same sum.
        alphas = costs * self.duals[0, problem_indices]
        positive_sum = (alphas * (signs > 0)).sum(1, keepdim=True)
        negative_sum = (alphas * (signs < 0)).sum(1, keepdim=True)
        alphas *= positive_sum.minimum(negative_sum) / positive_sum.where(signs > 0, negative_sum)
        dual_objective = alphas.sum(1) - ((alphas * signs) @ self.design).square().sum(1) / 2

        self.objective[problem_indices] = objective
        self.gap[problem_indices] = (objective - dual_objective) / objective


def _compute_complementarity(slacks: Tensor, duals: Tensor, costs: Tensor) -> Tensor:
    """Return the mean of `slacks * duals` [2, P, N], weighted by `costs`, as a tensor [P, 1]."""
    return (costs * slacks * duals).mean(0).sum(1, keepdim=True) / costs.sum(1, keepdim=True)
