"""Ops run in full precision, and leave torch's process-wide settings as they found them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import make_random_image
from torch import nn

from clod_torch import BackboneClassifier, ops
from clod_torch.ops.numerics import full_precision

MATMUL = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def _restore_precision():
    yield
    torch.backends.fp32_precision = MATMUL.fp32_precision = "none"


def test_overlapping_threads_keep_full_precision():
    MATMUL.fp32_precision = "tf32"
    first_entered, second_entered = threading.Event(), threading.Event()

    @full_precision
    def run_first():
        first_entered.set()
        assert second_entered.wait(30)

    @full_precision
    def run_second(first):
        second_entered.set()
        first.result()
        return MATMUL.fp32_precision

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_first)
        assert first_entered.wait(30) and run_second(first) == "ieee"
    assert MATMUL.fp32_precision == "tf32" and torch.is_grad_enabled()


def test_an_inherited_setting_stays_inherited():
    torch.backends.fp32_precision = "tf32"
    ops.hog(make_random_image(32, 32))
    assert MATMUL.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert MATMUL.fp32_precision == torch.backends.mkldnn.conv.fp32_precision == "ieee"


def test_a_backbone_may_use_cudnn_flags():
    class Network(nn.AvgPool2d):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(x)

    classifier = BackboneClassifier(["a"], Network(32), backbone_side=64)
    assert classifier.encode([make_random_image(64, 64)])[0]["maps.0"].shape == (2, 2, 3)
