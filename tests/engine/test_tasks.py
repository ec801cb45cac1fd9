"""`ImageTask.run` prefetches a bounded number of inputs."""

import threading
import time
import weakref

import pytest
import torch

from clod_torch.engine.tasks import ImageTask


class SquareTask(ImageTask):
    """Records the fetched items, the batches, and the most inputs that were in memory."""

    def __init__(self):
        self.fetched_items, self.batches = [], []
        self.live_inputs = weakref.WeakValueDictionary()
        self.max_live_count = 0
        self.lock = threading.Lock()

    def load_input(self, item):
        value = torch.tensor(item)
        with self.lock:
            self.fetched_items.append(item)
            self.live_inputs[item] = value
            self.max_live_count = max(self.max_live_count, len(self.live_inputs))
        return value

    def process_batch(self, items, inputs):
        time.sleep(0.01)  # lets the loader threads fill the buffer
        self.batches.append(list(items))
        return [int(value) ** 2 for value in inputs]


@pytest.mark.parametrize("item_count", [0, 3, 42])
def test_run_yields_results_in_order_with_bounded_memory(item_count):
    task, items = SquareTask(), list(range(item_count))
    assert list(task.run(items, 4)) == [item**2 for item in items]
    assert task.batches == [items[start : start + 4] for start in range(0, item_count, 4)]
    assert task.max_live_count <= 2 * 4 + 1


def test_closing_the_iterator_stops_the_loader_threads():
    task, initial_threads = SquareTask(), set(threading.enumerate())
    results = task.run(range(1000), 4)
    assert next(results) == 0
    results.close()
    assert set(threading.enumerate()) <= initial_threads
    assert len(task.fetched_items) <= 2 * 4 + 1
