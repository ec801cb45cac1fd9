"""An accelerated projected-gradient method for a batch of box-constrained QPs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.svm.solvers.box_qp import BoxQP


def solve_by_accelerated_gradient(qp: BoxQP, iterations: int = 10) -> Tensor:
    """Approximate the minimizers with diagonally preconditioned Nesterov steps.

    The default number of steps costs a tenth of `solve_by_interior_point`, and is nearly as
    accurate if the Hessian is close to diagonal.

    Args:
        qp: P problems in Q variables.
        iterations: The number of steps.

    Returns:
        Tensor [P, Q], a feasible point of each problem.
    """
    # The diagonal matrix of the rows' L1 norms is an upper bound on the Hessian.
    curvature = torch.linalg.vector_norm(qp.hessian, 1, dim=2) + 1e-6
    direction = (qp.constraint_normal / curvature).where(qp.constraint_normal > 0, 1)
    iterate = extrapolated = qp.start
    gradient = qp.gradient
    for iteration in range(iterations):
        if iteration:
            gradient = qp.gradient + qp.apply_hessian(extrapolated - qp.start)
        previous = iterate
        iterate = _project_onto_constraints(extrapolated - gradient / curvature, direction, qp)
        extrapolated = previous.lerp(iterate, 1 + iteration / (iteration + 3))
    return iterate


def _project_onto_constraints(point: Tensor, direction: Tensor, qp: BoxQP) -> Tensor:
    """Return `(point - multiplier * direction).clamp(0, 1)` that satisfies the equality constraint.

    The constraint's left side is piecewise linear and non-increasing in the multiplier, with a
    breakpoint wherever a variable leaves 1 or reaches 0.
    """
    breakpoints, order = (torch.cat([point - 1, point], 1) / direction.repeat(1, 2)).sort(1)
    slope_changes = qp.constraint_normal * direction
    slopes = torch.cat([slope_changes, -slope_changes], 1).gather(1, order).cumsum(1)
    decreases = F.pad((slopes[:, :-1] * breakpoints.diff()).cumsum(1), (1, 0))

    required_decrease = qp.constraint_normal.sum(1, keepdim=True) - qp.constraint_value
    segment = (torch.searchsorted(decreases, required_decrease) - 1).clamp(min=0)
    remainder = required_decrease - decreases.gather(1, segment)
    offset = remainder / slopes.gather(1, segment).clamp(min=1e-300)
    multiplier = breakpoints.gather(1, segment) + offset
    return (point - multiplier * direction).clamp(0, 1)
