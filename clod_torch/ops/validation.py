"""Argument handling that the public ops share: checks that name the argument, and empty batches."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from clod_torch.errors import ClodError

#: The dtype classes that a specification may start with.
_DTYPE_PREDICATES: dict[str, Callable[[Tensor], bool]] = {
    "": lambda tensor: True,
    "float": Tensor.is_floating_point,
    "integer": lambda tensor: not tensor.is_floating_point(),
    "bool": lambda tensor: tensor.dtype == torch.bool,
}


class _TensorSpec:
    """A specification such as "float [..., N, 4]": a dtype class, and named or fixed sizes."""

    def __init__(self, text: str) -> None:
        dtype, _, shape = text.partition("[")
        self.text, self.has_valid_dtype = text, _DTYPE_PREDICATES[dtype.strip()]
        self.dimensions = shape.removesuffix("]").split(", ")
        self.has_batch_dimensions = self.dimensions[0] == "..."
        self.dimensions = self.dimensions[self.has_batch_dimensions :]

    def matches(self, tensor: Tensor, sizes: dict[str, int]) -> bool:
        """Return whether `tensor` matches. The sizes that it defines are added to `sizes`."""
        batch_ndim = tensor.ndim - len(self.dimensions)
        if batch_ndim < 0 or (batch_ndim and not self.has_batch_dimensions):
            return False
        return self.has_valid_dtype(tensor) and all(
            size == (int(name) if name.isdecimal() else sizes.setdefault(name, size))
            for name, size in zip(self.dimensions, tensor.shape[batch_ndim:], strict=True)
        )


def _check_tensors(op_name: str, specs: dict[str, _TensorSpec], values: dict[str, Any]) -> None:
    sizes: dict[str, int] = {}
    first_name = next(iter(values))
    for name, value in values.items():
        spec, known_sizes = specs[name], sizes.copy()
        if not isinstance(value, Tensor):
            raise ClodError(
                f"{op_name}: {name} must be a torch.Tensor, {spec.text}, "
                f"not a {type(value).__name__}"
            )
        if not spec.matches(value, sizes):
            bound = "".join(f", {k} = {n}" for k, n in known_sizes.items() if k in spec.dimensions)
            raise ClodError(
                f"{op_name}: {name} must be {spec.text}{bound}, "
                f"not {value.dtype} {list(value.shape)}"
            )
        if value.device != values[first_name].device:
            raise ClodError(
                f"{op_name}: {name} is on the device {value.device}, "
                f"but {first_name} is on {values[first_name].device}"
            )


def check_tensors[**P, R](**specs: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate an op to check the type, dtype, shape and device of its tensor arguments.

    Args:
        specs: For each tensor parameter, an optional dtype class (`float`, `integer` or `bool`)
            and a shape, as in "float [..., N, 4]". A name must have one size in all arguments.
            A parameter whose default is None may be None.
    """
    parsed_specs = {name: _TensorSpec(text) for name, text in specs.items()}

    def decorate(op: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(op).parameters
        optional_names = {name for name in specs if parameters[name].default is None}
        op_name = op.__qualname__.removesuffix(".__init__")

        @wraps(op)
        def check_and_call(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = dict(zip(parameters, args, strict=False)) | kwargs
            values = {
                name: arguments[name]
                for name in specs
                if name in arguments and not (arguments[name] is None and name in optional_names)
            }
            if values:
                _check_tensors(op_name, parsed_specs, values)
            return op(*args, **kwargs)

        return check_and_call

    return decorate


def check_range(op_name: str, minimum: int, maximum: float = float("inf"), **values: Any) -> None:
    """Raise `ClodError` unless each value, or each item of a list, is an integer in the range."""
    for name, value in values.items():
        items = value if isinstance(value, list | tuple) else [value]
        if not all(hasattr(item, "__index__") and minimum <= item <= maximum for item in items):
            limit = f"at least {minimum}" if maximum == float("inf") else f"{minimum} to {maximum}"
            raise ClodError(f"{op_name}: {name} takes integers of {limit}, not {value}")


def _select_batch(result: Any, index: tuple[slice, ...]) -> Any:
    """Index each tensor in `result`, except tables [N, 2] of points, which all images share."""
    if isinstance(result, Tensor):
        return result[index] if result.ndim > 2 else result
    if isinstance(result, list):
        return [_select_batch(item, index) for item in result]
    if isinstance(result, tuple):
        return type(result)(*(_select_batch(item, index) for item in result))
    return result


def allow_empty_batch[**P, R](item_ndim: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate an op whose first argument is a batch of items with `item_ndim` dimensions.

    For an empty batch, the op runs on one item of zeros, which determines the result's shape.
    """

    def decorate(op: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(op)
        batch_name = next(iter(signature.parameters))

        @wraps(op)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            batch = args[0] if args else kwargs.get(batch_name)
            if not isinstance(batch, Tensor) or all(batch_shape := batch.shape[:-item_ndim]):
                return op(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            shape = [max(size, 1) for size in batch_shape] + [*batch.shape[-item_ndim:]]
            bound.arguments[batch_name] = batch.new_zeros(shape)
            return _select_batch(op(*bound.args, **bound.kwargs), tuple(map(slice, batch_shape)))

        return call

    return decorate
