import csv
from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import CSVLogger
from sklearn.svm import SVC
from svm_problems import compute_kernel, compute_objective, make_problem
from torch.testing import assert_close

from clod_torch import RBFSVM, ClodError, LinearSVM, SVMStage


@pytest.mark.parametrize("example_count, feature_count", [(12, 2), (700, 8), (300, 400)])
@pytest.mark.parametrize("C", [0.01, 1, 30])
@pytest.mark.parametrize("gamma", [None, 0.05])
def test_fit_reaches_scikit_learn_objective(example_count, feature_count, C, gamma):
    x, y = make_problem(example_count, feature_count)
    weights = torch.rand(example_count) + 0.5
    reference = SVC(C=C, kernel="rbf" if gamma else "linear", gamma=gamma or 1, tol=1e-6)
    reference.fit(x.double(), y, weights.double().numpy())
    coefficients = torch.tensor(reference.dual_coef_[0])
    support = torch.tensor(reference.support_vectors_)
    decisions = torch.tensor(reference.decision_function(x.double()))
    squared_norm = coefficients @ compute_kernel(support, support, gamma) @ coefficients
    # The optimum lies between scikit-learn's dual and primal objectives.
    lower_bound = float(coefficients.abs().sum() - squared_norm / 2)
    upper_bound = compute_objective(squared_norm, decisions, y, C * weights)

    svm = (RBFSVM(C=C, gamma=gamma) if gamma else LinearSVM(C=C)).fit(x, y, weights)
    if gamma:
        coefficients = svm.coefficients.double()
        squared_norm = coefficients @ compute_kernel(svm.support, svm.support, gamma) @ coefficients
    else:
        squared_norm = svm.weight.square().sum()
    actual = compute_objective(squared_norm, svm(x), y, C * weights)
    assert svm.report.converged
    assert 0.999 * lower_bound <= actual <= 1.001 * upper_bound
    tolerance = 1e-6 * C * example_count
    assert float(svm.report.objective) == pytest.approx(actual, rel=1e-3, abs=tolerance)


@pytest.mark.parametrize("make_svm", [LinearSVM, partial(RBFSVM, gamma=0.1)])
@pytest.mark.parametrize("feature_count", [5, 300])
def test_fit_solves_columns_independently(make_svm, feature_count):
    x, y = make_problem(400, feature_count)
    targets = torch.stack([y, x[:, 2] > 2, torch.zeros_like(y)], 1)
    is_included = torch.rand(400, 3) < 0.7
    actual = make_svm().fit(x, targets, is_included)(x)
    for column in range(2):
        mask = is_included[:, column]
        expected = make_svm().fit(x[mask], targets[mask, column])(x)
        assert_close(actual[:, column], expected, atol=0.06, rtol=0)
    assert (actual[:, 2] == -1).all()  # this column has no positives


def test_fit_solves_one_vs_rest_for_class_indices():
    y = torch.arange(90) % 3
    x = torch.eye(3)[y] * 9 + torch.randn(90, 3)
    assert torch.equal(LinearSVM().fit(x, y)(x).argmax(1), y)


def test_fit_warns_at_max_iter():
    with pytest.warns(UserWarning, match="max_iter=1"):
        svm = RBFSVM(max_iter=1).fit(*make_problem(1500, 5))
    assert not svm.report.converged
    assert svm.report.gap > svm.tol


@pytest.mark.parametrize(
    "x, y, message",
    [
        (torch.ones(4), torch.ones(4), r"^x must be .*\[4\]"),
        (np.eye(2), torch.arange(2), "^x must be a torch.Tensor, not ndarray"),
        (torch.eye(2), [0, 1], "^y must be a torch.Tensor, not list"),
        (torch.eye(2).to_sparse(), torch.arange(2), "^x must be dense"),
        (torch.eye(2) * 1j, torch.arange(2), "^x must be dense and real"),
        (torch.ones(0, 2), torch.ones(0), "^x must be a non-empty"),
        (torch.ones(4, 2), torch.ones(3), r"^y must be .*N=4, not \[3\]"),
        (torch.ones(4, 2), torch.ones(4), "^y needs both positive and negative"),
        (torch.full((2, 2), torch.nan), torch.arange(2), "^x contains NaN"),
        (torch.ones(2, 2), torch.tensor([0, torch.inf]), "^y contains NaN or infinity"),
        (torch.eye(3), torch.tensor([-1, 0, 1]), "non-negative integers, but y"),
        (torch.eye(3), torch.tensor([0, 0.5, 1]), "non-negative integers, but y"),
    ],
)
def test_fit_rejects_invalid_examples(x, y, message):
    with pytest.raises(ClodError, match=message):
        LinearSVM().fit(x, y)


