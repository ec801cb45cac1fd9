"""k-means by Lloyd's algorithm."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.encoding.knn import (
    CandidateWordIndex,
    build_word_index,
    nearest_words,
    search_word_index,
)
from clod_torch.ops.numerics import full_precision, make_permutation
from clod_torch.ops.validation import check_tensors

_COARSE_CENTER_COUNT = 128
_SAMPLES_PER_COARSE_CENTER = 200
_COARSE_ITERATIONS = 10


class Clustering(NamedTuple):
    """The result of a k-means iteration.

    Attributes:
        centres: Float32 [k, D], the mean of each cluster.
        labels: Int64 [N], each vector's cluster.
        inertia: The sum of squared distances to the previous centers, which gave `labels`.
    """

    centres: Tensor
    labels: Tensor
    inertia: float


def fit_word_index(
    samples: Tensor, codebook: Tensor, shortlist_size: int, k: int, seed: int
) -> CandidateWordIndex | None:
    """Fit coarse centers to `samples` [N, D], and call `build_word_index` with them.

    Returns:
        The index, or None for an exact search: if `shortlist_size` is 0 or more than half of the
        codebook, or there are fewer samples than coarse centers.
    """
    if not 0 < 2 * shortlist_size <= len(codebook) or len(samples) < _COARSE_CENTER_COUNT:
        return None
    permutation = make_permutation(len(samples), seed, samples.device)
    subset = samples[permutation[: _SAMPLES_PER_COARSE_CENTER * _COARSE_CENTER_COUNT]]
    coarse_centers = kmeans(subset, _COARSE_CENTER_COUNT, _COARSE_ITERATIONS, seed).centres
    return build_word_index(samples, codebook, coarse_centers, shortlist_size, k)


def _compute_squared_distances(vectors: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    """Return the squared distance [N] from each of `vectors` [N, D] to `centers[labels]`."""
    distances = []
    for chunk in iter_chunks(len(vectors), 4 * vectors.shape[1], vectors.device):
        residuals = centers.index_select(0, labels[chunk]).sub_(vectors[chunk])
        distances.append(residuals.square_().sum(1))
    return torch.cat(distances)


class _Assignment(NamedTuple):
    """The `labels` [N] that `centers` [k, D] gave, and the vectors' `squared_distances` [N]."""

    centers: Tensor
    labels: Tensor
    squared_distances: Tensor


def _update_labels(vectors: Tensor, centers: Tensor, previous: _Assignment) -> Tensor:
    """Return each vector's nearest center, skipping comparisons that `previous` has decided."""
    (moved_indices,) = (centers != previous.centers).any(1).nonzero(as_tuple=True)
    if not len(moved_indices):
        return previous.labels
    distances = _compute_squared_distances(vectors, centers, previous.labels)
    # If a vector's center is no farther than before, only a center that moved can be nearer.
    is_no_farther = distances <= previous.squared_distances
    is_farther = ~is_no_farther
    labels = previous.labels.clone()
    labels[is_farther] = nearest_words(vectors[is_farther], centers)[:, 0]
    nearest_moved = nearest_words(vectors[is_no_farther], centers[moved_indices])[:, 0]
    candidate_labels = labels.masked_scatter(is_no_farther, moved_indices[nearest_moved])
    candidate_distances = _compute_squared_distances(vectors, centers, candidate_labels)
    return candidate_labels.where(candidate_distances < distances, labels)


def _update_centers(vectors: Tensor, assignment: _Assignment) -> Tensor:
    """Return the cluster means. Empty clusters restart at the vectors with the largest errors."""
    counts = assignment.labels.bincount(minlength=len(assignment.centers))
    centers = torch.zeros_like(assignment.centers).index_add_(0, assignment.labels, vectors)
    centers /= counts[:, None]
    (empty_indices,) = (counts == 0).nonzero(as_tuple=True)
    centers[empty_indices] = vectors[assignment.squared_distances.topk(len(empty_indices)).indices]
    return centers


@full_precision
def iter_kmeans(
    vectors: Tensor, k: int, iterations: int = 20, seed: int = 0, shortlist: int = 0
) -> Iterator[Clustering]:
    """Run `kmeans`, and yield the clustering after each iteration."""
    if not 0 < k <= len(vectors):
        raise ClodError(
            f"cannot make {k} clusters of {len(vectors)} vectors: k must be in 1..{len(vectors)}"
        )
    vectors = vectors.float()
    centers = vectors[make_permutation(len(vectors), seed, vectors.device)[:k]]
    word_index = fit_word_index(vectors, centers, shortlist, 3, seed)
    previous: _Assignment | None = None
    for _ in range(iterations):
        if word_index is not None:
            labels = search_word_index(vectors, centers, word_index, 1)[:, 0]
        elif previous is None:
            labels = nearest_words(vectors, centers)[:, 0]
        else:
            labels = _update_labels(vectors, centers, previous)
        squared_distances = _compute_squared_distances(vectors, centers, labels)
        assignment = _Assignment(centers, labels, squared_distances)
        centers = _update_centers(vectors, assignment)
        yield Clustering(centers, labels, float(squared_distances.sum()))
        if previous is not None and torch.equal(labels, previous.labels):
            return
        previous = assignment


@check_tensors(vectors="[N, D]")
def kmeans(
    vectors: Tensor, k: int, iterations: int = 20, seed: int = 0, shortlist: int = 0
) -> Clustering:
    """Cluster vectors by Lloyd's algorithm, starting from `k` of them chosen at random.

    An empty cluster restarts at the vector that is farthest from its center.

    Args:
        vectors: Tensor [N, D].
        k: The number of clusters, in 1..N.
        iterations: The maximum number of iterations; at least one runs. The algorithm stops
            earlier if no label changes.
        seed: Selects the initial centers, identically on every device.
        shortlist: If positive and at most `k / 2`, each vector is compared with only this many
            centers, through a `CandidateWordIndex` of the initial centers. 0 is exact.

    Returns:
        The centers [k, D], labels [N] and inertia of the last iteration.

    Raises:
        ClodError: `k` is out of range.
    """
    return deque(iter_kmeans(vectors, k, max(iterations, 1), seed, shortlist), maxlen=1).pop()
