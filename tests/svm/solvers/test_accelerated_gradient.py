import torch
from torch.testing import assert_close

from clod_torch.svm.solvers.accelerated_gradient import solve_by_accelerated_gradient
from clod_torch.svm.solvers.box_qp import BoxQP
from clod_torch.svm.solvers.interior_point import solve_by_interior_point


def test_iterates_are_feasible_and_converge_to_interior_point_solution():
    normal, start = torch.rand(2, 30, 20, dtype=torch.float64)
    normal[:, :3] = 0
    # Problems 0 and 1 are degenerate: no variable has a cost, or the feasible set has no interior.
    normal[0] = 0
    start[1] = 0
    factors = torch.randn(30, 20, 200, dtype=torch.float64) * normal[..., None] / 14
    qp = BoxQP(
        hessian=factors @ factors.mT,
        start=start,
        gradient=normal * torch.randn(30, 20),
        constraint_normal=normal,
        constraint_value=(normal * start).sum(1, keepdim=True),
    )
    approximate = solve_by_accelerated_gradient(qp)
    assert_close((normal * approximate).sum(1, keepdim=True), qp.constraint_value)
    assert approximate.min() >= 0
    assert approximate.max() <= 1

    actual = solve_by_accelerated_gradient(qp, iterations=500)
    expected = solve_by_interior_point(BoxQP(*(field[2:] for field in qp)), damping=0)
    assert_close(normal[2:] * actual[2:], normal[2:] * expected, atol=1e-4, rtol=0)
