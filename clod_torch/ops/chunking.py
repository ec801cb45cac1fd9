"""Divides work into chunks, padded batches and threads, to suit the device."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache, wraps
from typing import Any

import torch

from clod_torch.ops.numerics import full_precision
from clod_torch.structures import ImageSize

_MAX_WORKERS = 4  # more threads would mostly wait for the GIL
_MIN_CHUNK_NUMEL = 1 << 21
_MAX_CHUNK_NUMEL = 1 << 28


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count to `thread_count` inside the context."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@full_precision
def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], device: torch.device
) -> list[R]:
    """Return `function` of each of `items`, in order.

    On a CPU, the intra-op threads are divided among several workers, because small ops
    parallelize poorly. On other devices the calls are sequential.
    """
    worker_count = min(torch.get_num_threads(), _MAX_WORKERS, len(items))
    if worker_count < 2 or device.type != "cpu":
        return [function(item) for item in items]
    threads_per_worker = torch.get_num_threads() // worker_count
    # A new thread inherits the intra-op thread count that was set last.
    with limit_threads(threads_per_worker), ThreadPoolExecutor(worker_count) as executor:
        return list(executor.map(full_precision(function), items))


@cache
def get_chunk_numel(device: torch.device) -> int:
    """Return the element count of a temporary that fits a CPU's cache, or saturates a GPU."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        # 32 float32 temporaries fit in the memory that is free at the first call.
        return min(max(free_bytes // (32 * 4), _MIN_CHUNK_NUMEL), _MAX_CHUNK_NUMEL)
    # glibc raises its mmap threshold to the largest freed block under 32 MB, and page-faults
    # every allocation above the threshold. Freeing one untouched block saves a sixth of the time.
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    return _MIN_CHUNK_NUMEL


def iter_chunks(
    count: int, numel_per_item: int, device: torch.device, multiple: int = 1
) -> Iterator[slice]:
    """Divide `range(count)` into slices of about `get_chunk_numel(device)` elements.

    Args:
        count: The number of items.
        numel_per_item: The number of temporary elements that one item needs.
        device: Where the items are processed.
        multiple: The length of every slice but the last is a positive multiple of this.
    """
    step = max(get_chunk_numel(device) // max(numel_per_item * multiple, 1), 1) * multiple
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def iter_padded_batches(
    sizes: Sequence[Sequence[int]], max_area: int, get_max_padding: Callable[[int], int]
) -> Iterator[list[int]]:
    """Group arrays of similar sizes into batches that will be padded to a common size.

    Args:
        sizes: The (height, width) of each array.
        max_area: The largest total area of a padded batch of several arrays.
        get_max_padding: Takes a batch's unpadded area, and returns the largest padding area.

    Yields:
        The indices of each batch, landscape arrays first and then by ascending size.
    """

    def get_sort_key(index: int) -> tuple[bool, int, int]:
        height, width = sizes[index]
        return height > width, height, width

    batch: list[int] = []
    batch_height = batch_width = unpadded_area = 0
    for index in sorted(range(len(sizes)), key=get_sort_key):
        height, width = sizes[index]
        batch_height, batch_width = max(batch_height, height), max(batch_width, width)
        unpadded_area += height * width
        padded_area = (len(batch) + 1) * batch_height * batch_width
        padding = padded_area - unpadded_area
        if batch and (padded_area > max_area or padding > get_max_padding(unpadded_area)):
            yield batch
            batch = []
            batch_height, batch_width, unpadded_area = height, width, height * width
        batch.append(index)
    if batch:
        yield batch


def iter_image_batches(sizes: Sequence[ImageSize], device: torch.device) -> Iterator[list[int]]:
    """Yield batches of image indices in which padding is at most half of the area."""
    return iter_padded_batches(sizes, get_chunk_numel(device) // 16, lambda area: area)


def cache_uniform_batches[R](function: Callable[..., R]) -> Callable[..., R]:
    """Memoize a function of per-image entries, for batches in which all entries are equal.

    For such a batch, `function` receives a single entry as its first argument, so its result must
    broadcast over the batch. Other batches are not cached.
    """
    cached_function = lru_cache(maxsize=8192)(function)

    @wraps(function)
    def wrapper(entries: Sequence[Any], *args: Any) -> R:
        if len(set(entries)) == 1:
            return cached_function((entries[0],), *args)
        return function(entries, *args)

    return wrapper
