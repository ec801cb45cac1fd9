"""The private torch APIs that the package uses, each behind a check that it exists."""

import torch
from torch import Tensor

#: Whether `matmul_int8` may be called.
HAS_INT8_MATMUL = hasattr(torch, "_int_mm")


def matmul_int8(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T` in int32, for int8 `a` [N, D] and `b` [M, D] on a CPU."""
    return torch._int_mm(a, b.T)


def get_tensor_version(tensor: Tensor) -> object:
    """Return a value that changes when `tensor` is modified in place.

    An inference tensor has no version counter, so its value is constant. If torch had no counters
    at all, no two values would be equal.
    """
    return None if tensor.is_inference() else getattr(tensor, "_version", object())
