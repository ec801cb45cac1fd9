"""YOLO data sets whose splits are declared in an Ultralytics YAML or a Darknet `.data` file."""

from collections.abc import Sequence
from pathlib import Path

from clod_torch.data.layouts.base import Layout, list_files, locate_path
from clod_torch.data.layouts.yolo import YoloIndexer, list_image_directories, read_yolo_layout
from clod_torch.errors import ClodError
from clod_torch.io import yolo_metadata
from clod_torch.io.files import read_lines
from clod_torch.io.images import IMAGE_SUFFIXES
from clod_torch.io.yolo_metadata import DataDescription


def _locate_source(text: str, bases: Sequence[Path]) -> Path | None:
    """Find a declared path below the first of `bases` that has it."""
    return next(filter(None, (locate_path(text, [base]) for base in bases)), None)


def _locate_listed_images(list_path: Path, bases: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Return the images in a list file, and its lines that name no supported image file."""
    images, missing_lines = [], []
    directories = list(dict.fromkeys([list_path.parent, bases[0]]))
    for _, line in read_lines(list_path):
        path = locate_path(line, directories) or locate_path(line, [*bases[1:], Path()])
        if path and path.suffix.lower() in IMAGE_SUFFIXES:
            images.append(path)
        else:
            missing_lines.append(line)
    return images, missing_lines


def _index_sources(
    indexer: YoloIndexer, description: DataDescription, bases: Sequence[Path]
) -> None:
    """Add each declared split, then the undeclared images around them. `bases[0]` is the root."""
    layout = indexer.layout
    missing_sources, empty_sources, missing_images = [], [], []
    listed_directories: dict[Path, None] = {}
    for split, sources in sorted(description.sources.items()):
        for source in sources:
            if not (path := _locate_source(source, bases)):
                missing_sources.append(f"{split}: {source}")
                continue
            if path.is_dir():
                images = indexer.scan_directory(path)
            else:
                images, missing_lines = _locate_listed_images(path, bases)
                missing_images += missing_lines
                listed_directories |= dict.fromkeys(image.parent for image in images)
            if not images:
                empty_sources.append(path)
            for image in images:
                indexer.add_image(image, split)
    layout.declared_splits = set(layout.splits)
    layout.add_warning("{} declared paths do not exist", missing_sources)
    layout.add_warning("{} declared paths hold no images", empty_sources)
    layout.add_warning("left out {} listed images that are missing or unsupported", missing_images)
    if layout.splits:
        root = bases[0]
        indexer.add_undeclared_images(list_image_directories(root) or listed_directories, root)


def _find_yaml_root(path: Path, description: DataDescription) -> Path:
    """Return the directory that the splits are relative to.

    Ultralytics resolves a relative `path` against the working directory, then against its
    `datasets` directory. The YAML's own directory is tried first, so that a data set can move.
    """
    parent = path.parent
    candidates = [parent, parent / "..", Path()]  # YOLOv5's paths start at its repository
    if description.root is not None:
        declared_root = Path(description.root.replace("\\", "/"))
        bases = [parent, Path(), parent / "datasets", Path("datasets"), parent / ".." / "datasets"]
        candidates = [base / declared_root for base in [*bases, parent / ".."]]
        candidates += [parent, parent / declared_root.name]
    sources = [source for values in description.sources.values() for source in values]
    for candidate in filter(Path.is_dir, candidates):
        if not sources or any(locate_path(source, [candidate]) for source in sources):
            return candidate.resolve() if ".." in candidate.parts else candidate
    return parent


def read_ultralytics_layout(path: Path) -> Layout | None:
    """Index the data set that a data YAML describes. Return None if it has no label files."""
    description = yolo_metadata.read_data_yaml(path)
    root = _find_yaml_root(path, description)
    indexer = YoloIndexer("YOLO", path)
    _index_sources(indexer, description, [root])
    if any(indexer.label_paths):
        indexer.add_split_lists(root)
        return indexer.build_layout(yolo_metadata.read_names(path))
    if layout := read_yolo_layout(root, path):
        layout.warnings[:0] = indexer.layout.warnings
    return layout


def find_darknet_data(directory: Path) -> Path | None:
    """Return `obj.data`, else the only `.data` file in `directory`."""
    paths = [path for path in list_files(directory, ".data") if path.is_file()]
    paths = [path for path in paths if path.name == "obj.data"] or paths
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths)
        raise ClodError(f"{directory} has several .data files, {names}: pass one as --data.root")
    return paths[0] if paths else None


def read_darknet_layout(path: Path) -> Layout | None:
    """Index the data set that a `.data` file describes. Return None if it has no label files.

    Darknet's paths are relative to its working directory, which is usually the parent of the
    file's directory. CVAT writes them with a leading `data/` that its archive lacks.
    """
    description = yolo_metadata.read_darknet_data(path)
    bases = [path.parent, path.resolve().parent.parent]
    indexer = YoloIndexer("Darknet", path)
    _index_sources(indexer, description, bases)
    if not any(indexer.label_paths):
        return None
    names_path = _locate_source(description.names_path, bases) if description.names_path else None
    names = yolo_metadata.read_names(names_path) if names_path else indexer.find_names(path.parent)
    return indexer.build_layout(names)
