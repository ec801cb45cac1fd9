import math

import pytest
import torch
from sklearn.svm import SVC
from svm_problems import compute_objective, make_problem
from torch.testing import assert_close

from clod_torch import LinearSVM
from clod_torch.svm import linear


def compute_linear_objective(svm, x, y, costs):
    return compute_objective(svm.weight.square().sum(), svm(x), y, costs)


@pytest.mark.parametrize("outlier_scale", [1, 301])
def test_quantized_gram_matrix_reaches_exact_optimum(outlier_scale, monkeypatch):
    x, y = make_problem(260, 4096)
    x[:, ::500] *= outlier_scale  # large outliers quantize the other columns to zero
    monkeypatch.setattr(linear, "has_fast_int8_matmul", lambda device: True)
    quantized = LinearSVM(C=0.001).fit(x, y)
    monkeypatch.setattr(linear, "has_fast_int8_matmul", lambda device: False)
    expected = compute_linear_objective(LinearSVM(C=0.001).fit(x, y), x, y, 0.001)
    assert quantized.report.converged
    assert compute_linear_objective(quantized, x, y, 0.001) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("C, rank", [(0.01, 4096), (1, 4096), (100, 4096), (1, 3)])
def test_high_dimensional_fit_reaches_scikit_learn_objective(C, rank):
    x, y = make_problem(250, rank)
    x = x.repeat(1, math.ceil(4096 / rank)) / 64
    weights = torch.randint(3, (250,)) / 2
    mask = weights > 0
    reference = SVC(C=C, kernel="linear", tol=1e-6)
    reference.fit(x[mask].double(), y[mask], weights[mask].double().numpy())
    decisions = torch.tensor(reference.decision_function(x.double()))
    expected = compute_objective((reference.coef_**2).sum(), decisions, y, C * weights)

    svm = LinearSVM(C=C).fit(x, y, weights)
    assert svm.report.converged
    assert compute_linear_objective(svm, x, y, C * weights) == pytest.approx(expected, rel=1e-3)


def test_separable_problems_converge_with_hard_margin():
    for _ in range(12):
        svm = LinearSVM(C=30, max_iter=40).fit(*make_problem(300, 400), torch.rand(300) + 0.5)
        assert svm.report.converged


def test_matrix_free_solver_matches_gram_matrix_solver(monkeypatch):
    x, y = make_problem(1100, 520)
    expected = LinearSVM(C=0.003).fit(x, y)(x)
    monkeypatch.setattr(linear, "_MAX_GRAM_ROWS", 0)
    assert_close(LinearSVM(C=0.003).fit(x, y)(x), expected, atol=0.02, rtol=0)


def test_fit_is_invariant_to_half_precision_and_offset():
    x, y = make_problem(100, 2500)
    x = x.half()
    expected = LinearSVM(tol=1e-6).fit(x.float(), y)(x)
    assert_close(LinearSVM(tol=1e-6).fit(x, y)(x), expected)
    shifted = x.float() + 100
    assert_close(LinearSVM(tol=1e-6).fit(shifted, y)(shifted), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("noise_std", [0, 1])
@pytest.mark.parametrize("exponent_range", [(0, 4), (4, 4), (-1, 6), (8, 8)])
def test_unscaled_features_converge_in_few_steps(exponent_range, noise_std):
    x = torch.randn(1500, 10)
    y = x @ torch.randn(10) + noise_std * torch.randn(1500) > 0
    scales = torch.logspace(*exponent_range, 10)
    svm = LinearSVM(max_iter=150).fit(x * scales, y)
    assert svm.report.converged
    # The rescaled solution for the standardized features is feasible, so it bounds the optimum.
    standardized = LinearSVM().fit(x, y)
    squared_norm = (standardized.weight / scales).square().sum()
    upper_bound = compute_objective(squared_norm, standardized(x), y, 1)
    assert compute_linear_objective(svm, x * scales, y, 1) <= 1.001 * upper_bound
