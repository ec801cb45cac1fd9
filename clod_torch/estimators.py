"""scikit-learn classifiers that wrap `LinearSVM` and `RBFSVM`."""

import copy
import math
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.svm import RBFSVM, SVM, LinearSVM
from clod_torch.svm.calibration import fit_softmax_slope
from clod_torch.svm.rbf import compute_default_gamma

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'clod_torch.estimators requires scikit-learn: pip install "clod-torch[sklearn]"'
    ) from error

__all__ = ["SVC", "LinearSVC"]

type _ClassWeight = Mapping[Hashable, float] | Literal["balanced"] | None

_DTYPES = (np.float64, np.float32)  # any other dtype is converted to the first
_FOLD_COUNT = 5
_MIN_CALIBRATION_EXAMPLES = 2000  # further folds are skipped once this many are held out


class _Examples(NamedTuple):
    x: Tensor  # [N, D]
    class_indices: Tensor  # [N]
    weights: Tensor  # [N], float64


class _SVMClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A one-vs-rest classifier. Subclasses choose the torch SVM."""

    def __init__(
        self,
        *,
        C: float = 1.0,
        class_weight: _ClassWeight = None,
        probability: bool = True,
        tol: float = 1e-4,
        max_iter: int = 5000,
        device: str | torch.device = "cpu",
    ) -> None:
        self.C = C
        self.class_weight = class_weight
        self.probability = probability
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the classifier.

        Args:
            X: Dense array [N, D]. float32 is kept, and any other dtype becomes float64.
            y: Array [N] of labels, with at least two classes.
            sample_weight: Array [N]. An integer weight is equivalent to repeating the example.

        Returns:
            This estimator.
        """
        device = _parse_device(self.device)
        if not isinstance(self.probability, bool | np.bool_):
            raise ClodError(f"probability must be True or False, not {self.probability!r}")
        features, labels = validate_data(self, X, y, dtype=_DTYPES, order="C")
        check_classification_targets(labels)
        classes, class_indices = np.unique(labels, return_inverse=True)
        weights = _parse_sample_weight(sample_weight, len(labels))

        examples = _merge_duplicates(features, class_indices, weights)
        svm = self._make_svm(examples)
        examples, classes = _apply_class_weight(examples, classes, self.class_weight)
        examples = _Examples(*(field.to(device) for field in examples))
        targets = F.one_hot(examples.class_indices, len(classes))
        if len(classes) == 2:
            targets = targets[:, 1:]

        self.probability_slope_ = _calibrate(svm, examples, targets) if self.probability else None
        self.n_iter_ = _fit_svm(svm, examples.x, targets, examples.weights[:, None])
        self.svm_ = svm.cpu()  # so that a pickle loads without a GPU
        self.classes_ = classes
        return self

    def decision_function(self, X: ArrayLike) -> NDArray[np.floating]:
        """Return decision values [N, classes], or with two classes [N] for `classes_[1]`."""
        return self._compute_decisions(X).squeeze(1).numpy()

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return labels [N] from `classes_`. Ties go to the earlier class."""
        class_indices = _to_class_scores(self._compute_decisions(X)).argmax(1)
        return self.classes_[class_indices.numpy()]

    def _check_probability(self) -> bool:
        if not self.probability or getattr(self, "probability_slope_", 1.0) is None:
            raise AttributeError("predict_proba requires a fit with probability=True")
        return True

    @available_if(_check_probability)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return probabilities [N, classes] in the order of `classes_`."""
        scores = _to_class_scores(self._compute_decisions(X)).double()
        assert self.probability_slope_ is not None
        return (self.probability_slope_ * scores).softmax(1).numpy()

    @property
    def intercept_(self) -> NDArray[np.floating]:
        """The biases [classes], or [1] with two classes."""
        return self.svm_.bias.numpy()

    @property
    def coef_(self) -> NDArray[np.floating]:
        """A linear kernel's weights [classes, D], or [1, D] with two classes."""
        if not isinstance(self.svm_, LinearSVM):
            raise AttributeError("coef_ requires kernel='linear'")
        return self.svm_.weight.numpy()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "svm_")

    def _make_svm(self, examples: _Examples) -> SVM:
        raise NotImplementedError

    def _compute_decisions(self, X: ArrayLike) -> Tensor:
        """Return a CPU tensor [N, K], where K is 1 for two classes."""
        check_is_fitted(self)
        device = _parse_device(self.device)
        features = validate_data(self, X, dtype=_DTYPES, ensure_min_samples=0, reset=False)
        # torch does not support negative strides or read-only memory, so the array is copied.
        x = torch.from_numpy(features.copy()).to(device)
        svm = self.svm_ if device.type == "cpu" else copy.deepcopy(self.svm_).to(device)
        return svm(x).cpu()


