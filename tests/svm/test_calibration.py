import pytest
import torch
from sklearn.linear_model import LogisticRegression

from clod_torch.svm.calibration import fit_sigmoid, fit_softmax_slope


def test_fit_sigmoid_matches_logistic_regression():
    scores = torch.randn(4000) * 3 + 5
    positive = torch.rand(4000) < (0.7 * scores - 5).sigmoid()
    reference = LogisticRegression(alpha=1e-6).fit(scores[:, None], positive)
    expected = [reference.coef_[0, 0], reference.intercept_[0]]
    assert fit_sigmoid(scores, positive).tolist() == pytest.approx(expected, rel=0.02)
    assert fit_sigmoid(-scores, positive)[0] > 0


@pytest.mark.parametrize("class_count", [2, 5])
def test_fit_softmax_slope_recovers_slope_of_weighted_examples(class_count):
    scores = 0.01 * torch.randn(12000, class_count) - 1
    labels = (150 * scores).softmax(1).multinomial(1)[:, 0]
    labels[:2000] = scores[:2000].argmin(1)
    weights = (torch.arange(12000) >= 2000).double()
    assert float(fit_softmax_slope(scores, labels, weights)) == pytest.approx(150, rel=0.05)
    assert fit_softmax_slope(-scores, labels, weights) > 0
