"""Downloads VOC2007 through torchvision."""

import shutil
from pathlib import Path

lazy from torchvision.datasets import VOCDetection

from clod_torch.io.files import read_text, wrap_file_errors

_ARCHIVE_TREE = Path("VOCdevkit", "VOC2007")
_STAGING_DIRECTORY = ".voc2007-download"


def download_voc2007(root: Path) -> None:
    """Download whichever of trainval and test is incomplete, into the VOC tree at `root`."""
    trees = (root, root / "VOC2007", root / _ARCHIVE_TREE)
    tree = next((path for path in trees if any(path.glob("Annotations/*.xml"))), trees[-1])
    for split in ("trainval", "test"):
        if _is_complete(tree, split):
            continue
        with wrap_file_errors(root, f"cannot download VOC2007 {split}", RuntimeError):
            if tree == root / _ARCHIVE_TREE:
                VOCDetection(root, "2007", split, download=True)
                continue
            # The archive always unpacks to VOCdevkit/VOC2007, which would be a second tree.
            staging_directory = root / _STAGING_DIRECTORY
            VOCDetection(staging_directory, "2007", split, download=True)
            _move_missing_files(staging_directory / _ARCHIVE_TREE, tree)
            shutil.rmtree(staging_directory)


def _move_missing_files(source: Path, destination: Path) -> None:
    for path in sorted(filter(Path.is_file, source.rglob("*"))):
        if not (target := destination / path.relative_to(source)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)


def _is_complete(tree: Path, split: str) -> bool:
    list_path = tree / "ImageSets" / "Main" / f"{split}.txt"
    return list_path.exists() and all(
        (tree / "JPEGImages" / f"{image_id}.jpg").exists()
        and (tree / "Annotations" / f"{image_id}.xml").exists()
        for image_id in read_text(list_path).split()
    )
