"""A DPM's initialization: root sizes, warped positives, left-right orientations and parts."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.detector.features import CellFeatures
from clod_torch.ops.boxes import box_area
from clod_torch.ops.features.pyramid import CELL_SIZE
from clod_torch.ops.image import round_half_up
from clod_torch.ops.numerics import full_precision
from clod_torch.training.dpm.linear_model import PART_SIZE, LatentLinearModel

#: A box with fewer pixels cannot reach the positives' IoU threshold with the smallest root.
MIN_BOX_AREA = 32 * 24
#: The number of trainable boxes that a class needs.
MIN_BOXES = 5
_MIN_BOXES_PER_PAIR = 30
_MIN_ROOT_AREA = 32 * 32
_MAX_LOG_ASPECT_RATIO = 2
_ASPECT_RATIO_BANDWIDTH = 0.4
_ORIENTATION_RESTARTS = 25
_ORIENTATION_ITERATIONS = 30
_ANCHOR_RESTARTS = 10
_MAX_ANCHOR_ITERATIONS = 20
_INITIAL_PART_NORM = 0.1


class RootAssignment(NamedTuple):
    """K root filters, and the root for each of N boxes.

    Attributes:
        root_sizes: [K, (width, height)] in cells.
        pair_index: [N].
    """

    root_sizes: Tensor
    pair_index: Tensor


def assign_roots(boxes: Tensor, max_pairs: int, area_range: tuple[int, int]) -> RootAssignment:
    """Split `boxes` into equal groups by aspect ratio, and choose a root size for each group.

    Args:
        boxes: [N, 4], in the pixels that the detector sees.
        max_pairs: The number of groups. It is reduced until each has 30 boxes, or one remains.
        area_range: The minimum and maximum area of a root, in pixels.
    """
    log_ratios = ((boxes[:, 3] - boxes[:, 1]) / (boxes[:, 2] - boxes[:, 0])).log()
    pair_count = max(min(max_pairs, len(boxes) // _MIN_BOXES_PER_PAIR), 1)
    ranks = log_ratios.argsort(stable=True).argsort()
    pair_index = ranks * pair_count // len(boxes)
    root_sizes = []
    for pair in range(pair_count):
        aspect_ratio = _estimate_modal_ratio(log_ratios[pair_index == pair])
        area = _choose_root_area(box_area(boxes[pair_index == pair]), *area_range)
        width = math.sqrt(area / aspect_ratio)
        sides = (round_half_up(side / CELL_SIZE) for side in (width, width * aspect_ratio))
        # A root must contain a part, at twice the resolution.
        root_sizes.append([max(side, PART_SIZE // 2) for side in sides])
    return RootAssignment(pair_index.new_tensor(root_sizes), pair_index)


def _estimate_modal_ratio(log_ratios: Tensor) -> float:
    """Return the height / width at the mode of a kernel density estimate of `log_ratios`."""
    limit = _MAX_LOG_ASPECT_RATIO
    grid = torch.linspace(-limit, limit, 201, device=log_ratios.device)
    distances = (grid[:, None] - log_ratios.clamp(-limit, limit)) / _ASPECT_RATIO_BANDWIDTH
    density = torch.exp(-(distances**2)).sum(1)
    return math.exp(grid[density.argmax()])


def _choose_root_area(box_areas: Tensor, min_area: float, max_area: float) -> float:
    """Return the 20th percentile of `box_areas`, clamped to a range."""
    # A root of `min_area` would miss most objects of a class that is usually smaller.
    min_area = min(min_area, max(float(box_areas.median()), _MIN_ROOT_AREA))
    return min(max(float(box_areas.quantile(0.2)), min_area), max_area)


@full_precision
def compute_warped_cells(
    pixels: Tensor, box: list[float], root_size: list[int], features: CellFeatures
) -> Tensor:
    """Return the features of `box` after resizing it to a root, as voc-release5's `warppos` does.

    Args:
        pixels: The image [3, H, W]. Its border is replicated where the crop exceeds it.
        box: x1, y1, x2, y2.
        root_size: The root's width and height, in cells.
        features: The feature function.

    Returns:
        Cells [height, width, C].
    """
    for axis, cell_count in enumerate(root_size):
        start, end = box[axis], box[axis + 2]
        margin = (end - start) / cell_count  # feature maps lack the outer ring of cells
        indices = torch.arange(
            math.floor(start - margin + 0.5), math.floor(end + margin + 0.5), device=pixels.device
        )
        dim = 2 - axis
        pixels = pixels.index_select(dim, indices.clamp(0, pixels.shape[dim] - 1))
    shape = [(cell_count + 2) * CELL_SIZE for cell_count in reversed(root_size)]
    warped = F.interpolate(pixels[None], shape, mode="bilinear", antialias=True)
    (maps,) = features(warped, [CELL_SIZE])
    return maps[0].permute(1, 2, 0)


@full_precision
def cluster_orientations(cells: Tensor, mirror_matrix: Tensor, seed: int) -> Tensor:
    """Mirror a subset of the examples so that all have the same left-right orientation.

    This is 2-means with each example and its mirror image constrained to opposite clusters, which
    is equivalent to choosing signs s that maximize the norm of `sum(s * (cells - mirrored))`.

    Args:
        cells: [N, h, w, C].
        mirror_matrix: [C, C], from `CellFeatures.get_mirror_matrix`.
        seed: Seeds the random restarts.

    Returns:
        [N, h, w, C], each example or its mirror image.
    """
    mirrored = cells.flip(2) @ mirror_matrix
    differences = (cells - mirrored).flatten(1)
    gram = (differences @ differences.T).fill_diagonal_(0)
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(cells), (_ORIENTATION_RESTARTS,), generator=generator, device="cpu")
    signs = gram[:, starts.to(cells.device)].sign()
    for _ in range(_ORIENTATION_ITERATIONS):
        # Damping keeps the simultaneous updates from oscillating.
        signs = 0.6 * signs + 0.4 * (gram @ signs).sign()
    signs = signs.sign()
    squared_norms = (signs * (gram @ signs)).sum(0)
    best_signs = signs[:, squared_norms.argmax()]
    return torch.where(best_signs[:, None, None, None] < 0, mirrored, cells)


def _find_best_anchor(
    energy: Tensor, other_anchors: list[tuple[int, int]]
) -> tuple[tuple[int, int], float]:
    """Return the anchor (x, y) with the most energy outside the other parts, and its mean."""
    remaining_energy = energy.clone()
    for x, y in other_anchors:
        remaining_energy[y : y + PART_SIZE, x : x + PART_SIZE] = 0
    mean_energy = F.avg_pool2d(remaining_energy[None], PART_SIZE, 1)[0]
    y, x = divmod(int(mean_energy.argmax()), mean_energy.shape[1])
    return (x, y), float(mean_energy[y, x])


def _choose_anchors(energy: Tensor, part_count: int, rng: random.Random) -> list[tuple[int, int]]:
    """Place parts greedily on `energy` [H, W], then improve them by random coordinate ascent."""
    greedy_anchors: list[tuple[int, int]] = []
    for _ in range(part_count):
        anchor, _ = _find_best_anchor(energy, greedy_anchors)
        greedy_anchors.append(anchor)

    scored_layouts = []
    for _ in range(_ANCHOR_RESTARTS):
        anchors = list(greedy_anchors)
        part_energies = [0.0] * part_count
        for _ in range(_MAX_ANCHOR_ITERATIONS):
            previous_anchors = list(anchors)
            for part in rng.sample(range(part_count), part_count):
                other_anchors = anchors[:part] + anchors[part + 1 :]
                anchors[part], part_energies[part] = _find_best_anchor(energy, other_anchors)
            if anchors == previous_anchors:
                break
        scored_layouts.append((sum(value**2 for value in part_energies), anchors))
    return max(scored_layouts)[1]


@full_precision
def add_parts(
    model: LatentLinearModel, part_count: int, features: CellFeatures, seed: int
) -> LatentLinearModel:
    """Initialize parts from the regions of each root where its positive weights have most energy.

    Args:
        model: A root-only model. Each root is upsampled to the parts' resolution.
        part_count: The number of parts per component.
        features: The features that the filters apply to.
        seed: Seeds the search for anchors.

    Returns:
        `model` with parts.
    """
    rng = random.Random(seed)
    filters, anchors = [], []
    for root in model.get_mixture().roots:
        upsampled = F.interpolate(root[None], scale_factor=2, mode="bicubic")[0]
        energy = features.unproject(upsampled).clamp(min=0).square().sum(0).cpu()
        root_anchors = _choose_anchors(energy, part_count, rng)
        patches = torch.stack(
            [upsampled[:, y : y + PART_SIZE, x : x + PART_SIZE] for x, y in root_anchors]
        )
        filters.append(_INITIAL_PART_NORM * F.normalize(patches.flatten(1)).view_as(patches))
        anchors.append(root_anchors)
    return model.with_parts(torch.stack(filters), model.root_sizes.new_tensor(anchors))
