"""Per-image tasks: threads load the inputs, and the calling thread processes them in batches."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from clod_torch.detector import DeformablePartDetector
from clod_torch.engine.cache import Cache, CacheRecord, compute_fingerprint
from clod_torch.errors import ClodError
from clod_torch.io.images import (
    CONTENT_ID_LENGTH,
    check_header,
    check_size,
    hash_image_file,
    read_image,
)
from clod_torch.ops.dispatch import describe_backend
from clod_torch.ops.image import get_image_size
from clod_torch.structures import ImageSize, Sample, move_tensors

_MIN_LOADER_THREADS, _MAX_LOADER_THREADS = 2, 8


@dataclass(frozen=True)
class ImageRecord:
    """An image file that is known to decode.

    Attributes:
        path: The file.
        size: The size of the decoded image.
        digest: A hash of the file's contents and of `size`. It keys the cache and seeds sampling.
        content_id: `get_content_id` of the file.
        arguments: A task's additional inputs for this image.
    """

    path: Path
    size: ImageSize
    digest: str
    content_id: str
    arguments: CacheRecord = field(default_factory=dict)

    @classmethod
    def from_digest(cls, path: Path, size: ImageSize, file_digest: str) -> Self:
        """Return the record of a file whose SHA-256 is `file_digest`."""
        digest = compute_fingerprint(file_digest, size.width, size.height)
        return cls(path, size, digest, file_digest[:CONTENT_ID_LENGTH])

    def with_arguments(self, arguments: CacheRecord) -> ImageRecord:
        """Return a copy with other `arguments`."""
        return ImageRecord(self.path, self.size, self.digest, self.content_id, arguments)


class LoadedBatch(NamedTuple):
    """The arguments of `ImageTask.process_batch`."""

    items: Sequence[Any]
    inputs: list[Any]


class ImageTask:
    """A computation with one result for each item. An item describes one image."""

    #: Subclasses raise this if their work is mostly overhead, or is threaded by item.
    min_batch_size = 1

    def load_input(self, item: Any) -> Any:
        """Load the input of one item. It is called in a loader thread."""
        raise NotImplementedError

    def process_batch(self, items: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Return the results of `items`, given the result of `load_input` for each."""
        return list(inputs)

    def run(self, items: Sequence[Any], batch_size: int) -> Iterator[Any]:
        """Yield the results in order, while threads load the next batch.

        At most two batches of inputs, plus one input, are in memory. Closing the iterator cancels
        the loads that have not started.
        """
        with closing(self.iter_batches(items, batch_size)) as batches:
            # A loop variable would keep a batch's inputs alive while the next ones are loaded.
            yield from chain.from_iterable(starmap(self.process_batch, batches))

    def iter_batches(self, items: Sequence[Any], batch_size: int) -> Generator[LoadedBatch]:
        """Yield batches of `items` with their inputs, while threads load the next batch."""
        pool = ThreadPoolExecutor(min(max(batch_size, _MIN_LOADER_THREADS), _MAX_LOADER_THREADS))
        batch_size = max(batch_size, self.min_batch_size)
        try:
            inputs = pool.map(self.load_input, items, buffersize=batch_size + 1)
            for start in range(0, len(items), batch_size):
                batch = items[start : start + batch_size]
                yield LoadedBatch(batch, list(islice(inputs, len(batch))))
        finally:
            pool.shutdown(cancel_futures=True)


