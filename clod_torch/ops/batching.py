"""Divides a list of images into batches that fit in the device's memory or cache."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.ops.chunking import iter_image_batches, map_in_threads
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.image import get_image_size
from clod_torch.ops.image_batch import ImageBatch
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import split_by_cost
from clod_torch.structures import ImageSize

#: Returns the peak memory, in bytes, that processing an image of this size adds to a batch.
MemoryEstimator = Callable[[ImageSize], float]

_FREE_MEMORY_FRACTION = 0.7
_MAX_BATCH_BYTES = 24 << 30  # larger batches are no faster
_BYTES_PER_INPUT_PIXEL = 40  # the packed pixels, and the temporaries of their conversion


def get_memory_budget(device: torch.device) -> float:
    """Return the number of bytes that one batch may use on `device`."""
    if device.type != "cuda":
        return _MAX_BATCH_BYTES
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    return min(_FREE_MEMORY_FRACTION * free_bytes, _MAX_BATCH_BYTES)


def _plan_batches(
    sizes: Sequence[ImageSize], device: torch.device, estimate_memory: MemoryEstimator
) -> list[list[int]]:
    if len(sizes) <= 1:
        return [[0]] * len(sizes)
    if not get_kernels(device):  # plain torch pads a batch, so it needs images of similar sizes
        return list(iter_image_batches(sizes, device))
    costs = {size: _BYTES_PER_INPUT_PIXEL * size.area + estimate_memory(size) for size in {*sizes}}
    slices = split_by_cost([costs[size] for size in sizes], get_memory_budget(device))
    return [list(range(len(sizes))[rows]) for rows in slices]


@full_precision
def map_batches[T](
    function: Callable[[ImageBatch, list[int]], Sequence[T]],
    images: Sequence[Tensor],
    device: torch.device,
    estimate_memory: MemoryEstimator,
) -> list[T]:
    """Apply `function` to batches of `images`, and return its results in the images' order.

    On a CPU, several batches run at once in threads. On a GPU, an out-of-memory error halves the
    batch size for the remaining images.

    Args:
        function: Takes a batch and its images' indices, and returns one result for each image.
        images: Tensors [1 or 3, H, W] of any sizes, uint8 or float in 0..1, on any device.
        device: Where the batches are processed.
        estimate_memory: The peak bytes for one image. It sizes the Triton back end's batches.
    """

    def run_batch(indices: list[int]) -> list[tuple[int, T]]:
        try:
            batch = ImageBatch.pack([images[index] for index in indices], device)
        except ClodError as error:  # the range of floats is checked once for the whole batch
            raise ClodError(f"images: {error}") from error
        return list(zip(indices, function(batch, indices), strict=True))

    sizes = [get_image_size(image) for image in images]
    batches = _plan_batches(sizes, device, estimate_memory)
    if device.type == "cpu" and not get_kernels(device):
        outputs = map_in_threads(run_batch, batches, device)
    else:
        outputs = _run_with_halving(run_batch, batches, sizes, device)
    results = dict(chain.from_iterable(outputs))
    return [results[index] for index in range(len(images))]


def _run_with_halving[T](
    run_batch: Callable[[list[int]], T],
    batches: list[list[int]],
    sizes: Sequence[ImageSize],
    device: torch.device,
) -> list[T]:
    """Run each batch, splitting the remaining ones after an out-of-memory error."""
    pending = deque(batches)
    outputs = []
    while pending:
        try:
            outputs.append(run_batch(pending[0]))
            pending.popleft()
        except torch.OutOfMemoryError as error:
            if len(pending[0]) == 1:
                height, width = sizes[pending[0][0]]
                raise ClodError(
                    f"{device} is out of memory for one image of {width} x {height} pixels"
                ) from error
            batch_size = (len(pending[0]) + 1) // 2
            pending = deque(
                batch[start : start + batch_size]
                for batch in pending
                for start in range(0, len(batch), batch_size)
            )
    return outputs