class LinearSVC(_SVMClassifier):
    """A one-vs-rest linear SVM with the hinge loss and an unpenalized bias.

    Args:
        C: The weight of the hinge loss.
        class_weight: A mapping from labels to factors of `sample_weight`, or "balanced" to give
            every class the same total weight.
        probability: Whether `fit` also calibrates `predict_proba`, by cross-validation.
        tol: The relative duality gap at which the solver stops.
        max_iter: The maximum number of solver steps.
        device: The CPU or CUDA device that fits and predicts.

    Attributes:
        classes_: The sorted labels that have a positive weight.
        svm_: The fitted torch module, on the CPU.
        n_iter_: The number of solver steps.
        probability_slope_: The factor of the decision values in `predict_proba`, or None.
    """

    def _make_svm(self, examples: _Examples) -> SVM:
        return LinearSVM(C=self.C, tol=self.tol, max_iter=self.max_iter)


class SVC(_SVMClassifier):
    """A one-vs-rest kernel SVM. `LinearSVC` describes its other parameters and its attributes.

    Args:
        kernel: "rbf" or "linear".
        gamma: The RBF kernel's coefficient. "auto" is `1 / D`, and "scale" is
            `1 / (D * X.var())`, with the variance weighted by `sample_weight`.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Literal["rbf", "linear"] = "rbf",
        gamma: float | Literal["scale", "auto"] = "scale",
        class_weight: _ClassWeight = None,
        probability: bool = True,
        tol: float = 1e-4,
        max_iter: int = 5000,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(
            C=C,
            class_weight=class_weight,
            probability=probability,
            tol=tol,
            max_iter=max_iter,
            device=device,
        )
        self.kernel = kernel
        self.gamma = gamma

    def _make_svm(self, examples: _Examples) -> SVM:
        if self.kernel == "linear":
            return LinearSVM(C=self.C, tol=self.tol, max_iter=self.max_iter)
        if self.kernel != "rbf":
            raise ClodError(f"kernel must be 'rbf' or 'linear', not {self.kernel!r}")
        gamma = self._resolve_gamma(examples)
        return RBFSVM(C=self.C, gamma=gamma, tol=self.tol, max_iter=self.max_iter)

    def _resolve_gamma(self, examples: _Examples) -> float:
        feature_count = examples.x.shape[1]
        if self.gamma == "auto":
            return 1 / feature_count
        if self.gamma == "scale":
            fractions = examples.weights / examples.weights.sum()
            row_variances, row_means = torch.var_mean(examples.x, 1, correction=0)
            deviations = row_means.double() - row_means[0]  # exactly 0 for constant data
            deviations -= fractions @ deviations
            variance = fractions @ (row_variances + deviations.square())
            return compute_default_gamma(feature_count, float(variance))
        if isinstance(self.gamma, str | None):
            raise ClodError(f"gamma must be 'scale', 'auto' or a number, not {self.gamma!r}")
        return self.gamma


def _parse_device(device: str | torch.device) -> torch.device:
    # torch's exception type depends on the device type and on how torch was built.
    try:
        parsed = torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ClodError(f"device={device!r} is not an available CPU or CUDA device") from error
    if parsed.type not in ("cpu", "cuda"):
        raise ClodError(f"device={device!r} is not a CPU or CUDA device")
    return parsed


def _parse_sample_weight(sample_weight: ArrayLike | None, count: int) -> NDArray[np.float64]:
    if sample_weight is None:
        return np.ones(count)
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights = check_array(
        sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise ClodError(f"sample_weight must have shape ({count},), not {weights.shape}")
    if weights.min() < 0:
        raise ClodError(f"sample_weight must be non-negative, but contains {weights.min()}")
    if not weights.any():
        raise ClodError("sample_weight is zero for every example")
    return weights


def _merge_duplicates(
    features: NDArray[np.floating], class_indices: NDArray[np.intp], weights: NDArray[np.float64]
) -> _Examples:
    """Sum the weights of identical examples, and sort the examples by class and then by content.

    The fit is then independent of row order, and no example is in two cross-validation folds.
    """
    row_bytes = features.reshape(-1).view(f"V{features[0].nbytes}")
    _, row_ids = np.unique(row_bytes, return_inverse=True)
    _, first_indices, group_ids = np.unique(
        class_indices * len(features) + row_ids, return_index=True, return_inverse=True
    )
    group_weights = np.bincount(group_ids, weights)
    has_weight = group_weights > 0
    indices = first_indices[has_weight]
    columns = features[indices], class_indices[indices], group_weights[has_weight]
    return _Examples(*map(torch.from_numpy, columns))


def _apply_class_weight(
    examples: _Examples, classes: NDArray[Any], class_weight: _ClassWeight
) -> tuple[_Examples, NDArray[Any]]:
    """Scale the examples' weights, and remove the classes whose total weight is then zero."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = examples.class_indices.bincount(examples.weights)
        factors = totals.sum() / (totals.count_nonzero() * totals)
    elif class_weight is None or isinstance(class_weight, Mapping):
        mapping = dict(class_weight or {})
        factors = torch.from_numpy(compute_class_weight(mapping, classes=classes, y=classes))
        if not ((factors >= 0) & factors.isfinite()).all():
            raise ClodError(f"class_weight must be finite and non-negative, not {class_weight}")
    else:
        raise ClodError(f"class_weight must be a dict, 'balanced' or None, not {class_weight!r}")

    weights = examples.weights * factors[examples.class_indices]
    examples = examples._replace(weights=weights)
    if not weights.all():
        examples = _Examples(*(field[weights > 0] for field in examples))
    remaining, class_indices = examples.class_indices.unique(return_inverse=True)
    if len(remaining) < 2:
        raise ClodError(
            f"y needs at least 2 classes with a positive weight, but has {len(remaining)} class"
        )
    return examples._replace(class_indices=class_indices), classes[remaining.numpy()]