@pytest.mark.parametrize("svm_class", [LinearSVM, RBFSVM])
def test_stage_fits_and_logs_and_state_dict_reloads(svm_class, tmp_path):
    x, y = make_problem(500, 6)
    svm = svm_class()
    with pytest.raises(ClodError, match="not been fitted"):
        svm(x)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=CSVLogger(tmp_path),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(SVMStage(svm, x, y))
    restored = svm_class()
    restored.load_state_dict(svm.state_dict())
    assert torch.equal(restored(x), svm_class().fit(x, y)(x))
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        assert float(list(csv.DictReader(file))[-1]["gap"]) <= svm.tol


@pytest.mark.parametrize(
    "sample_weight",
    [np.ones(3), torch.ones(2), torch.ones(6), torch.ones(3, 2), -torch.ones(3), torch.zeros(3)],
)
@pytest.mark.parametrize("labels", [[0, 1, 1], [0, 1, 2]])
def test_fit_rejects_invalid_sample_weight(sample_weight, labels):
    with pytest.raises(ClodError, match=r"^sample_weight "):
        LinearSVM().fit(torch.eye(3), torch.tensor(labels), sample_weight)


@pytest.mark.parametrize("name", ["C", "gamma", "tol", "max_iter"])
@pytest.mark.parametrize("value", [0, float("nan"), float("inf"), "scale"])
def test_constructor_rejects_invalid_parameters(name, value):
    with pytest.raises(ClodError, match=f"^{name} must be .*{value}"):
        RBFSVM(**{name: value})


def make_clusters(labels):
    """Return 20 examples for each label, in linearly separable clusters."""
    class_indices = torch.arange(len(labels)).repeat(20)
    x = 9 * torch.eye(4)[class_indices] + torch.randn(len(class_indices), 4)
    return x, torch.tensor(labels)[class_indices]


@pytest.mark.parametrize("svm_class", [LinearSVM, RBFSVM])
@pytest.mark.parametrize(
    "labels", [[True, False], [0, 1], [1, -1], [-0.5, 0.5], [7, 3], [0, 1, 2], [5.0, 1.0, 2.0]]
)
def test_predict_returns_training_labels_after_state_dict_round_trip(svm_class, labels):
    x, y = make_clusters(labels)
    svm = svm_class().fit(x, y)
    restored = svm_class()
    restored.load_state_dict(svm.state_dict())
    for module in (svm, restored):
        assert_close(module.predict(x), y, atol=0, rtol=0)
    assert_close(svm.predict(x[0]), y[0])
    assert_close(svm.predict(x.view(5, -1, 4)), y.view(5, -1))
    assert_close(svm.predict(x[:0]), y[:0])
    assert svm(x[:0]).shape == (0, *svm.bias.shape)


def test_predict_never_returns_a_class_without_examples():
    x, y = make_clusters([1, 2, 4, 5])
    svm = LinearSVM().fit(x, y, y != 5)
    svm.bias[[1, 2, 4]] -= 100  # below the constant decision value of classes 0, 3 and 5
    assert set(svm(x).argmax(1).tolist()) <= {0, 3, 5}
    assert set(svm.predict(x).tolist()) == {1, 2, 4}


def test_multilabel_fit_predicts_booleans_and_saves_no_classes():
    x, y = make_clusters([0, 1, 2])
    targets = torch.stack([y == 0, y < 2], 1)
    svm = LinearSVM().fit(x, y).fit(x, targets)
    assert list(svm.state_dict()) == ["bias", "weight"]
    restored = LinearSVM().fit(x, y)
    restored.load_state_dict(svm.state_dict())
    assert_close(restored.predict(x), targets)


@pytest.mark.parametrize("svm_class", [LinearSVM, RBFSVM])
def test_predict_rejects_invalid_input(svm_class):
    x, y = make_clusters([0, 1])
    with pytest.raises(ClodError, match=f"{svm_class.__name__} has not been fitted"):
        svm_class().predict(x)
    svm = svm_class().fit(x, y)
    for invalid_x, message in [
        (x.numpy(), "^x must be a torch.Tensor, not ndarray"),
        (x[:, :3], r"^x has shape \[40, 3\], .* 4 features"),
        (x[0, 0], r"^x has shape \[\]"),
        (x.to("meta"), "^x is on device meta"),
    ]:
        with pytest.raises(ClodError, match=message):
            svm.predict(invalid_x)
