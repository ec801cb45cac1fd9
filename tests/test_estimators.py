import importlib
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_cuda import FAKE_CUDA_DEVICE, fake_cuda
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm as sklearn_svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, load_iris, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from clod_torch import ClodError, estimators
from clod_torch.estimators import SVC, LinearSVC

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
for_each_estimator = pytest.mark.parametrize(
    "estimator_class, kernel", [(LinearSVC, "linear"), (SVC, "rbf")]
)
for_each_class = pytest.mark.parametrize("estimator_class", [LinearSVC, SVC])


@pytest.fixture
def iris():
    dataset = load_iris()
    return dataset.data, dataset.target_names[dataset.target]


@for_each_class
def test_check_estimator_passes_with_no_expected_failures(estimator_class):
    results = check_estimator(estimator_class(), on_skip=None)
    passed = {result["check_name"] for result in results if result["status"] == "passed"}
    assert {"check_classifiers_train", "check_sample_weight_equivalence_on_dense_data"} <= passed


@for_each_estimator
def test_digits_accuracy_and_log_loss_match_scikit_learn(estimator_class, kernel):
    x, y = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(x / 16, y, test_size=0.5, random_state=0)
    estimator = estimator_class().fit(train_x, train_y)
    reference = OneVsRestClassifier(sklearn_svm.SVC(kernel=kernel))
    expected_accuracy = reference.fit(train_x, train_y).score(test_x, test_y)
    assert estimator.score(test_x, test_y) == pytest.approx(expected_accuracy, abs=0.005)

    probabilities = estimator.predict_proba(test_x)
    calibrated = CalibratedClassifierCV(reference, ensemble=False).fit(train_x, train_y)
    expected_loss = log_loss(test_y, calibrated.predict_proba(test_x))
    assert log_loss(test_y, probabilities) < 1.05 * expected_loss
    assert_array_equal(probabilities.argmax(1), estimator.predict(test_x))


@for_each_estimator
@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 4}, {0: 1e-3, 1: 100}])
def test_weighted_decisions_match_scikit_learn(estimator_class, kernel, class_weight):
    x, y = make_classification(150, 5, weights=[0.7], flip_y=0.1, random_state=0)
    # scikit-learn's default gamma ignores sample_weight, so both get an explicit one.
    parameters = {"class_weight": class_weight, "tol": 1e-6}
    parameters |= {"gamma": "auto"} if kernel == "rbf" else {}
    sample_weight = np.tile([0.5, 2.0], 75)
    estimator = estimator_class(probability=False, **parameters).fit(x, y, sample_weight)
    if class_weight == "balanced":
        totals = np.bincount(y, sample_weight)
        parameters["class_weight"] = dict(enumerate(totals.mean() / totals))
    reference = sklearn_svm.SVC(kernel=kernel, **parameters).fit(x, y, sample_weight)
    assert_allclose(estimator.decision_function(x), reference.decision_function(x), atol=5e-3)
    assert_allclose(estimator.intercept_, reference.intercept_, atol=5e-3)
    if kernel == "linear":
        assert_allclose(estimator.coef_, reference.coef_, atol=5e-3)


@pytest.mark.parametrize("parameters", [{}, {"gamma": 0.3}, {"kernel": "linear"}])
def test_svc_kernel_parameters_match_scikit_learn(iris, parameters):
    x, y = iris
    actual = SVC(tol=1e-7, probability=False, **parameters).fit(x, y)
    expected = OneVsRestClassifier(sklearn_svm.SVC(tol=1e-7, **parameters)).fit(x, y)
    assert_allclose(actual.decision_function(x), expected.decision_function(x), atol=0.01)
    assert hasattr(actual, "coef_") == ("kernel" in parameters)


@pytest.mark.parametrize("min_calibration_examples", [2000, 30])
def test_calibration_uses_held_out_decisions(min_calibration_examples, monkeypatch):
    monkeypatch.setattr(estimators, "_MIN_CALIBRATION_EXAMPLES", min_calibration_examples)
    rng = np.random.default_rng(0)
    # Random labels are separable in 300 dimensions, and each example occurs twice.
    x = rng.normal(size=(100, 300)).repeat(2, 0)
    y = rng.integers(2, size=100).repeat(2)
    estimator = LinearSVC().fit(x, y)
    assert estimator.score(x, y) == 1
    assert estimator.predict_proba(x).max() < 0.8


def test_predict_proba_requires_calibration(iris):
    estimator = LinearSVC(probability=False).fit(*iris)
    assert not hasattr(estimator, "predict_proba")
    assert not hasattr(estimator.set_params(probability=True), "predict_proba")
    assert hasattr(estimator.fit(*iris), "predict_proba")


