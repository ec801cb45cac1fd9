"""The SVMs' base class: input validation, label encoding and the solver loop."""

import math
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.fitted import FittedModule
from clod_torch.ops.numerics import full_precision
from clod_torch.structures import Metrics
from clod_torch.svm.solvers.dual import DualSolver
from clod_torch.svm.solvers.primal import PrimalSolver

type Solver = DualSolver | PrimalSolver


class SolverReport(NamedTuple):
    """The solver's final state, for K binary problems.

    Attributes:
        converged: Whether every problem's `gap` is at most `tol`.
        iterations: The number of solver steps.
        objective: Tensor [K], the primal objective.
        gap: Tensor [K], the duality gap relative to `objective`.
    """

    converged: bool
    iterations: int
    objective: Tensor
    gap: Tensor


class BinaryProblems(NamedTuple):
    """K binary classification problems on the same N examples.

    Attributes:
        signs: Tensor [K, N] of +1 and -1.
        costs: Float64 tensor [K, N], each example's C. 0 excludes the example.
        output_shape: The shape of one example's decision values, [] or [K].
    """

    signs: Tensor
    costs: Tensor
    output_shape: torch.Size


class SVM(FittedModule):
    """Minimizes `|w|^2 / 2 + C * sum(sample_weight * hinge loss)`, with an unpenalized bias.

    Args:
        C: The weight of the hinge loss.
        tol: The relative duality gap at which the solver stops. It bounds the objective's relative
            distance from its minimum.
        max_iter: The maximum number of solver steps. Stopping there issues a warning.

    Attributes:
        bias: Tensor [] or [K].
        classes: The sorted labels that `predict` can return, after a fit on `y` [N]. After a fit
            on `y` [N, K] it is None, and absent from the state dict.
        report: The `SolverReport` of the last fit, or None.
    """

    bias: Tensor
    classes: Tensor | None

    def __init__(self, *, C: float = 1.0, tol: float = 1e-4, max_iter: int = 5000) -> None:
        super().__init__()
        for name, value in {"C": C, "tol": tol, "max_iter": max_iter}.items():
            check_positive(name, value)
        self.C = C
        self.tol = tol
        self.max_iter = max_iter
        self.report: SolverReport | None = None
        self.register_empty_buffers("bias")
        self.register_buffer("classes", None)

    def fit(self, x: Tensor, y: Tensor, sample_weight: Tensor | None = None) -> Self:
        """Fit the SVM on the device of `x`.

        Args:
            x: Tensor [N, D].
            y: Tensor [N] for one binary problem, or [N, K] for K of them; True or a positive value
                marks a positive example. Class indices [N] whose maximum exceeds 1 give
                `y.max() + 1` one-vs-rest problems.
            sample_weight: Tensor [N] or [N, K] that multiplies `C`. 0 excludes an example.

        Returns:
            This module. Its `report` says whether the solver converged.
        """
        deque(self.iter_fit(x, y, sample_weight), maxlen=0)
        return self

    @full_precision
    def iter_fit(
        self, x: Tensor, y: Tensor, sample_weight: Tensor | None = None
    ) -> Iterator[Metrics]:
        """Run `fit` with the same arguments, and yield metrics after each step."""
        _check_examples(x, y)
        y = y.to(x.device)
        problems = _make_problems(y, sample_weight, self.C)
        classes = _find_classes(y, problems) if y.ndim == 1 else None
        solver = yield from self._solve_problems(x, problems)
        self.classes = classes
        converged = self._has_converged(solver)
        if not converged:
            warnings.warn(
                f"the SVM stopped at max_iter={self.max_iter}, with a duality gap of "
                f"{solver.gap.max():.2g} above tol={self.tol}",
                stacklevel=1,
            )
        self.report = SolverReport(converged, solver.iterations, solver.objective, solver.gap)

    def predict(self, x: Tensor) -> Tensor:
        """Predict labels.

        Args:
            x: Tensor [..., D].

        Returns:
            After a fit on `y` [N], a tensor [...] with the values and dtype of `y`. Ties go to
            the smaller label. After a fit on `y` [N, K], a boolean tensor [..., K] that is True
            where the decision value is positive.
        """
        decisions = self(x)
        if self.classes is None:
            return decisions > 0
        if self.bias.ndim == 0:
            return self.classes[1].where(decisions > 0, self.classes[0])
        # An index with no examples has the constant decision value -1, which could be the maximum.
        return self.classes.take(decisions[..., self.classes.long()].argmax(-1))

    def _load_from_state_dict(  # type: ignore[override]
        self, state: dict[str, Tensor], prefix: str, *args: Any
    ) -> None:
        if prefix + "bias" in state:
            classes = state.get(prefix + "classes")
            self.classes = (
                None if classes is None else torch.empty_like(classes, device=self.device)
            )
        super()._load_from_state_dict(state, prefix, *args)

    def _solve_problems(
        self, x: Tensor, problems: BinaryProblems
    ) -> Generator[Metrics, None, Solver]:
        """Set the fitted buffers, and return the solver in its final state."""
        raise NotImplementedError

    def _has_converged(self, solver: Solver) -> bool:
        return bool((solver.gap <= self.tol).all())

    def _run_solver(self, solver: Solver, tol: float) -> Iterator[Metrics]:
        """Step the problems whose duality gap exceeds `tol`, up to `max_iter` steps in total."""
        while solver.iterations < self.max_iter:
            unsolved_indices = (solver.gap > tol).nonzero()[:, 0]
            if not len(unsolved_indices):
                return
            solver.step(unsolved_indices)
            yield {"objective": float(solver.objective.sum()), "gap": float(solver.gap.max())}

    def _prepare_input(self, x: Tensor, fitted_vectors: Tensor) -> Tensor:
        """Check `x` against `fitted_vectors` [..., D], and convert it to the module's dtype."""
        _check_tensor("x", x)
        if not self.bias.numel():
            raise ClodError(f"this {type(self).__name__} has not been fitted: call fit(x, y) first")
        if x.device != self.bias.device:
            raise ClodError(f"x is on device {x.device}, but the SVM is on {self.bias.device}")
        feature_count = fitted_vectors.shape[-1]
        if x.shape[-1:] != (feature_count,):
            raise ClodError(
                f"x has shape {list(x.shape)}, but the SVM was fitted on {feature_count} features"
            )
        return x.to(self.bias.dtype)


