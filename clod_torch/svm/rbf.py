"""The SVM with a radial basis function (RBF) kernel."""

from collections.abc import Generator

import torch
from torch import Tensor

from clod_torch.ops.numerics import full_precision
from clod_torch.structures import Metrics
from clod_torch.svm.base import SVM, BinaryProblems, Solver, check_positive
from clod_torch.svm.kernels import (
    Kernel,
    PrecomputedKernel,
    RBFKernel,
    compute_rbf_expansion,
    compute_rbf_kernel,
)
from clod_torch.svm.solvers.dual import DualSolver

_MAX_PRECOMPUTED_ROWS = 12_000


class RBFSVM(SVM):
    """An SVM with the kernel `exp(-gamma |u - v|^2)`.

    `SVM` describes its objective, its other parameters and `fit`.

    Args:
        gamma: The kernel coefficient. None means `1 / (D * x.var())`, as in scikit-learn.

    Attributes:
        support: Tensor [S, D], the support vectors of all problems.
        coefficients: Tensor [S] or [S, K], the dual variables multiplied by their labels' signs.
        bias: Tensor [] or [K].
        fitted_gamma: Tensor [], the kernel coefficient that the fit used.
    """

    support: Tensor
    coefficients: Tensor
    fitted_gamma: Tensor

    def __init__(
        self, *, C: float = 1.0, gamma: float | None = None, tol: float = 1e-4, max_iter: int = 5000
    ) -> None:
        super().__init__(C=C, tol=tol, max_iter=max_iter)
        if gamma is not None:
            check_positive("gamma", gamma)
        self.gamma = gamma
        self.register_empty_buffers("support", "coefficients", "fitted_gamma")

    @full_precision
    def forward(self, x: Tensor) -> Tensor:
        """Compute decision values.

        Args:
            x: Tensor [..., D].

        Returns:
            Tensor [...], or [..., K] for K problems.
        """
        rows = self._prepare_input(x, self.support).reshape(-1, x.shape[-1])
        center = self.support.mean(0).nan_to_num()  # there may be no support vectors
        outputs = compute_rbf_expansion(
            rows - center, self.support - center, self.coefficients, float(self.fitted_gamma)
        )
        return (outputs + self.bias).view(x.shape[:-1] + self.bias.shape)

    def _solve_problems(
        self, x: Tensor, problems: BinaryProblems
    ) -> Generator[Metrics, None, Solver]:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        gamma = self.gamma or compute_default_gamma(x.shape[1], float(x.var(correction=0)))
        self.fitted_gamma = x.new_tensor(gamma)
        yield {"gamma": gamma}

        kernel = _make_kernel(x - x.mean(0), gamma, problem_count=len(problems.signs))
        solver = DualSolver(kernel, problems.signs, problems.costs)
        yield from self._run_solver(solver, self.tol)

        is_support = solver.coefficients.ne(0).any(0)
        coefficients = solver.coefficients.T.reshape(len(x), *problems.output_shape)
        self.support = x[is_support]
        self.coefficients = coefficients[is_support].to(x.dtype)
        self.bias = solver.bias.to(x.dtype).view(problems.output_shape)
        return solver


def compute_default_gamma(feature_count: int, variance: float) -> float:
    """Return `1 / (feature_count * variance)`, or 1 if `variance` is 0."""
    return 1 / (feature_count * variance or 1)


def _make_kernel(x: Tensor, gamma: float, problem_count: int) -> Kernel:
    """Precompute the kernel matrix if several problems share it and it fits in memory."""
    if problem_count > 1 and len(x) <= _MAX_PRECOMPUTED_ROWS:
        return PrecomputedKernel(compute_rbf_kernel(x, x, gamma))
    return RBFKernel(x, gamma)
