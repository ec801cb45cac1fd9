"""Resolves the integer `image_id`s of COCO results for images that were given as plain files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clod_torch.data.layouts import Layout, find_layout
from clod_torch.errors import ClodError
from clod_torch.structures import Sample


def _list_search_paths(samples: Sequence[Sample]) -> list[Path]:
    directories = dict.fromkeys(sample.path.absolute().parent for sample in samples)
    levels = [[directory, *directory.parents[:2]] for directory in directories]
    return list(dict.fromkeys(path for paths in levels for path in paths))


def _match_entries(layout: Layout, samples: Sequence[Sample], by_name: bool) -> list[int] | None:
    """Return each sample's entry index, or None unless `layout` lists them all."""
    indices_by_path = {entry.path.resolve(): index for index, entry in enumerate(layout.entries)}
    indices = [indices_by_path.get(sample.path.resolve()) for sample in samples]
    if None in indices and by_name:
        indices_by_name = {entry.path.name: index for index, entry in enumerate(layout.entries)}
        if len(indices_by_name) == len(layout.entries):
            indices = [indices_by_name.get(sample.path.name) for sample in samples]
    return None if None in indices else [index for index in indices if index is not None]


def assign_coco_ids(
    samples: Sequence[Sample], annotation_path: Path | None, results_path: Path
) -> tuple[list[Sample], Layout]:
    """Return `samples` with the ids that their data set gives them, and that data set's layout.

    Args:
        samples: The images.
        annotation_path: A COCO annotation file that lists them. It need not lie beside them if
            its file names are distinct. Default: the data set in their directory, or in one of the
            two above it.
        results_path: The results file, for the error message.
    """
    for root in filter(None, [annotation_path, *_list_search_paths(samples)]):
        try:
            layout = find_layout(root, search_subdirectories=False)
        except ClodError:
            continue
        if indices := _match_entries(layout, samples, by_name=root == annotation_path):
            pairs = zip(samples, indices, strict=True)
            return [
                replace(sample, coco_id=layout.entries[index].coco_id) for sample, index in pairs
            ], layout
    raise ClodError(
        f"{results_path} identifies images by an integer image_id, and no annotation file lists "
        "all the given images: pass their COCO JSON as --detection_classes, or add a file_name "
        "to each detection"
    )
