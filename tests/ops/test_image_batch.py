import pytest
import torch
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch.ops.image import shrink_image, to_pixels
from clod_torch.ops.image_batch import ImageBatch, shrink_batch

CPU = torch.device("cpu")


def test_pack_preserves_pixels_of_mixed_images():
    images = [
        make_random_image(9, 7),
        make_random_image(4, 11)[:1],
        make_random_image(5, 5) / 255,
        make_random_image(6, 8).mT,
    ]
    batch = ImageBatch.pack(images, CPU)
    assert_close(batch.unpack(), [to_pixels(image).expand(3, -1, -1) for image in images])
    assert batch.bounds[1].tolist() == [11, 4, 11, 4]
    assert ImageBatch.pack(images[1:2], CPU).channels == 1


@pytest.mark.parametrize("mirror", [False, True])
def test_shrink_batch_matches_shrink_image(mirror):
    images = [make_random_image(90, 47), make_random_image(20, 30), make_random_image(1, 200)]
    batch, scale_factors = shrink_batch(ImageBatch.pack(images, CPU), 40, mirror=mirror)
    expected = [shrink_image(image.flip(-1) if mirror else image, 40) for image in images]
    assert_close(batch.unpack(), [to_pixels(image) for image, _ in expected], atol=0, rtol=0)
    assert_close(scale_factors, torch.stack([factors for _, factors in expected]))
