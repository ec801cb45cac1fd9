"""The latent SVM's solver, against scikit-learn and finite differences."""

from dataclasses import replace

import pytest
import torch
from sklearn.svm import SVC

from clod_torch.training.dpm import latent_svm
from clod_torch.training.dpm.examples import Examples, NegativeExamples
from clod_torch.training.dpm.linear_model import LatentLinearModel


def test_solve_matches_linear_svm_and_counts_each_position_once():
    model = LatentLinearModel.from_root_sizes(4, torch.tensor([[3, 2]]))
    positives = Examples((torch.randn(80, 26) + 0.4).half(), torch.zeros(80).long())
    negatives = NegativeExamples(
        torch.randn(400, 26).half(), torch.zeros(400).long(), torch.arange(400)
    )
    costs = {"C": 0.05, "positive_weight": 2}

    vectors = torch.cat([positives.vectors, negatives.vectors]).double()
    reference = SVC(kernel="linear", C=0.05, class_weight={True: 2}, tol=1e-6)
    reference.fit(vectors, torch.arange(480) < 80)
    reference_model = replace(
        model,
        weights=torch.tensor(reference.coef_).float(),
        offsets=torch.tensor(reference.intercept_).float(),
    )
    expected = latent_svm.compute_objective(reference_model, positives, negatives, **costs)

    for cache in (negatives, NegativeExamples.concatenate([negatives, negatives])):
        solution = latent_svm.solve(model, positives, cache, **costs)
        actual = latent_svm.compute_objective(solution, positives, cache, **costs)
        assert actual.total == pytest.approx(expected.total, rel=0.01)


@pytest.fixture
def svm_inputs(make_random_model):
    """A model, and positives and negatives that favor negative deformation costs."""
    model, _ = make_random_model(with_lbp=True, part_count=1)
    vectors = [(torch.randn(30, model.weights.shape[1]) / 3).half() for _ in range(2)]
    vectors[0][:, model.deformation_columns] -= 1
    vectors[1][:, model.deformation_columns] += 1
    pair_index = torch.arange(30) % 2
    positives = Examples(vectors[0], pair_index)
    return model, positives, NegativeExamples(vectors[1], pair_index, torch.arange(30))


def test_objective_gradient_matches_finite_difference(svm_inputs):
    working_set = torch.ones(30, dtype=torch.bool)
    problem = latent_svm._WorkingSetProblem(*svm_inputs, working_set, C=0.01, positive_weight=2)
    variables = problem.get_initial_variables()
    problem.evaluate_objective(variables)
    step = 1e-4 * torch.randn_like(variables)
    upper = problem.evaluate_objective(variables + step)
    lower = problem.evaluate_objective(variables - step)
    predicted_change = float((variables.grad * step).sum())
    assert float(upper - lower) / 2 == pytest.approx(predicted_change, rel=0.02)


def test_solve_bounds_quadratic_costs_from_below(svm_inputs):
    solution = latent_svm.solve(*svm_inputs, C=0.01, positive_weight=2)
    quadratic_costs = solution.get_mixture().deformation[..., ::2]
    assert quadratic_costs.min() >= 0.001
    assert quadratic_costs.max() < 0.005
