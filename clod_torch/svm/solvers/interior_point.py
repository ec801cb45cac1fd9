"""An interior-point method for a batch of box-constrained QPs."""

from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.svm.solvers.box_qp import BoxQP

STEP_FRACTION = 0.995  # of the distance to the boundary
_MAX_ITERATIONS = 100


class _NewtonStep(NamedTuple):
    slacks: Tensor  # [2, P, Q]
    duals: Tensor  # [2, P, Q]
    multiplier: Tensor  # [P, 1], of the equality constraint
    max_length: Tensor  # [P, 1]


def solve_by_interior_point(qp: BoxQP, damping: float) -> Tensor:
    """Find the minimizers by Mehrotra's predictor-corrector method.

    Args:
        qp: P problems in Q variables.
        damping: The value added to each Hessian's diagonal, relative to its largest entry.

    Returns:
        Tensor [P, Q]. A variable at an active bound is exactly 0 or 1.
    """
    solver = _InteriorPointSolver(qp, damping)
    for _ in range(_MAX_ITERATIONS):
        complementarity = (solver.slacks * solver.duals).mean((0, 2))[:, None]
        if (complementarity < 2 * solver.min_complementarity).all():
            break
        solver.step(complementarity)
    return solver.round_to_active_bounds()


def compute_max_step_length(
    slacks: Tensor, slack_step: Tensor, duals: Tensor, dual_step: Tensor
) -> Tensor:
    """Return the largest length [P, 1] up to 1 that keeps `slacks` and `duals` non-negative.

    All arguments are tensors [2, P, Q].
    """
    min_ratio = (slack_step / slacks).minimum(dual_step / duals).amin((0, 2))
    return -1 / min_ratio.clamp(max=-1)[:, None]


class _InteriorPointSolver:
    """In `slacks` and `duals` [2, P, Q], index 0 is the bound t >= 0, and index 1 is t <= 1."""

    def __init__(self, qp: BoxQP, damping: float) -> None:
        self.qp = qp
        self.diagonal = qp.hessian.diagonal(dim1=1, dim2=2).clone()
        max_diagonal = self.diagonal.amax(1, keepdim=True)
        self.ridge = damping * max_diagonal
        self.hessian_scale = max_diagonal.clamp(min=1)
        self.min_complementarity = 1e-12 / self.hessian_scale
        self.bound_signs = qp.gradient.new_tensor([1, -1])[:, None, None]

        self.slacks = qp.gradient.new_full((2, *qp.gradient.shape), 0.5)
        displacement = 0.5 - qp.start
        self.gradient = qp.gradient + qp.apply_hessian(displacement) + self.ridge * displacement
        mean_magnitude = self.gradient.abs().mean(1, keepdim=True)
        self.duals = (self.bound_signs * self.gradient).clamp(min=0) + 0.1 * mean_magnitude + 1e-3

    def step(self, complementarity: Tensor) -> None:
        """Update the problems whose mean `complementarity` [P, 1] is above the minimum."""
        step = self._compute_newton_step(complementarity)
        is_unsolved = complementarity >= 2 * self.min_complementarity
        length = STEP_FRACTION * step.max_length * is_unsolved
        self.slacks += length * step.slacks
        self.duals += length * step.duals
        self.gradient += length * (
            step.multiplier * self.qp.constraint_normal
            + self.qp.apply_hessian(step.slacks[0])
            + self.ridge * step.slacks[0]
        )

    def round_to_active_bounds(self) -> Tensor:
        is_active = self.slacks * self.hessian_scale < 1e-2 * self.duals
        return self.slacks[0].masked_fill(is_active[0], 0).masked_fill(is_active[1], 1)

    def _compute_newton_step(self, complementarity: Tensor) -> _NewtonStep:
        slacks, duals, normal = self.slacks, self.duals, self.qp.constraint_normal
        factor = self._factorize_newton_matrix()
        right_sides = torch.stack([normal, -self.gradient], 2)
        normal_direction, affine_direction = _solve_cholesky(factor, right_sides).unbind(2)
        primal_residual = self.qp.constraint_value - (normal * slacks[0]).sum(1, keepdim=True)

        def constrain_direction(direction: Tensor, targets: Tensor) -> _NewtonStep:
            violation = (normal * direction).sum(1, keepdim=True) - primal_residual
            multiplier = violation / (normal * normal_direction).sum(1, keepdim=True)
            slack_step = self.bound_signs * (direction - multiplier * normal_direction)
            dual_step = (targets - duals * slack_step) / slacks - duals
            max_length = compute_max_step_length(slacks, slack_step, duals, dual_step)
            return _NewtonStep(slack_step, dual_step, multiplier, max_length)

        predictor = constrain_direction(affine_direction, torch.zeros_like(duals))
        affine_slacks = slacks + predictor.max_length * predictor.slacks
        affine_duals = duals + predictor.max_length * predictor.duals
        affine_gap = (affine_slacks * affine_duals).mean((0, 2))[:, None]

        barrier = (affine_gap**3 / complementarity**2).maximum(self.min_complementarity)
        targets = barrier - predictor.slacks * predictor.duals
        right_side = (self.bound_signs * targets / slacks).sum(0)
        correction = _solve_cholesky(factor, right_side[..., None])[..., 0]
        return constrain_direction(affine_direction + correction, targets)

    def _factorize_newton_matrix(self) -> Tensor:
        """Return the Cholesky factors. The Hessian is modified in place and then restored."""
        diagonal = self.qp.hessian.diagonal(dim1=1, dim2=2)
        diagonal.add_(self.ridge + (self.duals / self.slacks).sum(0))
        factor = torch.linalg.cholesky_ex(self.qp.hessian.mT).L
        diagonal.copy_(self.diagonal)
        return factor


def _solve_cholesky(factor: Tensor, right_sides: Tensor) -> Tensor:
    intermediate = torch.linalg.solve_triangular(factor, right_sides, upper=False)
    return torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)
