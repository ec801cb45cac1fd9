import torch
from sklearn.svm import SVC
from svm_problems import make_problem
from torch.testing import assert_close

from clod_torch import RBFSVM


def test_default_gamma_matches_scikit_learn():
    x, y = make_problem(200, 4)
    expected = torch.tensor(SVC(tol=1e-5).fit(x, y).decision_function(x))
    assert_close(RBFSVM(tol=1e-6).fit(x, y)(x).double(), expected, atol=5e-3, rtol=0)
