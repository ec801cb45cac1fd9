"""Draws a DPM's filters and deformation costs."""

import math
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from clod_torch.detector import DeformablePartDetector
from clod_torch.io.files import quote_file_name
from clod_torch.ops.dpm.parts import MAX_DISPLACEMENT
from clod_torch.visualization.detections import save_image

#: In pixels. A root's cell is twice the size of a part's.
_PART_CELL_SIZE, _PANEL_GAP = 16, 12


def _render_hog(weights: Tensor, cell_size: int) -> Tensor:
    """Render HOG weights [31 or more, h, w] as [h * cell_size, w * cell_size] intensities.

    Each cell has a line for each of 9 orientations, as bright as its positive weight.
    """
    orientation_weights = (weights[:9] + weights[9:18] + weights[18:27]).clamp(min=0)
    offsets = torch.arange(cell_size, device="cpu") - (cell_size - 1) / 2
    angles = torch.arange(9, device="cpu")[:, None, None] * math.pi / 9
    line_distances = (offsets * angles.cos() + offsets[:, None] * angles.sin()).abs()
    disk_mask = offsets.hypot(offsets[:, None]) < cell_size / 2
    lines = (cell_size / 24 + 0.5 - line_distances).clamp(0, 1) * disk_mask
    cells = (orientation_weights[:, :, None, :, None] * lines[:, None, :, None]).amax(0)
    return cells.flatten(2).flatten(0, 1)


def _render_deformation_costs(deformation: Tensor, side: int) -> Tensor:
    """Return the costs [side, side] of a part's displacements, relative to the lowest."""
    displacements = torch.linspace(MAX_DISPLACEMENT, -MAX_DISPLACEMENT, side, device="cpu")
    ax, bx, ay, by = deformation.tolist()
    x_costs = ax * displacements**2 + bx * displacements
    y_costs = ay * displacements**2 + by * displacements
    costs = x_costs + y_costs[:, None]
    return costs - costs.min()


def _convert_to_image(intensities: Tensor, max_intensity: Tensor) -> Image.Image:
    gray_levels = (255 * intensities / max_intensity.clamp(min=1e-9)).round()
    return Image.fromarray(gray_levels.byte().numpy()).convert("RGB")


def _draw_part_panel(
    canvas: Image.Image, bounds: tuple[int, int, int, int], tiles: list[Tensor], anchors: Tensor
) -> None:
    """Draw each part's tile at its anchor [P, 2], inside a root's inclusive `bounds`."""
    draw = ImageDraw.Draw(canvas)
    draw.rectangle(bounds, "black")
    for tile, (x, y) in zip(tiles, (anchors * _PART_CELL_SIZE).tolist(), strict=True):
        left, top = bounds[0] + x, bounds[1] + y
        height, width = tile.shape
        canvas.paste(_convert_to_image(tile, torch.stack(tiles).max()), (left, top))
        draw.rectangle((left, top, left + width - 1, top + height - 1), outline="#5af")


def _draw_mixture(detector: DeformablePartDetector, label: int) -> Image.Image:
    """Draw one row for each mirrored pair of components: root, parts and deformation costs."""
    mixture = detector.get_mixture(label)

    def unproject_weights(weights: Tensor) -> Tensor:
        return detector.features.unproject(weights.float()).cpu()

    roots = [_render_hog(unproject_weights(root), 2 * _PART_CELL_SIZE) for root in mixture.roots]
    column_width = max(root.shape[1] for root in roots) + _PANEL_GAP
    total_height = sum(len(root) + _PANEL_GAP for root in roots) + _PANEL_GAP
    canvas = Image.new("RGB", (3 * column_width + _PANEL_GAP, total_height), "#334")
    top = _PANEL_GAP
    for component, root in enumerate(roots):
        height, width = root.shape
        canvas.paste(_convert_to_image(root, root.max()), (_PANEL_GAP, top))
        part_weights = unproject_weights(mixture.parts[component])
        part_tiles = [_render_hog(weights, _PART_CELL_SIZE) for weights in part_weights]
        cost_tiles = [
            _render_deformation_costs(deformation, len(part_tiles[0]))
            for deformation in mixture.deformation[component]
        ]
        for column, tiles in enumerate((part_tiles, cost_tiles), 1):
            left = _PANEL_GAP + column * column_width
            bounds = left, top, left + width - 1, top + height - 1
            _draw_part_panel(canvas, bounds, tiles, mixture.anchors[component])
        top += height + _PANEL_GAP
    return canvas


def get_filter_path(directory: Path, class_name: str) -> Path:
    """Return the PNG file in `directory` that `draw_filters` writes for a class."""
    return directory / f"{quote_file_name(class_name)}.png"


def draw_filters(detector: DeformablePartDetector, directory: Path) -> None:
    """Write an image of each class's root filters, part filters and deformation costs."""
    for label, class_name in enumerate(detector.classes):
        save_image(_draw_mixture(detector, label), get_filter_path(directory, class_name))
