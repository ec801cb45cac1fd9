"""One directory for each class, for image-level labels."""

from functools import partial
from pathlib import Path

from clod_torch.data.layouts.base import (
    Entry,
    Layout,
    find_split_lists,
    list_split_directories,
    list_subdirectories,
    parse_split_name,
)
from clod_torch.data.listing import select_images, walk_files
from clod_torch.io.images import list_images
from clod_torch.io.records import AnnotatedObject, Annotation
from clod_torch.structures import normalize_class_name

CLASS_DIRECTORIES = "class directories"


def read_class_directory_layout(root: Path) -> Layout | None:
    """Index `root/<class>/` or `root/<split>/<class>/`. Each image gets one empty box."""
    # A directory without subdirectories is a class, even if it is named "train".
    parents = list(filter(list_subdirectories, list_split_directories(root))) or [root]
    directories = [path for parent in parents for path in list_subdirectories(parent)]
    if not any(map(list_images, directories)):
        return None
    layout = Layout(CLASS_DIRECTORIES, root, lists=find_split_lists(root))
    unsupported = []
    for directory in directories:
        split = None if directory.parent == root else parse_split_name(directory.parent.name)
        objects = [AnnotatedObject(normalize_class_name(directory.name), [0, 0, 0, 0])]
        listing = select_images(walk_files(directory))
        unsupported += listing.unsupported
        for path in listing.images:
            layout.add_entry(Entry(path, partial(Annotation, objects)), split)
    layout.add_unsupported_files(unsupported)
    unlabeled = [path for parent in dict.fromkeys([root, *parents]) for path in list_images(parent)]
    layout.add_warning("left out {} images in no class directory", unlabeled)
    if parents != [root]:
        others = [path for path in list_subdirectories(root) if path not in parents]
        layout.add_warning("left out {} directories that are not splits of classes", others)
    return layout
