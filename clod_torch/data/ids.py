"""Image ids, and the references by which lists and results files name images."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from clod_torch.errors import ClodError
from clod_torch.io.coco import IMAGE_ID_PREFIX, normalize_id
from clod_torch.io.files import read_lines
from clod_torch.io.images import IMAGE_SUFFIXES
from clod_torch.io.voc import PRESENCE_FLAGS

_MAX_LISTED_NAMES = 8

#: Receives a reference, the index of the image that it is taken to mean, and the indices of all
#: the images that it matches. Raises `ClodError` if that choice is not safe.
AmbiguityCheck = Callable[[str, int, Sequence[int]], None]


def make_image_ids(paths: Sequence[Path]) -> list[str]:
    """Return each file's stem or, where stems collide, the shortest distinct end of its path."""
    ids = [path.stem for path in paths]
    depth = 0
    while duplicates := {image_id for image_id, count in Counter(ids).items() if count > 1}:
        depth += 1
        if depth > max(len(path.parts) for path in paths):
            raise ClodError(f"the image {duplicates.pop()} is listed twice")
        for index, path in enumerate(paths):
            if ids[index] in duplicates:
                ids[index] = "/".join(path.parts[-depth:]).lstrip("/")
    return ids


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` followed by `noun`, or by its `plural`, which defaults to `noun` plus "s"."""
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"


def format_name_list(names: Iterable[object]) -> str:
    """Return the first few names, and the count of the rest, for a message."""
    texts = [str(name) for name in names]
    omitted_count = len(texts) - _MAX_LISTED_NAMES
    ending = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(texts[:_MAX_LISTED_NAMES]) + ending


def is_coco_id(reference: str) -> bool:
    """Return whether `reference` is an integer COCO id, such as "image_id:5", and not a name."""
    prefix, separator, number = reference.partition(":")
    return prefix + separator == IMAGE_ID_PREFIX and number.removeprefix("-").isdecimal()


def _list_lookup_keys(name: str) -> list[str]:
    """Return a name's keys, from the most specific to the least.

    They are the whole path and each shorter end of it, each with and without an image suffix, and
    last the value of a numeric stem.
    """
    text = unicodedata.normalize("NFC", name).replace("\\", "/")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    suffix = text[text.rfind(".") :]
    has_image_suffix = suffix.lower() in IMAGE_SUFFIXES
    keys = []
    for start in range(len(parts)):
        keys.append("/".join(parts[start:]))
        if has_image_suffix:
            keys.append(keys[-1].removesuffix(suffix))
    if keys and keys[-1].isdecimal():
        keys.append(f"/{keys[-1].lstrip('0')}")  # no path key starts with a slash
    return keys


class ImageIndex:
    """Finds images by id, file name, path, file number or COCO id.

    Args:
        ids: The images' ids, from `make_image_ids`.
        coco_ids: Each image's id in a COCO file, or None.
        check_ambiguity: Called before a results file's reference that matches several images is
            taken to mean one of them.
    """

    def __init__(
        self,
        ids: Sequence[str],
        coco_ids: Sequence[int | str | None],
        check_ambiguity: AmbiguityCheck | None = None,
    ) -> None:
        self.ids = ids
        self.check_ambiguity = check_ambiguity
        self._by_id = {image_id: index for index, image_id in enumerate(ids)}
        self._by_key: dict[str, list[int]] = defaultdict(list)
        self._by_coco_id: dict[int | str, list[int]] = defaultdict(list)
        self._by_string_id: dict[str, list[int]] = defaultdict(list)
        for index, (image_id, coco_id) in enumerate(zip(ids, coco_ids, strict=True)):
            for key in _list_lookup_keys(image_id):
                self._by_key[key].append(index)
            if coco_id is None:
                continue
            self._by_coco_id[normalize_id(coco_id)].append(index)
            if isinstance(coco_id, str) and not coco_id.isdecimal():
                self._by_string_id[coco_id].append(index)

    @property
    def has_coco_ids(self) -> bool:
        return bool(self._by_coco_id)

    def _iter_matches(self, reference: str) -> Iterator[list[int] | None]:
        """Yield the images that match each reading of `reference`, in order of precedence."""
        yield self._by_string_id.get(reference)
        if reference in self._by_id:
            yield [self._by_id[reference]]
        if is_coco_id(reference):
            reference = reference.removeprefix(IMAGE_ID_PREFIX)
            if self.has_coco_ids:
                yield self._by_coco_id.get(int(reference))
                return
        yield from map(self._by_key.get, _list_lookup_keys(reference))
        yield self._by_coco_id.get(normalize_id(reference))
        if "%" in reference:
            yield from map(self._by_key.get, _list_lookup_keys(reference.replace("%2F", "/")))
            yield from map(self._by_key.get, _list_lookup_keys(unquote(reference)))

    def find_all(self, reference: str) -> list[int]:
        """Return the indices of the images that match `reference` most specifically.

        "image_id:5" means COCO's id 5 or, if no image has a COCO id, the file number 5.
        """
        return next(filter(None, self._iter_matches(reference)), [])

    def find(self, reference: str) -> int | None:
        """Return the index of the image that `reference` means, unless none or several match."""
        indices = self.find_all(reference)
        return indices[0] if len(indices) == 1 else None

    def _find_listed_image(self, line: str) -> int | None:
        """Find a line's image. A presence flag or an annotation path may follow its name."""
        columns = line.rsplit(maxsplit=1)
        has_extra_column = columns[-1] in PRESENCE_FLAGS or columns[-1].endswith(".xml")
        for reference in (line, (columns[0] if has_extra_column else line).strip('"')):
            if (index := self.find(reference)) is not None:
                return index
        return None

    def read_list(self, path: Path) -> tuple[list[int], list[str]]:
        """Return the distinct image indices in a list file, and its lines that match no image."""
        matches = {line: self._find_listed_image(line) for _, line in read_lines(path)}
        indices = dict.fromkeys(index for index in matches.values() if index is not None)
        return list(indices), [line for line, index in matches.items() if index is None]
