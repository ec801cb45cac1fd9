import pytest
from layout_fixtures import format_xml, open_dataset, read_objects, write_file, write_image

from clod_torch.data.download import download_voc2007


def write_split(tree, split):
    write_image(tree / f"JPEGImages/{split}_0.jpg")
    write_file(tree / f"Annotations/{split}_0.xml", format_xml())
    write_file(tree / f"ImageSets/Main/{split}.txt", f"{split}_0\n")


@pytest.fixture
def requests(monkeypatch):
    """The calls of a mock of torchvision's downloader."""
    calls = []

    def download_split(root, year, split, download):
        calls.append((year, split, download))
        write_split(root / "VOCdevkit/VOC2007", split)

    monkeypatch.setattr("clod_torch.data.download.VOCDetection", download_split)
    return calls


def test_only_incomplete_splits_are_downloaded(tmp_path, requests):
    download_voc2007(tmp_path)
    download_voc2007(tmp_path)
    assert requests == [("2007", "trainval", True), ("2007", "test", True)]
    (tmp_path / "VOCdevkit/VOC2007/JPEGImages/test_0.jpg").unlink()
    download_voc2007(tmp_path)
    assert requests[2:] == [("2007", "test", True)]


@pytest.mark.parametrize("tree", [".", "VOC2007", "VOCdevkit/VOC2007"])
def test_test_split_joins_an_existing_tree(tmp_path, requests, tree):
    write_split(tmp_path / tree, "trainval")
    assert list(read_objects(open_dataset(tmp_path, download=True), "test")) == ["test_0"]
    assert requests == [("2007", "test", True)]
    assert list(tmp_path.rglob("Annotations")) == [tmp_path / tree / "Annotations"]