class InspectTask(ImageTask):
    """Returns a `Sample`'s `ImageRecord`, or the `ClodError` that makes its image unusable."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    def load_input(self, item: Sample) -> ImageRecord | ClodError:
        try:
            check_header(item.path)
            file_digest = hash_image_file(item.path)
            key = compute_fingerprint("image size", file_digest, item.size)
            record = self.cache.get(key)
            if record is None:
                size = get_image_size(read_image(item.path, item.size))
            else:
                size = ImageSize(*record["size"].tolist())
            check_size(item.path, size, item.size)
        except ClodError as error:
            return error
        if record is None:  # A write error is not this image's, so it is raised.
            self.cache.put(key, {"size": torch.tensor(size, device="cpu")})
        return ImageRecord.from_digest(item.path, size, file_digest)


class _CacheLookup(NamedTuple):
    """On a hit, the cached `record`. On a miss, the image or what the source task fetched."""

    record: CacheRecord | None
    source_input: Any = None


class CachedImageTask(ImageTask):
    """A task whose results are cached by image. Subclasses implement `compute`.

    Args:
        identity: Everything that determines a result, apart from the `ImageRecord` and `source`.
            `compute_fingerprint` must accept it.
        cache: Where results are stored, or None to store nothing.
        source: The task whose results are this task's inputs. It runs only on a cache miss.
            Default: the inputs are the decoded images.
    """

    #: Whether it needs `ImageRecord.arguments` when it is the source of another task.
    takes_arguments = False

    def __init__(
        self, identity: Any, cache: Cache | None, source: CachedImageTask | None = None
    ) -> None:
        source_identity = source.identity if source else None
        self.identity: str = compute_fingerprint(type(self).__name__, identity, source_identity)
        self.cache, self.source = cache, source

    def compute(self, items: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        """Return each item's result. `inputs` are `source`'s results, or uint8 [3, H, W] images."""
        raise NotImplementedError

    def get_key(self, item: ImageRecord) -> str:
        """Return the cache key of the result for `item`."""
        return compute_fingerprint(self.identity, item.digest, item.arguments)

    def load_input(self, item: ImageRecord) -> _CacheLookup:
        if self.cache and (record := self.cache.get(self.get_key(item))) is not None:
            return _CacheLookup(record)
        if self.source:
            return _CacheLookup(None, self.source.load_input(self._make_source_item(item)))
        return _CacheLookup(None, read_image(item.path, item.size))

    def process_batch(
        self, items: Sequence[ImageRecord], inputs: Sequence[_CacheLookup]
    ) -> list[CacheRecord]:
        miss_indices = [index for index, lookup in enumerate(inputs) if lookup.record is None]
        computed = self._compute_and_store(
            [items[index] for index in miss_indices],
            [inputs[index].source_input for index in miss_indices],
        )
        records = iter(computed)
        return [next(records) if lookup.record is None else lookup.record for lookup in inputs]

    def _compute_and_store(
        self, items: Sequence[ImageRecord], inputs: Sequence[Any]
    ) -> list[CacheRecord]:
        if not items:
            return []
        if self.source:
            source_items = [self._make_source_item(item) for item in items]
            inputs = self.source.process_batch(source_items, inputs)
        records = []
        for item, record in zip(items, self.compute(items, inputs), strict=True):
            records.append(move_tensors(record, "cpu"))
            if self.cache:
                self.cache.put(self.get_key(item), records[-1])
        return records

    def _make_source_item(self, item: ImageRecord) -> ImageRecord:
        """Drop the arguments that `source` does not take, so that its cache key omits them."""
        return item if self.source and self.source.takes_arguments else item.with_arguments({})


class DetectTask(CachedImageTask):
    """Returns each image's candidates, as `Detections`.

    Args:
        detector: A DPM, or an external detector. The code of an external detector has no
            fingerprint, so its results are never cached.
        cache: Where a DPM's results are stored.
        parts: Whether a DPM also returns `parts` and `components`.
    """

    def __init__(self, detector: nn.Module, cache: Cache, *, parts: bool = False) -> None:
        if isinstance(detector, DeformablePartDetector):
            identity = detector, detector.settings, parts, describe_backend(detector.device)
            super().__init__(identity, cache)
            self.min_batch_size = 8
        else:
            super().__init__(None, None)
        self.detector = detector
        self._detector_options = {"parts": True} if parts else {}

    def compute(self, items: Sequence[ImageRecord], inputs: Sequence[Any]) -> list[CacheRecord]:
        return list(self.detector(inputs, **self._detector_options))