def check_positive(name: str, value: object) -> None:
    """Raise a `ClodError` unless the parameter `name` has a finite, positive scalar `value`."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not (isinstance(number, Real) and 0 < float(number) < math.inf):
        raise ClodError(f"{name} must be a finite positive number, not {value!r}")


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ClodError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_complex():
        raise ClodError(f"{name} must be dense and real, not {value.layout} and {value.dtype}")


def _check_examples(x: Tensor, y: Tensor) -> None:
    _check_tensor("x", x)
    _check_tensor("y", y)
    if x.ndim != 2 or not x.numel():
        raise ClodError(f"x must be a non-empty tensor [N, D], not {list(x.shape)}")
    if y.ndim not in (1, 2) or len(y) != len(x) or not y.numel():
        raise ClodError(f"y must be [N] or [N, K] with N={len(x)}, not {list(y.shape)}")
    # The extremes propagate NaN, and need no mask of the size of x.
    if not torch.stack(x.aminmax()).isfinite().all():
        raise ClodError("x contains NaN or infinity")
    if not y.isfinite().all():
        raise ClodError("y contains NaN or infinity")


def _make_problems(y: Tensor, sample_weight: Tensor | None, C: float) -> BinaryProblems:
    if y.ndim == 1 and (y.max() > 1 or len(y.unique()) > 2):
        y = _encode_one_vs_rest(y)
    signs = (y.reshape(len(y), -1).T > 0) * 2.0 - 1
    if y.ndim == 1 and signs.min() == signs.max():
        raise ClodError(
            f"y needs both positive and negative examples, but has only {y.unique().tolist()}"
        )
    costs = torch.full_like(signs, C, dtype=torch.float64)
    if sample_weight is not None:
        _check_sample_weight(sample_weight, len(y), len(signs))
        costs *= sample_weight.to(y.device).reshape(len(y), -1).T
    return BinaryProblems(signs.contiguous(), costs.contiguous(), y.shape[1:])


def _encode_one_vs_rest(y: Tensor) -> Tensor:
    if y.min() < 0 or (y != y.long()).any():
        labels = y.unique()[:8].tolist()
        raise ClodError(f"class indices must be non-negative integers, but y has {labels}")
    return F.one_hot(y.long())


def _find_classes(y: Tensor, problems: BinaryProblems) -> Tensor:
    """Return the sorted labels of `y` [N], without one-vs-rest classes whose weight is zero."""
    has_positives = ((problems.signs > 0) & (problems.costs > 0)).any(1)
    is_one_vs_rest = bool(problems.output_shape)
    if not (has_positives if is_one_vs_rest else problems.costs).any():
        raise ClodError("sample_weight is zero for every example")
    return has_positives.nonzero()[:, 0].to(y.dtype) if is_one_vs_rest else y.unique()


def _check_sample_weight(sample_weight: Tensor, example_count: int, problem_count: int) -> None:
    _check_tensor("sample_weight", sample_weight)
    shape = list(sample_weight.shape)
    if shape not in ([example_count], [example_count, 1], [example_count, problem_count]):
        raise ClodError(
            f"sample_weight must be [{example_count}] or [{example_count}, {problem_count}], "
            f"not {shape}"
        )
    if not ((sample_weight >= 0) & sample_weight.isfinite()).all():
        raise ClodError("sample_weight must be finite and non-negative")
