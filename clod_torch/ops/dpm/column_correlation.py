"""Valid correlation of channels-last maps [B, H, W, C] with kernels that are one column wide.

`FilterBank` concatenates a filter's columns along the channels, which leaves this problem.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.numerics import sum_tensors

#: Returns `a @ b.T` for `a` [N, D] and `b` [M, D].
Matmul = Callable[[Tensor, Tensor], Tensor]


class ColumnCorrelator(Protocol):
    """An algorithm that holds N kernels [N, h, C]."""

    def prepare(self, maps: Tensor) -> Any:
        """Transform maps [B, H, W, C] once, for any number of calls of `correlate`."""

    def correlate(self, prepared: Any, kernel_slice: slice) -> Tensor:
        """Return the responses [B, H - h + 1, W, n] of the n kernels in `kernel_slice`."""


def conv2d_channels_last(maps: Tensor, kernels: Tensor, **options: Any) -> Tensor:
    """Return `conv2d` of `maps` [B, H, W, C] with `kernels` [N, h, w, C], channels last."""
    responses = F.conv2d(maps.permute(0, 3, 1, 2), kernels.permute(0, 3, 1, 2), **options)
    return responses.permute(0, 2, 3, 1)


class DirectCorrelator:
    """Calls `conv2d`."""

    def __init__(self, kernels: Tensor) -> None:
        self.kernels = kernels.contiguous()

    def prepare(self, maps: Tensor) -> Tensor:
        return maps

    def correlate(self, prepared: Tensor, kernel_slice: slice) -> Tensor:
        return conv2d_channels_last(prepared, self.kernels[kernel_slice, :, None])


class RowWiseCorrelator:
    """Multiplies by each kernel row separately, for too few kernels to fill vector registers."""

    def __init__(self, kernels: Tensor, matmul: Matmul = F.linear) -> None:
        self.kernels, self.matmul = kernels.contiguous(), matmul

    def prepare(self, maps: Tensor) -> Tensor:
        return maps

    def correlate(self, prepared: Tensor, kernel_slice: slice) -> Tensor:
        kernel_rows = self.kernels[kernel_slice].transpose(0, 1)
        products = self.matmul(kernel_rows.flatten(0, 1), prepared.flatten(0, 2))
        products = products.view(*kernel_rows.shape[:2], *prepared.shape[:3])
        output_height = prepared.shape[1] - len(kernel_rows) + 1
        terms = [term.narrow(2, row, output_height) for row, term in enumerate(products)]
        return sum_tensors(terms).permute(1, 2, 3, 0)


class Im2colCorrelator:
    """Unfolds the maps and takes one matrix product, for many kernels."""

    def __init__(self, kernels: Tensor, matmul: Matmul = F.linear) -> None:
        self.kernels, self.matmul = kernels.contiguous(), matmul

    def prepare(self, maps: Tensor) -> Tensor:
        return torch.cat(maps.unfold(1, self.kernels.shape[1], 1).unbind(4), 3)

    def correlate(self, prepared: Tensor, kernel_slice: slice) -> Tensor:
        products = self.matmul(prepared.flatten(0, 2), self.kernels[kernel_slice].flatten(1))
        return products.unflatten(0, prepared.shape[:3])
