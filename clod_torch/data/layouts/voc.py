"""PASCAL VOC trees: `Annotations/`, `JPEGImages/` and the lists in `ImageSets/Main/`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from clod_torch.data.layouts.base import (
    SPLITS,
    Entry,
    Layout,
    find_split_lists,
    find_subdirectory,
    infer_split,
    list_files,
    list_split_directories,
    normalize_stem,
)
from clod_torch.data.listing import select_images, walk_files
from clod_torch.io import voc
from clod_torch.io.files import get_suffix


def list_xml_files(directory: Path) -> list[Path]:
    return [path for path in walk_files(directory) if get_suffix(path) == ".xml"]


def _pair_files(
    images: Sequence[Path], image_root: Path, xml_paths: Sequence[Path], xml_root: Path
) -> dict[Path, Path]:
    """Return each image's XML file: that at the same relative path, else the only one so named."""
    by_relative_path = {
        (*path.parts[len(xml_root.parts) : -1], normalize_stem(path)): path for path in xml_paths
    }
    pairs = {}
    for image in images:
        key = (*image.parts[len(image_root.parts) : -1], normalize_stem(image))
        if key in by_relative_path:
            pairs[image] = by_relative_path[key]
    for within_split in (True, False):
        paired_paths = {*pairs, *pairs.values()}
        groups: dict[object, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        for side, (paths, root) in enumerate([(images, image_root), (xml_paths, xml_root)]):
            for path in paths:
                if path not in paired_paths:
                    split = infer_split(path, root) if within_split else None
                    groups[split, unquote(normalize_stem(path))][side].append(path)
        for group_images, group_xml_paths in groups.values():
            if len(group_images) == len(group_xml_paths) == 1:
                pairs[group_images[0]] = group_xml_paths[0]
    return pairs


def add_xml_entries(layout: Layout, image_root: Path, xml_root: Path) -> None:
    """Add the images below `image_root`, each with its XML file below `xml_root`.

    An XML file without an image stays in the data set if there are no images at all or if lists
    define the splits, because scoring needs no pixels.
    """
    listing = select_images(walk_files(image_root) if image_root.is_dir() else [])
    xml_paths = list_xml_files(xml_root)
    pairs = _pair_files(listing.images, image_root, xml_paths, xml_root)
    paired_paths = set(pairs.values())
    orphans = [path for path in xml_paths if path not in paired_paths]
    if not layout.lists.keys().isdisjoint(SPLITS) or not listing.images:
        for path in orphans:
            directory = image_root / path.parent.relative_to(xml_root)
            pairs[directory / f"{normalize_stem(path)}.jpg"] = path
        layout.add_warning("{} annotation files have no image", orphans)
    else:
        layout.add_warning("left out {} annotation files with no image", orphans)
    layout.add_unsupported_files(listing.unsupported)
    for image in sorted({*listing.images, *pairs}, key=lambda path: path.parts):
        read = partial(voc.read_annotation, pairs[image]) if image in pairs else None
        split = infer_split(image, layout.root)
        if not split and image in pairs:
            split = infer_split(pairs[image], layout.root)
        layout.add_entry(Entry(image, read), split)


def _find_lists(tree: Path) -> dict[str, list[Path]]:
    """Return the list files by name. Lists by class define the splits if there are no others."""
    lists = find_split_lists(tree)
    if not (image_sets := find_subdirectory(tree, "imagesets")):
        return lists
    directory = find_subdirectory(image_sets, "main") or image_sets
    paths = {normalize_stem(path).lower(): path for path in list_files(directory, ".txt")}
    lists |= {name: [path] for name, path in paths.items()}
    if lists.keys().isdisjoint(SPLITS):  # VoTT writes only <class>_train.txt and <class>_val.txt
        for name, path in paths.items():
            if (split := name.rpartition("_")[2]) in SPLITS:
                lists.setdefault(split, []).append(path)
    return lists


def _find_annotation_directory(tree: Path) -> Path | None:
    directory = find_subdirectory(tree, "annotations") if tree.is_dir() else None
    return directory if directory and list_xml_files(directory) else None


def _read_trees(root: Path, trees: Sequence[Path]) -> Layout | None:
    xml_roots = {tree: path for tree in trees if (path := _find_annotation_directory(tree))}
    if not xml_roots:
        return None
    layout = Layout("VOC", root, lists=_find_lists(root))
    for tree, xml_root in xml_roots.items():
        image_root = find_subdirectory(tree, "jpegimages", "images") or tree / "JPEGImages"
        add_xml_entries(layout, image_root, xml_root)
    return layout


def read_voc_layout(root: Path) -> Layout | None:
    """Index the VOC tree at `root`, in its `VOCdevkit`, or in each of its split directories."""
    years = [*sorted(root.glob("VOC20??")), *sorted(root.glob("VOCdevkit/VOC20??"))]
    for tree in (root, root / "VOC2007", root / "VOCdevkit" / "VOC2007", *years):
        if layout := _read_trees(tree, [tree]):
            return layout
    return _read_trees(root, list_split_directories(root))
