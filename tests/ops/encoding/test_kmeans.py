import pytest
import torch
from sklearn.cluster import KMeans
from torch.testing import assert_close

from clod_torch import ClodError, ops
from clod_torch.ops.numerics import make_permutation


def test_kmeans_with_shortlist_approximates_exact_inertia():
    vectors = torch.randn(6000, 4)
    expected = ops.kmeans(vectors, 400, 8).inertia
    assert ops.kmeans(vectors, 400, 8, shortlist=64).inertia == pytest.approx(expected, rel=0.02)


def test_kmeans_matches_scikit_learn_with_same_initialization():
    vectors = torch.randn(600, 5) + 4 * torch.randn(6, 5).repeat(100, 1)
    initial_centers = vectors[make_permutation(600, 3)[:8]]
    expected = KMeans(8, init=initial_centers.numpy(), n_init=1, tol=0).fit(vectors.numpy())
    actual = ops.kmeans(vectors, 8, iterations=100, seed=3)
    assert_close(actual.centres, torch.tensor(expected.cluster_centers_), atol=1e-4, rtol=0)
    assert actual.inertia == pytest.approx(expected.inertia_, rel=1e-4)


def test_kmeans_restarts_empty_clusters():
    vectors = torch.cat([torch.zeros(200, 2), torch.tensor([[5.0, 0], [0, 5], [5, 5]])])
    assert ops.kmeans(vectors, 4).inertia == 0


def test_kmeans_rejects_more_clusters_than_vectors():
    with pytest.raises(ClodError, match="cannot make 300 clusters"):
        ops.kmeans(torch.randn(203, 2), 300)
