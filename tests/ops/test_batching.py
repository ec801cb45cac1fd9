import pytest
import torch
from helpers import make_random_image

from clod_torch import ClodError
from clod_torch.ops import batching

CPU = torch.device("cpu")


@pytest.fixture
def limited_memory(monkeypatch):
    """Plan batches as the Triton back end does, with 1 MB of memory."""
    monkeypatch.setattr(batching, "get_kernels", lambda device: True)
    monkeypatch.setattr(batching, "get_memory_budget", lambda device: 10**6)


def test_map_batches_sizes_batches_by_estimated_memory(limited_memory):
    images = (
        [make_random_image(10, 10)] * 25
        + [make_random_image(100, 100)]
        + [make_random_image(20, 20)] * 3
    )
    batch_sizes = batching.map_batches(
        lambda batch, indices: [len(batch)] * len(batch), images, CPU, lambda size: 960 * size.area
    )
    assert batch_sizes == [10] * 20 + [5] * 5 + [1] + [2, 2, 1]


def test_map_batches_halves_batches_after_out_of_memory_error(limited_memory):
    attempted_sizes = []

    def run_batch(batch, indices):
        attempted_sizes.append(len(batch))
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError
        return indices

    images = [make_random_image(10, 10)] * 20
    max_batch_size = 3
    assert batching.map_batches(run_batch, images, CPU, lambda size: 96_000) == [*range(20)]
    assert attempted_sizes == [10, 5] + [3, 2] * 4
    max_batch_size = 0
    with pytest.raises(ClodError, match="out of memory for one image of 10 x 10"):
        batching.map_batches(run_batch, images, CPU, lambda size: 96_000)
