"""A base class for modules whose learned state is in buffers that get their shapes from fitting."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from clod_torch.errors import ClodError


def _resize_buffers(
    module: nn.Module, state_dict: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    """Give each buffer its saved shape and dtype. Float16 is loaded as float32."""
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if (saved := state_dict.get(prefix + name)) is not None:
            dtype = torch.float32 if saved.dtype == torch.float16 else saved.dtype
            setattr(module, name, buffer.new_empty(saved.shape, dtype=dtype))


class FittedModule(nn.Module):
    """A module whose `load_state_dict` resizes its buffers, so that it loads while unfitted."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_resize_buffers)

    def register_empty_buffers(self, *names: str) -> None:
        """Register buffers that stay empty until the module is fitted or loaded."""
        for name in names:
            self.register_buffer(name, torch.empty(0, device="cpu"))

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def require_fitted(self, buffer: Tensor) -> None:
        """Raise `ClodError` if `buffer`, which fitting fills, is still empty."""
        if not buffer.numel():
            raise ClodError(f"this {type(self).__name__} has not been fitted")
