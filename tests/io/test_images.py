import numpy as np
import pytest
import torch
from helpers import make_random_image
from PIL import ExifTags, Image

from clod_torch import ClodError, read_image
from clod_torch.io.images import list_images, read_image_size
from clod_torch.structures import ImageSize

#: The upright form of stored pixels [3, H, W], by EXIF orientation.
ORIENTATIONS = {
    5: lambda pixels: pixels.transpose(1, 2),
    6: lambda pixels: pixels.rot90(-1, (1, 2)),
    7: lambda pixels: pixels.transpose(1, 2).flip(1, 2),
    8: lambda pixels: pixels.rot90(1, (1, 2)),
}


def save_image(path, pixels, orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path, exif=exif, **options)


def test_read_image_accepts_every_saved_form(reference_data):
    directory = reference_data / "as-saved" / "images"
    color = read_image(directory / "clean.png").float()
    gray = (color * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(0).expand_as(color)
    for path in directory.iterdir():
        if path.name.startswith("refuse-"):
            with pytest.raises(ClodError, match=f"{path.name}.*truncated"):
                read_image(path)
            continue
        expected = gray if path.name.startswith("grey") else color
        is_lossy = path.stem in ("cmyk", "exif-rotated", "progressive", "palette")
        assert (read_image(path) - expected).abs().mean() < (5 if is_lossy else 0.5), path
        assert read_image_size(path) == ImageSize(120, 160)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize(
    "name, options", [("é a.PNG", {}), ("a.tif", {}), ("a.tiff", {"compression": "tiff_lzw"})]
)
def test_orientation_is_applied_unless_annotated_unrotated(tmp_path, name, options, orientation):
    stored, path = make_random_image(30, 40), tmp_path / name
    save_image(path, stored, orientation, **options)
    assert read_image_size(path) == ImageSize(40, 30)
    for size in (None, ImageSize(40, 30)):
        assert torch.equal(read_image(path, size), ORIENTATIONS[orientation](stored))
    assert torch.equal(read_image(path, ImageSize(30, 40)), stored)


def test_avif_is_listed_and_read(tmp_path):
    stored, path = make_random_image(30, 40), tmp_path / "a.avif"
    save_image(path, stored, 6, quality=100, subsampling="4:4:4", speed=10)
    assert list_images(tmp_path) == [path] and read_image_size(path) == ImageSize(40, 30)
    assert (read_image(path).float() - ORIENTATIONS[6](stored)).abs().mean() < 2


def test_sixteen_bit_grayscale_is_scaled(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], dtype="uint16")).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").tolist() == [[[0, 100, 255]]] * 3


def test_image_past_a_limit_is_refused_by_name(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "pixels.png")
    with (tmp_path / "bytes.jpg").open("wb") as file:
        file.truncate(600 << 20)
    for name in ("pixels.png", "bytes.jpg"):
        with pytest.raises(ClodError, match=f"{name}.*limit"):
            read_image(tmp_path / name)
