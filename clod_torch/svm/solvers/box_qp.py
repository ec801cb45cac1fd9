"""The quadratic program (QP) that the dual solver solves on each working set."""

from typing import NamedTuple

from torch import Tensor


class BoxQP(NamedTuple):
    """P convex QPs in Q variables, each with box constraints and one equality constraint.

    With `d = t - start`, each minimizes `d @ hessian @ d / 2 + gradient @ d` over t in [0, 1]^Q,
    subject to `constraint_normal @ t == constraint_value`. All tensors are float64.

    Attributes:
        hessian: Tensor [P, Q, Q], positive semidefinite.
        start: Tensor [P, Q].
        gradient: Tensor [P, Q], the objective's gradient at `start`.
        constraint_normal: Tensor [P, Q], non-negative.
        constraint_value: Tensor [P, 1].
    """

    hessian: Tensor
    start: Tensor
    gradient: Tensor
    constraint_normal: Tensor
    constraint_value: Tensor

    def apply_hessian(self, vectors: Tensor) -> Tensor:
        """Return each Hessian's product with its row of `vectors` [P, Q]."""
        return (vectors[:, None] @ self.hessian)[:, 0]
