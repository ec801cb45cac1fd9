"""A working-set solver for several SVM duals that share one kernel.

With coefficients b_i = y_i alpha_i, each problem maximizes `y @ b - b @ K @ b / 2` subject to
`sum(b) = 0` and `0 <= y_i b_i <= C_i`. A step selects the examples that most violate the
optimality conditions, and solves the QP restricted to them. The duality gap bounds the
objective's distance from its optimum.
"""

import torch
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.svm.kernels import Kernel
from clod_torch.svm.solvers.accelerated_gradient import solve_by_accelerated_gradient
from clod_torch.svm.solvers.box_qp import BoxQP
from clod_torch.svm.solvers.interior_point import solve_by_interior_point

_INITIAL_WORKING_SET_SIZE = 192
_MAX_WORKING_SET_SIZE = 3072
# A sweep is as many coefficient updates as there are support vectors, plus one working set.
_MAX_FIRST_ORDER_SWEEPS = 20
_MAX_SWEEPS_PER_SIZE = 6


class DualSolver:
    """Solves P problems on the same N examples.

    Args:
        kernel: The examples' kernel matrix K.
        signs: Tensor [P, N] of +1 and -1.
        costs: Tensor [P, N], each example's C. 0 excludes the example.
        first_order: Whether to solve the working sets approximately, by accelerated gradient
            steps, until progress stalls. Otherwise an interior-point method solves them exactly.

    Attributes:
        coefficients: Tensor [P, N], the dual variables multiplied by `signs`.
        outputs: Tensor [P, N], `coefficients @ K`: the decision values without the bias.
        bias: Tensor [P], the optimal bias for `outputs`.
        objective: Tensor [P], the primal objective.
        gap: Tensor [P], the relative duality gap.
        iterations: The number of calls to `step`.
    """

    def __init__(
        self, kernel: Kernel, signs: Tensor, costs: Tensor, *, first_order: bool = False
    ) -> None:
        problem_count, example_count = costs.shape
        self.kernel = kernel
        self.signs = signs.double()
        self.costs = costs.double()
        self.first_order = first_order
        self.lower_bounds = (self.signs * self.costs).clamp(max=0)
        self.coefficients = torch.zeros_like(self.costs)
        self.bias, self.objective, self.gap = self.costs.new_zeros(3, problem_count)
        self.working_set_size = min(example_count, _INITIAL_WORKING_SET_SIZE)
        self.iterations = 0
        self._update_count = 0  # coefficient updates since the last change of strategy
        self.set_outputs(torch.zeros_like(self.costs))

    def set_outputs(self, outputs: Tensor) -> None:
        """Replace `outputs` [P, N], which accumulate the errors of an approximate kernel."""
        self.outputs = outputs.double().contiguous()
        self._update_duality_gap(torch.arange(len(outputs), device=outputs.device))

    def step(self, problem_indices: Tensor) -> None:
        """Optimize one working set for each problem in `problem_indices`."""
        numel_per_problem = 2 * self.working_set_size**2
        for chunk in iter_chunks(len(problem_indices), numel_per_problem, problem_indices.device):
            self._optimize_working_set(problem_indices[chunk])
            self._update_duality_gap(problem_indices[chunk])
        self.iterations += 1
        self._adapt_strategy(problem_indices)

    def _adapt_strategy(self, problem_indices: Tensor) -> None:
        """After several sweeps without convergence, switch to exact steps, then to larger ones."""
        size = self.working_set_size
        self._update_count += size
        sweep_length = int(self.coefficients[problem_indices].count_nonzero(1).max()) + size
        max_sweeps = _MAX_FIRST_ORDER_SWEEPS if self.first_order else _MAX_SWEEPS_PER_SIZE
        if self._update_count <= max_sweeps * sweep_length:
            return
        self._update_count = 0
        if self.first_order:
            self.first_order = False
        elif size < _MAX_WORKING_SET_SIZE:
            self.working_set_size = min(2 * size, self.costs.shape[1])

    def _select_working_set(self, problem_indices: Tensor) -> Tensor:
        """Return distinct example indices [len(problem_indices), working_set_size]."""
        size = self.working_set_size
        bias = self.bias[problem_indices, None]
        residuals = self.signs[problem_indices] - self.outputs[problem_indices] - bias
        lower_slacks = self.coefficients[problem_indices] - self.lower_bounds[problem_indices]
        upper_slacks = self.costs[problem_indices] - lower_slacks
        increase_priority = residuals.where(upper_slacks > 0, -1e30)
        decrease_priority = (-residuals).where(lower_slacks > 0, -1e30)

        # Up to a quarter are the free variables farthest from a bound, which prevents zigzagging.
        bound_distances = upper_slacks.minimum(lower_slacks) / residuals.abs().add_(1e-9)
        free_variables = bound_distances.topk(size // 4)
        boost = free_variables.values.sign() * 1e20
        increase_priority.scatter_add_(1, free_variables.indices, boost)

        increase_count = size * 5 // 8
        increase_indices = increase_priority.topk(increase_count).indices
        decrease_priority.scatter_(1, increase_indices, -torch.inf)
        decrease_indices = decrease_priority.topk(size - increase_count).indices
        return torch.cat([increase_indices, decrease_indices], 1)

    def _optimize_working_set(self, problem_indices: Tensor) -> None:
        working_set = self._select_working_set(problem_indices)
        rows = problem_indices[:, None]
        costs = self.costs[rows, working_set]
        lower_bounds = self.lower_bounds[rows, working_set]
        old_coefficients = self.coefficients[rows, working_set]

        qp = self._make_subproblem(
            problem_indices, working_set, costs, old_coefficients - lower_bounds
        )
        if self.first_order:
            solution = solve_by_accelerated_gradient(qp)
        else:
            solution = solve_by_interior_point(qp, damping=self.kernel.relative_error)

        new_coefficients = lower_bounds + costs * solution
        self.coefficients[rows, working_set] = new_coefficients
        self.outputs[problem_indices] += self.kernel.combine_rows(
            working_set, new_coefficients - old_coefficients
        )

    def _make_subproblem(
        self, problem_indices: Tensor, working_set: Tensor, costs: Tensor, lower_slacks: Tensor
    ) -> BoxQP:
        """Restrict the duals to `working_set`, with each coefficient's range scaled to [0, 1]."""
        rows = problem_indices[:, None]
        max_cost = costs.amax(1, keepdim=True)
        relative_costs = costs / max_cost
        decisions = self.outputs[rows, working_set] + self.bias[rows]
        # Subtracting this residual of `sum(b) = 0` stops rounding errors from accumulating.
        equality_residual = self.coefficients[problem_indices].sum(1, keepdim=True)
        return BoxQP(
            hessian=self.kernel.compute_submatrices(working_set, costs / max_cost.sqrt()),
            start=lower_slacks / costs.clamp(min=1e-300),
            gradient=relative_costs * (decisions - self.signs[rows, working_set]),
            constraint_normal=relative_costs,
            constraint_value=(lower_slacks.sum(1, keepdim=True) - equality_residual) / max_cost,
        )

    def _update_duality_gap(self, problem_indices: Tensor) -> None:
        signs = self.signs[problem_indices]
        costs = self.costs[problem_indices]
        outputs = self.outputs[problem_indices]
        coefficients = self.coefficients[problem_indices]

        bias = _compute_optimal_bias(outputs, signs, costs)
        hinge_loss = (costs * (1 - signs * (outputs + bias[:, None])).clamp(min=0)).sum(1)
        regularizer = (coefficients * outputs).sum(1) / 2
        objective = regularizer + hinge_loss
        dual_objective = (coefficients * signs).sum(1) - regularizer

        self.bias[problem_indices] = bias
        self.objective[problem_indices] = objective
        self.gap[problem_indices] = (objective - dual_objective) / objective.clamp(min=1e-300)


def _compute_optimal_bias(outputs: Tensor, signs: Tensor, costs: Tensor) -> Tensor:
    """Return the bias [P] that minimizes the hinge loss: a weighted quantile of the residuals.

    Where the minimizers form an interval, it is the midpoint.
    """
    is_included = costs > 0
    residuals, order = (signs - outputs).where(is_included, torch.inf).sort(1)
    cumulative_costs = costs.gather(1, order).cumsum(1)
    positive_cost = (costs * (signs > 0)).sum(1, keepdim=True)
    quantiles = positive_cost * costs.new_tensor([1 - 1e-9, 1 + 1e-9])
    last_index = (is_included.sum(1, keepdim=True) - 1).clamp(min=0)
    endpoint_indices = torch.searchsorted(cumulative_costs, quantiles).minimum(last_index)
    return residuals.gather(1, endpoint_indices).mean(1).nan_to_num(posinf=0)
