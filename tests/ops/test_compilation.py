import subprocess
import sys

import torch
from helpers import make_random_image
from torch.testing import assert_close


def test_compiled_models_run_eagerly(model):
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    def rescore_candidates(images):
        return model.rescore(images, model.detector(images))

    images = [make_random_image(90, 120)]
    for function in model, model.detector, model.classifier, rescore_candidates:
        actual = torch.compile(function, backend=record_graph)(images)
        assert_close(actual, function(images), atol=0, rtol=0)
    assert graphs == []


def test_inference_does_not_import_dynamo():
    source = (
        "import sys, torch, clod_torch; clod_torch.CLOD.pretrained()([torch.rand(3, 48, 48)]); "
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", source], timeout=300).returncode == 0
