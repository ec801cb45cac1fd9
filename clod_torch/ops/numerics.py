"""Floating-point precision, seeded permutations, and the linear maps that other ops build on."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from inspect import isgeneratorfunction
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.torch_private import HAS_INT8_MATMUL

_MIN_CONVOLUTION_PRODUCTS = 1 << 24


class _Float32Guard:
    """Overrides the user's reduced-precision settings while any thread is inside an op.

    Those settings are process-wide, so the first thread to enter saves them and the last to leave
    restores them. Torch's defaults need no change: no op calls cuDNN in float32.
    """

    def __init__(self) -> None:
        self._lock, self._depth, self._restore = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        backends: Any = torch.backends
        with self._lock:
            self._depth += 1
            if self._depth > 1:
                return
            for flags in backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul:
                if (precision := flags.fp32_precision) not in ("ieee", "none"):
                    flags.fp32_precision = "none"  # it now reads as the value that it inherits
                    saved = "none" if flags.fp32_precision == precision else precision
                    self._restore.callback(setattr, flags, "fp32_precision", saved)
                    flags.fp32_precision = "ieee"

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._restore.close()


_FLOAT32_GUARD = _Float32Guard()


@contextmanager
def _enter_full_precision() -> Iterator[None]:
    with torch.no_grad(), _FLOAT32_GUARD, ExitStack() as contexts:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                contexts.enter_context(torch.autocast(device, enabled=False))
        yield


def full_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run without autograd, autocast or TF32.

    The caller of a generator function keeps its settings between the items.
    """
    if not isgeneratorfunction(function):
        return _enter_full_precision()(function)
    get_next = _enter_full_precision()(next)

    @wraps(function)
    def iterate(*args: P.args, **kwargs: P.kwargs) -> Iterator[Any]:
        iterator, sentinel = function(*args, **kwargs), object()
        while (item := get_next(iterator, sentinel)) is not sentinel:
            yield item

    return cast(Callable[P, R], iterate)


def _has_cpu_feature(device: torch.device, feature: str) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get(feature))


@cache
def get_low_precision_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest floating-point dtype on `device`, for approximate searches."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if _has_cpu_feature(device, "avx512_bf16") else torch.float32


def get_floating_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return `dtype`, or its replacement in ops that have no int8 implementation."""
    return dtype if dtype.is_floating_point else get_low_precision_dtype(device)


@cache
def has_fast_int8_matmul(device: torch.device) -> bool:
    """Return whether `matmul_int8` is about four times as fast as float32 on `device`."""
    return _has_cpu_feature(device, "avx512_vnni") and HAS_INT8_MATMUL


def make_permutation(count: int, seed: int, device: torch.device | str = "cpu") -> Tensor:
    """Return a random permutation of `range(count)` that depends only on `seed`."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(count, generator=generator, device="cpu").to(device)


def gather_weighted_sum(x: Tensor, dim: int, index: Tensor, weight: Tensor) -> Tensor:
    """Multiply one dimension of `x` by a sparse matrix with T entries in each row.

    Args:
        x: Any tensor.
        dim: The dimension to transform.
        index: [M, T], or [B, M, T] for a different matrix for each item of the batch `x`.
        weight: The same shape as `index`.

    Returns:
        `x` with length M along `dim`: output m is the sum of `weight[m, t] * x[index[m, t]]`.
    """
    if index.ndim == 3 and len(index) > 1:
        item_offsets = torch.arange(len(x), device=x.device)[:, None, None] * x.shape[dim]
        rows, flat_index = x.movedim(dim, 1).flatten(0, 1), (index + item_offsets).flatten(0, 1)
        sums = gather_weighted_sum(rows, 0, flat_index, weight.flatten(0, 1))
        return sums.unflatten(0, index.shape[:2]).movedim(1, dim)
    index, weight = index.flatten(0, -2), weight.flatten(0, -2)
    x = x.movedim(dim, 0)
    rows = x.reshape(len(x), -1).contiguous()
    sums = F.embedding_bag(index, rows, per_sample_weights=weight.to(x.dtype), mode="sum")
    return sums.view(-1, *x.shape[1:]).movedim(0, dim)


def sum_tensors(terms: Sequence[Tensor]) -> Tensor:
    """Add `terms`. This is faster than `sum` over a dimension whose stride overlaps the others."""
    total = terms[0].clone()
    for term in terms[1:]:
        total += term
    return total


def compute_inner_products(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b.T + bias` for `a` [N, D], `b` [M, D] and `bias` [M].

    Large CPU products run as a 1 x 1 convolution: torch's BLAS leaves half of an AMD
    core's vector width unused, and its convolutions do not.
    """
    is_large = a.numel() * len(b) >= _MIN_CONVOLUTION_PRODUCTS
    if a.device.type != "cpu" or a.dtype != torch.float32 or not is_large:
        return F.linear(a, b, bias)
    if len(a) < len(b):  # kernels are repacked at every call, so they are the smaller operand
        products = compute_inner_products(b, a).T
        return products if bias is None else products.add_(bias)
    image = a.contiguous()[None, :, None].permute(0, 3, 1, 2)
    kernels = b.contiguous()[:, None, None].permute(0, 3, 1, 2)
    # Dilation does not change the result, but keeps a single thread from falling back to BLAS.
    return F.conv2d(image, kernels, bias, dilation=2)[0, :, :, 0].T
