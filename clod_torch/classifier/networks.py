"""Prepares a timm model or the user's module for use as a frozen backbone."""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from clod_torch.errors import ClodError

#: The assumed stride of the last feature map of a network that is not a vision transformer.
_DEFAULT_STRIDE = 32
_IMAGENET_MEAN = 0.485, 0.456, 0.406
_IMAGENET_STD = 0.229, 0.224, 0.225
#: The timm families that accept only one image size, unless `dynamic_img_size` is set.
_TRANSFORMER_FAMILIES = ["vision_transformer", "deit", "eva"]


class Backbone(NamedTuple):
    """A network, and what it requires of its input.

    Attributes:
        network: Maps images [B, 3, H, W] to feature maps.
        stride: H and W must be multiples of this for the last map to cover the image exactly.
        mean: The RGB mean by which pixels in 0..1 are normalized.
        std: The RGB standard deviation, likewise.
    """

    network: nn.Module
    stride: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


def copy_module(module: nn.Module) -> Backbone:
    """Return a float32 copy of `module` on the CPU, which takes ImageNet's normalization."""
    network = copy.deepcopy(module).to("cpu", torch.float32)
    return Backbone(network, _DEFAULT_STRIDE, _IMAGENET_MEAN, _IMAGENET_STD)


def load_timm_model(name: str, stage_count: int, *, pretrained: bool) -> Backbone:
    """Return the timm model `name`, which outputs its last `stage_count` feature maps."""
    try:
        import timm
    except ImportError as error:
        raise ClodError(
            f"classifier.backbone={name} needs timm: pip install 'clod-torch[timm]'"
        ) from error
    name = name.removeprefix("timm/")
    if not timm.is_model(name) or ":" in name or "/" in name:
        raise ClodError(f"classifier.backbone: timm has no model {name}")
    options: dict[str, Any] = {"out_indices": tuple(range(-stage_count, 0))}
    is_transformer = timm.models.is_model_in_modules(name, _TRANSFORMER_FAMILIES)
    if is_transformer:
        options["dynamic_img_size"] = True
    try:
        network: Any = timm.create_model(name, pretrained, features_only=True, **options)
    except Exception as error:  # timm and the hub client raise many exception types
        cause = str(error).partition("\n")[0]
        raise ClodError(f"classifier.backbone: cannot load {name}: {cause}") from error
    # Otherwise every forward pass would convert the kernels to the images' memory format.
    network.to(memory_format=torch.channels_last)
    stride = network.feature_info.reduction(-1) if is_transformer else _DEFAULT_STRIDE
    return Backbone(network, stride, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