def _fit_svm(svm: SVM, x: Tensor, targets: Tensor, weights: Tensor) -> int:
    """Fit `svm` and return its step count, with scikit-learn's warning category at `max_iter`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the SVM stopped at max_iter")
        report = svm.fit(x, targets, _clamp_weights(weights, targets)).report
    assert report is not None
    svm.report = report._replace(objective=report.objective.cpu(), gap=report.gap.cpu())
    if not report.converged:
        message = f"the SVM did not reach tol={svm.tol} within max_iter={svm.max_iter} steps"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return report.iterations


def _clamp_weights(weights: Tensor, targets: Tensor) -> Tensor:
    """Limit `weights` [N, K or 1] to twice the opposite class's total in each column of `targets`.

    Both classes' dual variables have the same sum, so a bound above that total is never active and
    the optimum is unchanged. Weights that differ by many orders of magnitude stall the dual solver.
    """
    positive_totals = (weights * targets).sum(0)
    negative_totals = (weights * (1 - targets)).sum(0)
    limits = 2 * negative_totals.where(targets > 0, positive_totals)
    return weights.minimum(limits.where(limits > 0, math.inf))


def _calibrate(svm: SVM, examples: _Examples, targets: Tensor) -> float:
    """Fit the softmax slope on held-out decision values, for `targets` [N, K]. Refits `svm`."""
    example_count, problem_count = targets.shape
    device = targets.device
    required_folds = math.ceil(_MIN_CALIBRATION_EXAMPLES * _FOLD_COUNT / example_count)
    fold_count = min(_FOLD_COUNT, required_folds, example_count)
    # The examples are sorted by class, so assigning them in turn stratifies the folds.
    fold_ids = torch.arange(example_count, device=device) % _FOLD_COUNT
    is_training = fold_ids[:, None] != torch.arange(fold_count, device=device)

    # All folds are columns of one fit, so they share the kernel matrix.
    weights = (examples.weights[:, None] * is_training).repeat_interleave(problem_count, 1)
    _fit_svm(svm, examples.x, targets.repeat(1, fold_count), weights)

    is_held_out = fold_ids < fold_count
    decisions = svm(examples.x[is_held_out]).unflatten(1, (fold_count, problem_count))
    decisions = decisions.take_along_dim(fold_ids[is_held_out, None, None], 1)[:, 0]
    slope = fit_softmax_slope(
        _to_class_scores(decisions),
        examples.class_indices[is_held_out],
        examples.weights[is_held_out],
    )
    return float(slope)


def _to_class_scores(decisions: Tensor) -> Tensor:
    """Return scores [N, classes]: a binary problem's negative class has the score 0."""
    return F.pad(decisions, (1, 0)) if decisions.shape[1] == 1 else decisions
