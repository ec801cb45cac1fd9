"""The linear SVM, and its choice of solver by the shape of the data."""

from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from clod_torch.ops.numerics import compute_inner_products, full_precision, has_fast_int8_matmul
from clod_torch.structures import Metrics
from clod_torch.svm.base import SVM, BinaryProblems, Solver
from clod_torch.svm.gram import fill_gram_matrix, iter_centered_blocks
from clod_torch.svm.kernels import LinearKernel, PrecomputedKernel
from clod_torch.svm.solvers.dual import DualSolver
from clod_torch.svm.solvers.primal import PrimalSolver

_MAX_PRIMAL_FEATURES = 512
_MAX_GRAM_ROWS = 24_000  # exceeded only where the Gram matrix is at most twice the size of x
_MIN_HIGH_DIMENSIONAL_FEATURES = 4096  # from here, the Gram matrix is usually close to diagonal
_MIN_QUANTIZED_ROWS = 256
_MAX_QUANTIZED_PASSES = 4  # before the exact Gram matrix is computed


class LinearSVM(SVM):
    """A linear SVM. `SVM` describes its objective, its parameters and `fit`.

    With many features it solves the dual on the examples' Gram matrix and never copies `x`, which
    may then be half precision.

    Attributes:
        weight: Tensor [D] or [K, D].
        bias: Tensor [] or [K].
    """

    weight: Tensor

    def __init__(self, *, C: float = 1.0, tol: float = 1e-4, max_iter: int = 5000) -> None:
        super().__init__(C=C, tol=tol, max_iter=max_iter)
        self.register_empty_buffers("weight")

    @full_precision
    def forward(self, x: Tensor) -> Tensor:
        """Compute decision values.

        Args:
            x: Tensor [..., D].

        Returns:
            Tensor [...], or [..., K] for K problems.
        """
        return self._prepare_input(x, self.weight) @ self.weight.t() + self.bias

    def _solve_problems(
        self, x: Tensor, problems: BinaryProblems
    ) -> Generator[Metrics, None, Solver]:
        example_count, feature_count = x.shape
        if feature_count < example_count and feature_count <= _MAX_PRIMAL_FEATURES:
            return (yield from self._solve_primal(x, problems))
        # Both dual paths center x. The bias is unpenalized, so that only reduces rounding errors.
        if example_count > max(2 * feature_count, _MAX_GRAM_ROWS):
            return (yield from self._solve_matrix_free(x, problems))
        return (yield from self._solve_with_gram_matrix(x, problems))

    def _solve_primal(
        self, x: Tensor, problems: BinaryProblems
    ) -> Generator[Metrics, None, Solver]:
        solver = PrimalSolver(x, problems.signs, problems.costs)
        yield from self._run_solver(solver, self.tol)
        weights, biases = solver.solution[:, :-1], solver.solution[:, -1]
        self._set_hyperplanes(weights, biases - weights @ solver.mean, x, problems)
        return solver

    def _solve_matrix_free(
        self, x: Tensor, problems: BinaryProblems
    ) -> Generator[Metrics, None, Solver]:
        kernel = LinearKernel(x - x.mean(0, dtype=torch.float64))
        solver = DualSolver(kernel, problems.signs, problems.costs)
        yield from self._run_solver(solver, self.tol)
        self._recover_primal(solver, x, problems)
        return solver

    def _solve_with_gram_matrix(
        self, x: Tensor, problems: BinaryProblems
    ) -> Generator[Metrics, None, Solver]:
        example_count, feature_count = x.shape
        dtype = torch.promote_types(x.dtype, torch.float32)
        gram = x.new_empty(example_count, example_count, dtype=dtype)
        is_high_dimensional = feature_count >= _MIN_HIGH_DIMENSIONAL_FEATURES
        solver = DualSolver(
            PrecomputedKernel(gram), problems.signs, problems.costs, first_order=is_high_dimensional
        )
        if (
            is_high_dimensional
            and example_count >= _MIN_QUANTIZED_ROWS
            and dtype == torch.float32
            and has_fast_int8_matmul(x.device)
        ):
            yield from fill_gram_matrix(gram, x, quantize=True)
            yield from self._solve_quantized(solver, x, problems)
            if self._has_converged(solver):
                return solver
        yield from fill_gram_matrix(gram, x, quantize=False)
        yield from self._run_solver(solver, self.tol)
        self._recover_primal(solver, x, problems)
        return solver

    def _solve_quantized(
        self, solver: DualSolver, x: Tensor, problems: BinaryProblems
    ) -> Iterator[Metrics]:
        """Iterative refinement: solve on the int8 Gram matrix, then restore the exact outputs."""
        for _ in range(_MAX_QUANTIZED_PASSES):
            yield from self._run_solver(solver, self.tol / 2)
            self._recover_primal(solver, x, problems, recompute_outputs=True)
            if self._has_converged(solver):
                return

    def _recover_primal(
        self,
        solver: DualSolver,
        x: Tensor,
        problems: BinaryProblems,
        *,
        recompute_outputs: bool = False,
    ) -> None:
        """Set `weight` and `bias` from the dual variables.

        With `recompute_outputs`, the same pass over `x` gives the solver its exact outputs.
        """
        coefficients = solver.coefficients.float() if recompute_outputs else solver.coefficients
        weight_blocks = []
        centering_offset = torch.zeros_like(solver.bias)
        outputs = torch.zeros_like(coefficients)
        for block, mean in iter_centered_blocks(x, coefficients.dtype):
            weight_block = coefficients @ block
            weight_blocks.append(weight_block)
            centering_offset += weight_block @ mean
            if recompute_outputs:
                outputs += compute_inner_products(weight_block, block)
        if recompute_outputs:
            solver.set_outputs(outputs)
        weights = torch.cat(weight_blocks, 1)
        self._set_hyperplanes(weights, solver.bias - centering_offset, x, problems)

    def _set_hyperplanes(
        self, weights: Tensor, biases: Tensor, x: Tensor, problems: BinaryProblems
    ) -> None:
        """Store `weights` [K, D] and `biases` [K] in the dtype of `x`, or at least float32."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        self.weight = weights.to(dtype).reshape(*problems.output_shape, x.shape[1]).contiguous()
        self.bias = biases.to(dtype).reshape(problems.output_shape)
