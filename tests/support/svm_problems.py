"""Random classification problems, and a reference implementation of the SVM objective."""

import torch


def make_problem(example_count, feature_count):
    """Return uncentered examples, and noisy boolean labels that depend on two features."""
    x = torch.randn(example_count, feature_count) + 2
    return x, x[:, 0] + x[:, 1] + 0.7 * torch.randn(example_count) > 4.6


def compute_objective(squared_norm, decisions, y, costs):
    hinge_losses = (1 - (y * 2 - 1) * decisions).clamp(min=0)
    return float(squared_norm / 2 + (costs * hinge_losses).sum())


def compute_kernel(a, b, gamma):
    """Return the RBF kernel in float64, or the linear kernel if `gamma` is None."""
    a, b = a.double(), b.double()
    return a @ b.T if gamma is None else torch.exp(-gamma * torch.cdist(a, b) ** 2)
