"""Images with VOC XML files beside them, as labelImg and Roboflow write them."""

from pathlib import Path

from clod_torch.data.layouts.base import (
    Layout,
    find_split_lists,
    list_files,
    list_split_directories,
    normalize_stem,
)
from clod_torch.data.layouts.voc import add_xml_entries
from clod_torch.io.images import list_images

FLAT_XML = "flat XML"


def _has_annotated_image(directory: Path) -> bool:
    stems = set(map(normalize_stem, list_files(directory, ".xml")))
    return bool(stems) and not stems.isdisjoint(map(normalize_stem, list_images(directory)))


def read_nested_xml_layout(root: Path) -> Layout | None:
    """Index the images and XML files at any depth below `root`."""
    layout = Layout(FLAT_XML, root, lists=find_split_lists(root))
    add_xml_entries(layout, root, root)
    return layout if any(entry.read for entry in layout.entries) else None


def read_flat_xml_layout(root: Path) -> Layout | None:
    """Index `root` recursively, if it or a split directory directly holds an annotated image."""
    directories = [root, *list_split_directories(root)]
    return read_nested_xml_layout(root) if any(map(_has_annotated_image, directories)) else None
