"""Correlation algorithms that are faster than `conv2d` on a CPU."""

import torch
from torch import Tensor

from clod_torch.ops.backends.cpu.winograd import WinogradCorrelator
from clod_torch.ops.dpm.column_correlation import (
    ColumnCorrelator,
    Im2colCorrelator,
    RowWiseCorrelator,
)
from clod_torch.ops.torch_private import matmul_int8

_MAX_ROW_WISE_INT8_KERNELS = 96
_MIN_WINOGRAD_KERNELS = 65


def create_correlator(kernels: Tensor) -> ColumnCorrelator | None:
    """Return a correlator for `kernels` [N, h, C], or None if this back end has no faster one.

    Int8 kernels take int8 maps, and give int32 responses.
    """
    kernel_count, height, _ = kernels.shape
    if kernels.dtype == torch.int8:
        if kernel_count > _MAX_ROW_WISE_INT8_KERNELS:
            return Im2colCorrelator(kernels, matmul_int8)
        return RowWiseCorrelator(kernels, matmul_int8)
    is_large_float32 = kernels.dtype == torch.float32 and kernel_count >= _MIN_WINOGRAD_KERNELS
    return WinogradCorrelator(kernels) if is_large_float32 and 4 <= height <= 6 else None
