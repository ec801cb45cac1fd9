import pytest
from layout_fixtures import write_file, write_image

from clod_torch import ClodError
from clod_torch.commands.outputs import guard_outputs
from clod_torch.data.listing import find_input_images, walk_files
from clod_torch.io.files import write_text


def test_walk_files_skips_hidden_entries_and_link_cycles(tmp_path):
    root = tmp_path / "train"
    expected = [write_file(root / name) for name in ("a.jpg", "real/b.jpg", "real/c/d.jpg")]
    for name in ("train/.git/x.jpg", "train/._a.jpg", "val/v.jpg", "store/e.jpg"):
        write_file(tmp_path / name)
    links = {"real/loop": root, "alias": root / "real", "up": tmp_path, "z": tmp_path / "store"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (root / "self").symlink_to(root / "self")
    assert walk_files(root) == [*expected, root / "self", root / "z/e.jpg"]


def test_find_input_images_excludes_outputs(tmp_path, caplog):
    expected = [write_image(tmp_path / name) for name in ("a.jpg", "old/edited.jpg", "sub/b.avif")]
    write_image(tmp_path / "drawn/a.jpg")
    write_file(tmp_path / "phone.heic")
    with guard_outputs(overwrite=True) as outputs:
        paths = [tmp_path / "old/a.jpg", tmp_path / "old/edited.jpg"]
        outputs.declare_outputs(paths)
        for path in paths:
            write_text(path, "a drawing")
    write_image(tmp_path / "old/edited.jpg")
    actual = find_input_images([tmp_path, expected[0]], [tmp_path / "drawn", tmp_path, None])
    assert actual == expected
    assert "1 files with no supported image suffix" in caplog.text


def test_find_input_images_names_unsupported_files(tmp_path):
    write_file(tmp_path / "phone.heic")
    with pytest.raises(ClodError, match=r"holds no images.*phone\.heic"):
        find_input_images([tmp_path])
