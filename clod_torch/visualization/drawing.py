"""The public drawing function, which accepts the models' inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from PIL import Image

from clod_torch.config import DRAW_THRESHOLD
from clod_torch.errors import ClodError
from clod_torch.io.inputs import (
    REQUIRED_KEYS,
    ImageInput,
    check_shapes,
    check_values,
    convert_image,
)
from clod_torch.ops.image import to_pixels
from clod_torch.structures import Detections, get_tensors, select_rows
from clod_torch.visualization.detections import render_detections


def draw_detections(
    image: ImageInput,
    detections: Mapping[str, Any],
    classes: Sequence[str],
    *,
    min_score: float | None = DRAW_THRESHOLD,
) -> Image.Image:
    """Draw boxes with their class names and scores. Higher scores are drawn on top.

    Args:
        image: A tensor [1 or 3, H, W], an RGB array [H, W, 3], a PIL image or a path.
        detections: That image's `boxes` [N, 4], `scores` [N] and `labels` [N], on any device. Any
            `parts` get thinner outlines.
        classes: The names that the labels index, such as `model.classes`.
        min_score: Draw only detections with at least this score, because a model returns every
            candidate. None draws all, which suits a DPM's margins.

    Returns:
        A new RGB image of the same size.
    """
    if isinstance(classes, str) or not isinstance(classes, Sequence | Mapping):
        raise ClodError(f"classes must be a list of class names, not {classes!r:.60}")
    tensors = get_tensors(check_shapes(detections))
    record = {key: tensors[key].cpu() for key in (*REQUIRED_KEYS, "parts") if key in tensors}
    check_values(record["boxes"], record["scores"], record["labels"], len(classes))
    if min_score is not None:
        record = select_rows(record, record["scores"] >= min_score)
    pixels = convert_image(image).detach().cpu()
    if pixels.dtype != torch.uint8:
        pixels = to_pixels(pixels).round().clamp(0, 255).byte()
    return render_detections(
        pixels.expand(3, -1, -1), cast(Detections, record), classes, max_side=max(pixels.shape)
    )
