"""Keeps `torch.compile` from tracing the models."""

import sys
from collections.abc import Callable
from functools import wraps

import torch


def run_eagerly[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run eagerly under `torch.compile`.

    The models' shapes depend on their data, so tracing them takes minutes and is repeated for
    each image. Unlike `torch.compiler.disable`, this never imports Dynamo, which takes seconds.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # `is_compiling()` is false in a frame that Dynamo skips, whose callees it still traces.
        if "torch._dynamo" in sys.modules:
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
