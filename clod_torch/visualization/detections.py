"""Draws detections and supporting regions on images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from clod_torch import ops
from clod_torch.io.files import atomic_write
from clod_torch.ops.features.patches import make_grid_points
from clod_torch.ops.image import get_image_size, shrink_size
from clod_torch.structures import Detections

_MAX_DRAWING_SIDE, _MAX_THUMBNAIL_SIDE = 2000, 360
_HUE_STEP = 0.618  # the golden ratio keeps the hues of any number of classes apart

type _Color = tuple[int, ...]


def _create_canvas(image: Tensor, max_side: int) -> tuple[Image.Image, Tensor]:
    """Return the image with no side over `max_side`, and its boxes' scale factors (x, y, x, y)."""
    original_size = get_image_size(image)
    size = shrink_size(original_size, max_side)
    canvas = Image.fromarray(image.permute(1, 2, 0).cpu().numpy()).resize((size.width, size.height))
    scale_factors = [size.width / original_size.width, size.height / original_size.height]
    return canvas, torch.tensor(scale_factors * 2, device="cpu")


def _get_class_color(label: int) -> _Color:
    channels = colorsys.hsv_to_rgb(label * _HUE_STEP % 1, 0.7, 1)
    return tuple(round(255 * channel) for channel in channels)


def render_detections(
    image: Tensor,
    detections: Detections,
    classes: Sequence[str],
    *,
    max_side: int = _MAX_DRAWING_SIDE,
) -> Image.Image:
    """Draw boxes with their class names and scores. Higher scores are drawn on top.

    Args:
        image: Uint8 RGB [3, H, W].
        detections: The boxes in `image`'s pixels, on the CPU. Any `parts` get thinner outlines.
        classes: The names that the `labels` index.
        max_side: A larger image is downscaled to this many pixels.

    Returns:
        An RGB image.
    """
    canvas, scale_factors = _create_canvas(image, max_side)
    draw = ImageDraw.Draw(canvas)
    line_width = max(round(max(canvas.size) / 300), 1)
    font = ImageFont.load_default(max(6 * line_width, 11))

    def draw_caption(text: str, box: Sequence[float], color: _Color) -> None:
        _, _, width, height = draw.textbbox((0, 0), text, font)
        left = max(min(box[0], canvas.width - width), 0)
        top = max(box[1] - height - line_width, 0)
        draw.rectangle((left, top, left + width, top + height + line_width), fill=color)
        draw.text((left, top), text, "black", font)

    for index in detections["scores"].argsort().tolist():
        label = int(detections["labels"][index])
        color = _get_class_color(label)
        if "parts" in detections:
            for part_box in (detections["parts"][index] * scale_factors).tolist():
                draw.rectangle(part_box, outline=color, width=max(line_width // 2, 1))
        box = (detections["boxes"][index] * scale_factors).tolist()
        draw.rectangle(box, outline=color, width=line_width + 1)
        draw_caption(f" {classes[label]} {detections['scores'][index]:.2f} ", box, color)
    return canvas


def draw_supporting_region(
    image: Tensor, candidates: Detections, index: int, margin: float
) -> Image.Image:
    """Draw one candidate's box on a thumbnail, and dim the pixels outside its supporting region.

    Args:
        image: Uint8 RGB [3, H, W].
        candidates: The image's candidates, on the CPU, which together define the region.
        index: The row of `candidates` to draw.
        margin: The classifier's `margin` setting.
    """
    canvas, scale_factors = _create_canvas(image, _MAX_THUMBNAIL_SIDE)
    pixel_centers = make_grid_points(canvas.height, canvas.width, 0.5, 1, torch.device("cpu"))
    points = pixel_centers / scale_factors[:2]
    masks = ops.supporting_regions(
        candidates["boxes"], candidates["scores"], candidates["labels"], points, margin
    )
    mask = Image.fromarray(masks[index].view(canvas.height, canvas.width).numpy())
    dimmed = canvas.point(lambda value: value // 3)
    thumbnail = Image.composite(canvas, dimmed, mask)
    box = (candidates["boxes"][index] * scale_factors).tolist()
    ImageDraw.Draw(thumbnail).rectangle(box, outline="#ff3030", width=2)
    return thumbnail


def draw_error(image: Tensor, box: Sequence[float], object_boxes: Tensor) -> Image.Image:
    """Return a thumbnail of `image` with `box` in red, over `object_boxes` [N, 4] in green."""
    canvas, scale_factors = _create_canvas(image, _MAX_THUMBNAIL_SIDE)
    draw = ImageDraw.Draw(canvas)
    for object_box in (object_boxes * scale_factors).tolist():
        draw.rectangle(object_box, outline="#00d050", width=2)
    error_box = scale_factors.new_tensor(box) * scale_factors
    draw.rectangle(error_box.tolist(), outline="#ff3030", width=3)
    return canvas


def save_image(image: Image.Image, path: Path) -> None:
    """Write atomically: a PNG if the suffix of `path` is `.png`, otherwise a JPEG."""
    with atomic_write(path) as temporary_path:
        image.save(temporary_path, "PNG" if path.suffix == ".png" else "JPEG", quality=90)