@pytest.mark.filterwarnings("error")
@for_each_class
def test_results_are_independent_of_container_and_row_order(estimator_class, iris):
    x, y = iris
    expected = estimator_class().fit(x, y).predict_proba(x)
    x.setflags(write=False)
    for features, labels in [
        (x.tolist(), y.tolist()),
        (x[::-1], y[::-1]),
        (np.asfortranarray(x), y),
    ]:
        estimator = pickle.loads(pickle.dumps(estimator_class().fit(features, labels)))
        assert_array_equal(estimator.predict_proba(x), expected)
    assert_allclose(estimator.predict_proba(x[::-1][:1]), expected[-1:])
    assert estimator.predict(x[:0]).shape == (0,)


def test_data_frame_keeps_feature_names_and_string_labels(iris):
    pd = pytest.importorskip("pandas")
    x, y = iris
    frame = pd.DataFrame(x, columns=list("abcd"))
    estimator = SVC().fit(frame, pd.Series(y, dtype="category"))
    assert estimator.feature_names_in_.tolist() == list("abcd")
    assert_array_equal(estimator.predict(frame), SVC().fit(x, y).predict(x))


def test_class_with_zero_weight_is_removed(iris):
    x, y = iris
    mask = y != "setosa"
    expected = LinearSVC().fit(x[mask], y[mask]).predict_proba(x)
    for estimator in (
        LinearSVC(class_weight={"setosa": 0}).fit(x, y),
        LinearSVC().fit(x, y, sample_weight=mask),
    ):
        assert estimator.classes_.tolist() == ["versicolor", "virginica"]
        assert_allclose(estimator.predict_proba(x), expected)


def test_grid_search_over_pipeline_matches_scikit_learn(iris):
    def search_grid(estimator, parameter):
        pipeline = make_pipeline(StandardScaler(), estimator)
        search = GridSearchCV(pipeline, {parameter: [0.1, 10]}, cv=3, error_score="raise")
        return search.fit(*iris).cv_results_["mean_test_score"]

    reference = OneVsRestClassifier(sklearn_svm.SVC())
    expected = search_grid(reference, "onevsrestclassifier__estimator__C")
    assert_allclose(search_grid(SVC(probability=False), "svc__C"), expected, atol=0.01)


@for_each_class
def test_cuda_fit_matches_cpu_and_unpickles_on_cpu(estimator_class, iris, monkeypatch):
    monkeypatch.setenv("CLOD_BACKEND", "torch")
    x, y = iris
    with torch.device("meta"):
        expected = estimator_class(class_weight="balanced").fit(x, y).predict_proba(x)
    with fake_cuda():
        estimator = estimator_class(class_weight="balanced", device=FAKE_CUDA_DEVICE).fit(x, y)
        assert_allclose(estimator.predict_proba(x), expected, atol=1e-3)
    restored = pickle.loads(pickle.dumps(estimator)).set_params(device="cpu")
    assert_allclose(restored.predict_proba(x), expected, atol=1e-3)


def test_max_iter_issues_convergence_warning(iris):
    with pytest.warns(ConvergenceWarning, match="max_iter=1 ") as records:
        estimator = LinearSVC(max_iter=1, probability=False).fit(*iris)
    assert len(records) == 1
    assert estimator.n_iter_ == 1


@pytest.mark.parametrize(
    "name, value",
    [
        ("C", 0),
        ("gamma", -1),
        ("gamma", "median"),
        ("kernel", "poly"),
        ("max_iter", -1),
        ("probability", "yes"),
        ("class_weight", "equal"),
        ("class_weight", {"setosa": -1}),
        ("device", "gpu"),
        ("device", "meta"),
        ("device", "cuda:98"),
    ],
)
def test_fit_rejects_invalid_parameters(iris, name, value):
    with pytest.raises(ClodError, match=rf"^{name}\b.*{re.escape(str(value))}"):
        SVC(**{name: value}).fit(*iris)


def test_fit_rejects_negative_sample_weight(iris):
    with pytest.raises(ClodError, match=r"^sample_weight .* -1"):
        SVC().fit(*iris, sample_weight=np.arange(150) - 1)


def test_import_without_scikit_learn_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "clod_torch.estimators")
    with pytest.raises(ImportError, match=re.escape('pip install "clod-torch[sklearn]"')):
        importlib.import_module("clod_torch.estimators")


def test_documentation_blocks_run():
    page = (Path(__file__).parents[1] / "docs" / "scikit-learn.md").read_text()
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)
    assert namespace["search"].best_score_ > 0.9
    assert namespace["accuracy"] > 0.9
