import numpy as np
import pytest
import torch
from PIL import Image

from clod_torch import ClodError, draw_detections

CLASSES = ["cat", "dog"]
DETECTIONS = {
    "boxes": torch.tensor([[10.0, 30, 50, 70], [2100, 30, 2150, 70]]),
    "scores": torch.tensor([0.5, 0.1]),
    "labels": torch.tensor([0, 1]),
}
ARRAY = np.full((80, 2200, 3), 51, np.uint8)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, [True, False]),
        ({"min_score": None}, [True, True]),
        ({"min_score": 0.6}, [False, False]),
    ],
)
def test_draw_detections_outlines_boxes_above_min_score_at_full_size(options, expected):
    drawing = np.array(draw_detections(ARRAY, DETECTIONS, CLASSES, **options))
    assert drawing.shape == ARRAY.shape
    is_changed = (drawing != 51).any(2)
    assert [is_changed[70, 10:50].all(), is_changed[70, 2100:2150].all()] == expected
    assert not is_changed[50, 30] and (ARRAY == 51).all()


def test_draw_detections_takes_every_form_of_image(tmp_path):
    path = tmp_path / "image.png"
    Image.fromarray(ARRAY).save(path)
    expected = draw_detections(ARRAY, DETECTIONS, CLASSES).tobytes()
    gray_tensor = torch.full((1, 80, 2200), 0.2, requires_grad=True)
    for image in path, str(path), Image.open(path).convert("L"), ARRAY[..., 0], gray_tensor:
        assert draw_detections(image, DETECTIONS, CLASSES).tobytes() == expected


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([ARRAY], DETECTIONS, CLASSES), "image must be"),
        ((ARRAY, [DETECTIONS], CLASSES), "detections must be one image's dict"),
        ((ARRAY, DETECTIONS, None), "classes must be"),
        ((ARRAY, DETECTIONS, ["cat"]), "label 1 in detections"),
    ],
)
def test_draw_detections_names_an_invalid_argument(arguments, message):
    with pytest.raises(ClodError, match=message):
        draw_detections(*arguments)
