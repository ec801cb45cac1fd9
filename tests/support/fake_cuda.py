"""A fake CUDA device: tensors that compute on the CPU, but refuse to mix with CPU tensors.

They report a CUDA device, so code takes its GPU branches too.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

# An index that no real device has, so that nothing cached for this one reaches a real one.
FAKE_CUDA_DEVICE = torch.device("cuda", 99)


class FakeCudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu = FAKE_CUDA_DEVICE, True, False

    def __deepcopy__(self, memo):
        return self.clone()


def _list_tensors(value):
    if isinstance(value, tuple | list):
        return [x for item in value for x in _list_tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _cast(value, tensor_class):
    """Like torch's `tree_map`, which would take most of a fit's time."""
    if isinstance(value, tuple | list) and _list_tensors(value):
        return type(value)([_cast(item, tensor_class) for item in value])
    return value.as_subclass(tensor_class) if isinstance(value, torch.Tensor) else value


def _get_device_operands(name, args, kwargs):
    """The operands that CUDA requires on one device. CPU tensors may index GPU ones."""
    if name in ("copy_", "view_as", "expand_as") or name.startswith("new_"):
        return args[:1]
    if name in ("__getitem__", "__setitem__"):
        values = args[2:] if _list_tensors(args[1]) else ()
        return (args[0], values) if isinstance(args[0], FakeCudaTensor) else (args[:2], values)
    return args, [*kwargs.values()]


class _FakeCudaMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name in ("__set__", "_parse_to") or function == torch.Tensor.grad.__get__:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if name == "pin_memory":
            return args[0]
        if name in ("cpu", "cuda"):
            function, name, args = torch.Tensor.to, "to", (args[0], name)
        target = kwargs.get("device")
        if name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            target_is_tensor = isinstance(args[1], torch.Tensor)
            target = args[1].device if target_is_tensor else args[1]
            args = (args[0], args[1].dtype if target_is_tensor else "cpu", *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        operands = _list_tensors(_get_device_operands(name, args, kwargs))
        is_cuda = any(isinstance(x, FakeCudaTensor) for x in operands)
        if is_cuda and (name == "numpy" or any(x.ndim and x.is_cpu for x in operands)):
            raise RuntimeError(f"{name} mixes the devices cuda and cpu")
        if target is not None:
            is_cuda = torch.device(target).type == "cuda"
        if name == "to" and is_cuda != isinstance(args[0], FakeCudaTensor):
            kwargs["copy"] = True
        if any(isinstance(x, FakeCudaTensor) for x in _list_tensors([args, [*kwargs.values()]])):
            args = _cast(args, torch.Tensor)
            kwargs = {key: _cast(value, torch.Tensor) for key, value in kwargs.items()}
        result = function(*args, **kwargs)
        return _cast(result, FakeCudaTensor) if is_cuda else result


@contextmanager
def fake_cuda():
    with (
        _FakeCudaMode(),
        patch("torch.cuda.mem_get_info", return_value=(2**31, 2**32)),
        patch("torch.cuda.memory_stats", return_value={}),
        patch("torch.cuda.device_of", nullcontext),
    ):
        yield
