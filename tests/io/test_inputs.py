"""The forms of images that the models accept, and their errors for other arguments."""

import numpy as np
import pytest
import torch
from helpers import CLASSES, make_random_image
from PIL import ExifTags, Image
from torch import nn
from torch.testing import assert_close

from clod_torch import ClodError, ExternalDetector, FisherClassifier, read_image
from clod_torch.io.inputs import convert_image

IMAGE = make_random_image(40, 50)
ARRAY = IMAGE.permute(1, 2, 0).contiguous().numpy()
CANDIDATES = {
    "boxes": torch.tensor([[2.0, 3, 30, 35]]),
    "scores": torch.tensor([-0.5]),
    "labels": torch.tensor([1]),
}


class MeanColorDetector(nn.Module):
    def forward(self, images):
        return [CANDIDATES | {"scores": image[0].mean()[None]} for image in images]


@pytest.fixture(params=["model", "rescore", "detector", "classifier", "score_regions", "external"])
def run_model(request, model):
    """Each public method that takes images, as a function of them and their count."""
    return {
        "model": lambda images, _: model(images),
        "rescore": lambda images, count: model.rescore(images, [CANDIDATES] * count),
        "detector": lambda images, _: model.detector(images),
        "classifier": lambda images, _: model.classifier(images),
        "score_regions": lambda images, count: model.classifier.score_regions(
            images, [CANDIDATES] * count
        ),
        "external": lambda images, _: ExternalDetector(MeanColorDetector(), CLASSES, CLASSES)(
            images
        ),
    }[request.param]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array, expected",
    [
        (np.frombuffer(ARRAY.tobytes(), np.uint8).reshape(ARRAY.shape), IMAGE),
        (ARRAY[::-1, :, ::-1], IMAGE.flip(0, 1)),
        (ARRAY[..., 1], IMAGE[1:2]),
        (np.dstack([ARRAY, ARRAY[..., 0]]), IMAGE),
        ((ARRAY * np.uint16(257)).astype(">u2"), IMAGE),
        (ARRAY / 255, IMAGE / 255),
    ],
    ids=["read-only", "negative strides", "gray", "rgba", "big-endian uint16", "float64"],
)
def test_convert_image_takes_arrays(array, expected):
    assert_close(convert_image(array), expected)


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"F"}))
def test_convert_image_takes_every_pil_mode(mode):
    image = Image.new(mode, (5, 4))
    actual = convert_image(image)
    assert (actual.shape, actual.dtype) == ((3, 4, 5), torch.uint8)
    if mode != "La" and not mode.startswith("I"):
        assert actual[:, 0, 0].tolist() == list(image.convert("RGB").getpixel((0, 0)))


def test_convert_image_rotates_and_scales_a_pil_image_without_changing_it(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(ARRAY[..., 0] * np.uint16(257)).save(tmp_path / "gray.png", exif=exif)
    expected = IMAGE[0].rot90(-1).expand(3, -1, -1)
    with Image.open(tmp_path / "gray.png") as image:
        assert torch.equal(convert_image(image), expected)
        assert torch.equal(convert_image(image), expected)


def test_convert_image_reports_a_closed_pil_image(tmp_path):
    Image.fromarray(ARRAY).save(tmp_path / "image.jpg")
    with Image.open(tmp_path / "image.jpg") as image:
        pass
    with pytest.raises(ClodError, match="image: cannot decode the PIL image: its file was closed"):
        convert_image(image)


def test_models_take_mixed_lists_and_stacked_batches(run_model, dataset_root):
    path = dataset_root / "JPEGImages" / "synthetic_0001.jpg"
    image = read_image(path)
    array = np.asarray(Image.open(path))
    expected = run_model([image] * 4, 4)
    assert_close(run_model([path, str(path), Image.open(path), array], 4), expected, atol=0, rtol=0)
    assert_close(run_model(torch.stack([image] * 4), 4), expected, atol=0, rtol=0)
    assert_close(run_model(np.stack([array] * 4), 4), expected, atol=0, rtol=0)
    assert len(run_model([], 0)) == 0


def test_models_name_an_invalid_images_argument(run_model):
    single_images = [IMAGE, ARRAY, ARRAY[..., 0], Image.fromarray(ARRAY), "photo.jpg"]
    for images, message in [
        *((image, r"images must be a list .* \[image\]") for image in single_images),
        (None, "images must be a list of images, not None"),
        ([IMAGE, None], r"images\[1\] must be a tensor, .* not None"),
        ([[IMAGE]], r"images\[0\] must be a tensor, .* not list"),
        ([IMAGE[None]], r"images\[0\] .* not \[1, 3, 40, 50\]"),
        ([torch.from_numpy(ARRAY)], r"images\[0\] .* use permute"),
        ([IMAGE.numpy()], r"images\[0\] is an array, .* not \[3, 40, 50\]"),
        ([IMAGE.long()], r"images\[0\] must be uint8"),
        ([ARRAY.astype(int)], r"images\[0\] must be uint8"),
        ([ARRAY.astype(float)], r"images: a float image must be in 0\.\.1"),
        ([Image.new("F", (9, 9))], r"images\[0\]: .* floating-point"),
        (["absent.jpg"], r"images\[0\]: absent\.jpg"),
    ]:
        with pytest.raises(ClodError, match=message):
            run_model(images, 1)


@pytest.mark.parametrize(
    "detections, message",
    [
        (None, "detections must be a list"),
        (CANDIDATES, "detections must be a list"),
        ([], "images has length 1, but detections has 0"),
        ([None], r"detections\[0\] must be one image's dict"),
        ([{"boxes": CANDIDATES["boxes"]}], r"detections\[0\] .* lacks scores, labels"),
        (
            [CANDIDATES | {"boxes": np.zeros((1, 4))}],
            r"detections\[0\]\['boxes'\] must be a tensor",
        ),
        ([CANDIDATES | {"scores": torch.tensor(0.5)}], r"detections\[0\] must have boxes \[N, 4\]"),
        ([CANDIDATES | {"labels": torch.tensor([7])}], "label 7 in detections"),
    ],
)
def test_models_name_an_invalid_detections_argument(model, detections, message):
    for method in model.rescore, model.classifier.score_regions:
        with pytest.raises(ClodError, match=message):
            method([IMAGE], detections)


@pytest.mark.parametrize("value", [["cat"], torch.arange(2)])
def test_rescore_refuses_an_extra_key_that_it_cannot_reorder(model, value):
    with pytest.raises(ClodError, match=r"detections\[0\]\['extra'\] .* one row for each"):
        model.rescore([IMAGE], [CANDIDATES | {"extra": value}])


def test_classifier_fits_on_pil_images_and_checks_labels():
    def fit_classifier(images, labels):
        return FisherClassifier(["a", "b"], fisher_words=2).fit(images, labels).state_dict()

    tensors = [make_random_image(64, 64, seed) for seed in range(4)]
    images = [Image.fromarray(tensor.permute(1, 2, 0).numpy()) for tensor in tensors]
    labels = torch.tensor([0, 1, 0, 1])
    assert_close(fit_classifier(images, labels), fit_classifier(tensors, labels))
    for invalid_labels in labels.tolist(), labels[:3], labels + 1:
        with pytest.raises(ClodError, match="labels must be"):
            fit_classifier(images, invalid_labels)
