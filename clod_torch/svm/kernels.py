"""Kernel matrices for the dual solver, precomputed or evaluated on demand."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.numerics import compute_inner_products, gather_weighted_sum

_MIN_EXPONENT = -60  # avoids subnormal numbers, which are slow


class Kernel(ABC):
    """A kernel matrix K [N, N], accessed through P working sets of Q examples each."""

    #: The relative error of a submatrix's entries, which the solver must damp.
    relative_error = 1e-9

    @abstractmethod
    def compute_submatrices(self, indices: Tensor, scales: Tensor) -> Tensor:
        """Compute each working set's principal submatrix of K.

        Args:
            indices: Integer tensor [P, Q].
            scales: Float64 tensor [P, Q] that multiplies both the rows and the columns.

        Returns:
            Float64 tensor [P, Q, Q].
        """

    @abstractmethod
    def combine_rows(self, indices: Tensor, weights: Tensor) -> Tensor:
        """Return `weights[p] @ K[indices[p]]` [P, N], for `indices` and `weights` [P, Q]."""


class PrecomputedKernel(Kernel):
    """A kernel whose `matrix` [N, N] is in memory, usually in float32."""

    relative_error = 2e-6

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def compute_submatrices(self, indices: Tensor, scales: Tensor) -> Tensor:
        entries = self.matrix.take(indices[:, :, None] * len(self.matrix) + indices[:, None])
        return (entries * scales[:, None]).mul_(scales[:, :, None])

    def combine_rows(self, indices: Tensor, weights: Tensor) -> Tensor:
        return gather_weighted_sum(self.matrix, 0, indices, weights)


class LinearKernel(Kernel):
    """The linear kernel of float64 `x` [N, D], for when its Gram matrix is too large to store."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def compute_submatrices(self, indices: Tensor, scales: Tensor) -> Tensor:
        rows = self.x[indices].mul_(scales[..., None])
        return rows @ rows.mT

    def combine_rows(self, indices: Tensor, weights: Tensor) -> Tensor:
        return (weights[:, None] @ self.x[indices])[:, 0] @ self.x.T


class RBFKernel(Kernel):
    """The RBF kernel of centered `x` [N, D], evaluated on demand."""

    def __init__(self, x: Tensor, gamma: float) -> None:
        self.x = x
        self.gamma = gamma

    def compute_submatrices(self, indices: Tensor, scales: Tensor) -> Tensor:
        entries = torch.stack(
            [compute_rbf_kernel(rows, rows, self.gamma) for rows in self.x[indices].double()]
        )
        return entries.mul_(scales[:, None]).mul_(scales[:, :, None])

    def combine_rows(self, indices: Tensor, weights: Tensor) -> Tensor:
        outputs = [
            compute_rbf_expansion(self.x, self.x[working_set], row_weights, self.gamma)
            for working_set, row_weights in zip(indices, weights.to(self.x.dtype), strict=True)
        ]
        return torch.stack(outputs)


def compute_rbf_kernel(a: Tensor, b: Tensor, gamma: float | Tensor) -> Tensor:
    """Compute `exp(-gamma |a_i - b_j|^2)` for all pairs of rows.

    Center both inputs on the same point first: a large common offset causes cancellation.

    Args:
        a: Tensor [N, D].
        b: Tensor [M, D].
        gamma: The kernel coefficient, a scalar.

    Returns:
        Tensor [N, M], with values between `exp(-60)` and 1.
    """
    exponents = compute_inner_products(a, b * (2 * gamma), b.square().sum(1) * -gamma)
    exponents.sub_(a.square().sum(1, keepdim=True) * gamma)
    return exponents.clamp_(_MIN_EXPONENT, 0).exp_()


def compute_rbf_expansion(x: Tensor, support: Tensor, weights: Tensor, gamma: float) -> Tensor:
    """Compute `compute_rbf_kernel(x, support, gamma) @ weights` in bounded memory.

    Args:
        x: Tensor [N, D].
        support: Tensor [S, D].
        weights: Tensor [S] or [S, K].
        gamma: The kernel coefficient.

    Returns:
        Tensor [N] or [N, K].
    """
    outputs = x.new_empty(len(x), *weights.shape[1:])
    for chunk in iter_chunks(len(x), len(support), x.device, multiple=64):
        outputs[chunk] = compute_rbf_kernel(x[chunk], support, gamma) @ weights
    return outputs
