"""A DPM's deformable parts: the bounded distance transform, and dense part scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dpm.correlation import FilterBank, mirror_filters
from clod_torch.ops.dpm.roots import ChannelShifts, Window
from clod_torch.ops.numerics import full_precision, get_floating_dtype
from clod_torch.ops.validation import allow_empty_batch, check_range, check_tensors

#: How many cells a part may move from its anchor, along each axis.
MAX_DISPLACEMENT = 4
#: Bounds an int16 response and an int16 cost, so that their difference cannot overflow.
_FIXED_POINT_MAX = 16_000


def _compute_deformation_costs(deformation: Tensor, displacements: Tensor, radius: int) -> Tensor:
    """Return costs [..., (x, y), T] of `displacements` [..., T], each anchor minus placement."""
    quadratic, linear = deformation[..., 0::2, None], deformation[..., 1::2, None]
    costs = (quadratic * displacements + linear) * displacements
    return costs.masked_fill(displacements.abs() > radius, torch.inf)


def _distance_transform_1d(maps: Tensor, dim: int, costs: Tensor, stride: int) -> Tensor:
    """Along `dim`, output j is the maximum over t of `maps[stride * j + t] - costs[t]`."""
    shifted_maps = maps.unfold(dim, len(costs), stride).unbind(-1)
    maximum = shifted_maps[0] - costs[0]
    scratch = torch.empty_like(maximum)
    for shifted, cost in zip(shifted_maps[1:], costs[1:], strict=True):
        maximum.clamp_(min=torch.sub(shifted, cost, out=scratch))
    return maximum


@check_tensors(scores="float [..., P, H, W]", deformation="[P, 4]")
@full_precision
def distance_transform(
    scores: Tensor, deformation: Tensor, radius: int = MAX_DISPLACEMENT
) -> Tensor:
    """Return the bounded generalized distance transform of part responses.

    The output at q is the maximum, over the cells p of the map within `radius` of q on each axis,
    of `scores[p] - ax dx^2 - bx dx - ay dy^2 - by dy`, where d = q - p.

    Args:
        scores: [..., P, H, W].
        deformation: [P, (ax, bx, ay, by)].
        radius: The largest displacement, in cells.

    Returns:
        [..., P, H, W].
    """
    check_range("distance_transform", 0, radius=radius)
    displacements = torch.arange(radius, -radius - 1, -1, device=scores.device)
    costs = _compute_deformation_costs(deformation, displacements, radius)
    x_costs, y_costs = costs.permute(1, 2, 0)[..., None, None]
    padded = F.pad(scores, [radius] * 4, value=-torch.inf)
    return _distance_transform_1d(_distance_transform_1d(padded, -2, y_costs, 1), -1, x_costs, 1)


def _compute_fixed_point_scale(filters: Tensor) -> Tensor:
    """Return the factor [K, 1, 1] that keeps a component's responses within the int16 bound."""
    height, width = filters.shape[-2:]
    max_norm = filters.flatten(2).norm(dim=2, keepdim=True).amax(1, True).clamp(min=1e-3)
    max_cell_norm = 2
    return _FIXED_POINT_MAX / (max_cell_norm * max_norm * (height * width) ** 0.5)


def _mirror_parts(
    filters: Tensor, anchors: Tensor, deformation: Tensor, mirror: Tensor, spans: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if spans is None:
        raise ClodError("Parts requires spans [K] when mirror is given")
    anchors, deformation = anchors.clone(), deformation.clone()
    anchors[..., 0] = spans[:, None] - anchors[..., 0] - filters.shape[-1]
    deformation[..., 1] *= -1
    return mirror_filters(filters, mirror), anchors, deformation


def _interleave_sides(values: Tensor) -> Tensor:
    """Return [sides, K, ...] as [K * sides, ...], the order of the components."""
    return values.transpose(0, 1).flatten(0, 1)


class Parts:
    """The P parts of each of K components, prepared for `score_parts` and sparse scoring.

    Args:
        filters: [K, P, C, h, w].
        anchors: [K, P, (x, y)], in cells from twice the root's position.
        deformation: [K, P, (ax, bx, ay, by)].
        mirror: [C, C]. If given, component 2k is component k and 2k + 1 its mirror image.
        spans: [K], required with `mirror`: a mirrored anchor has x = span - x - w.
        compute_dtype: Approximate the scores: correlate in this dtype, and run the distance
            transform in 16-bit fixed point. Default: exact float32 scores.

    Attributes:
        filters: [components, P, h * w, C], with the mirror images.
        anchors: [components, P, (x, y)].
        placement_costs: [components, P, (x, y), 9], the cost of each placement along an axis.
        strided_costs: [(x, y), 10, sides, K, P], the taps of the stride-2 distance transform.
        score_offsets: [components], what `strided_costs` leaves out of a score.
    """

    @check_tensors(
        filters="float [K, P, C, h, w]",
        anchors="integer [K, P, 2]",
        deformation="float [K, P, 4]",
        mirror="float [C, C]",
        spans="integer [K]",
    )
    @full_precision
    def __init__(
        self,
        filters: Tensor,
        anchors: Tensor,
        deformation: Tensor,
        mirror: Tensor | None = None,
        spans: Tensor | None = None,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        self.model_count, self.part_count, _, self.height, self.width = filters.shape
        dtype, scale = torch.float32, filters.new_ones(self.model_count, 1, 1)
        if compute_dtype:
            dtype, scale = compute_dtype, _compute_fixed_point_scale(filters)
        self.bank = FilterBank((filters * scale[..., None, None]).flatten(0, 1), mirror, dtype)
        sides = [(filters, anchors, deformation)]
        if mirror is not None:
            sides.append(_mirror_parts(filters, anchors, deformation, mirror, spans))
        filters, anchors, deformation = (torch.stack(values) for values in zip(*sides, strict=True))

        storage_dtype = get_floating_dtype(dtype, filters.device)
        self.filters = _interleave_sides(filters).flatten(3).mT.to(storage_dtype).contiguous()
        self.anchors = _interleave_sides(anchors)
        taps = torch.arange(MAX_DISPLACEMENT, -MAX_DISPLACEMENT - 2, -1, device=filters.device)
        self.placement_costs = _compute_deformation_costs(
            _interleave_sides(deformation), taps[:-1], MAX_DISPLACEMENT
        )

        # Only every second anchor is read, so each part takes the even or the odd positions.
        displacements = anchors[..., None] % 2 + taps
        costs = _compute_deformation_costs(deformation, displacements, MAX_DISPLACEMENT)
        # With the minimum cost subtracted, a part scores exactly 0 far outside the map.
        min_costs = costs.amin(-1, keepdim=True)
        costs = (costs - min_costs).permute(3, 4, 0, 1, 2).contiguous()
        if compute_dtype:
            costs = (costs * scale[..., 0]).clamp(max=_FIXED_POINT_MAX).round().short()
        self.strided_costs = costs
        self.score_scales = scale.repeat_interleave(len(sides))
        self.score_offsets = -min_costs.sum((2, 3, 4)).T.flatten()
        self.shifts = ChannelShifts(anchors // 2)


def _get_response_padding(map_length: int, filter_length: int) -> tuple[int, int, int]:
    """Return the first halved anchor whose part can overlap the map, and the zeros at each end."""
    first = -((filter_length + MAX_DISPLACEMENT) // 2)
    last = (map_length - 1 + MAX_DISPLACEMENT) // 2
    pad_before = MAX_DISPLACEMENT - 2 * first - filter_length + 1
    pad_after = 2 * last + MAX_DISPLACEMENT + 2 - map_length
    return first, pad_before, pad_after


@check_tensors(features="float [B, C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def score_parts(features: Tensor, parts: Parts, window: Window | None = None) -> Tensor:
    """Sum the scores of each component's best part placements, at every root position.

    For a root at (x, y), a part scores the `distance_transform` of its filter's response at
    (2x, 2y) + anchor.

    Args:
        features: [B, C, H, W], at twice the roots' resolution, and zero beyond its edges.
        parts: The part filters, anchors and deformation weights.
        window: The root positions. Default: those that cover the map.

    Returns:
        Scores [B, components, window.height, window.width].
    """
    batch_size, _, height, width = features.shape
    window = window or Window(0, 0, (height + 1) // 2, (width + 1) // 2)
    first_y, pad_top, pad_bottom = _get_response_padding(height, parts.height)
    first_x, pad_left, pad_right = _get_response_padding(width, parts.width)
    window = window._replace(top=window.top - first_y, left=window.left - first_x)
    prepared = parts.bank.prepare(features.permute(0, 2, 3, 1))
    side_count, part_count = len(prepared.inputs), parts.part_count
    position_count = batch_size * (height + parts.height) * (width + parts.width)
    model_cost = parts.strided_costs.itemsize * position_count * part_count
    chunk_scores = []
    for chunk in iter_chunks(parts.model_count, model_cost, features.device, multiple=8):
        filter_slice = slice(chunk.start * part_count, chunk.stop * part_count)
        x_costs, y_costs = parts.strided_costs[:, :, :, chunk].flatten(2)
        maps = parts.bank.correlate(prepared, filter_slice, pad_top, pad_bottom, x_costs.dtype)
        maps = _distance_transform_1d(maps.flatten(3), 1, y_costs, 2)
        maps = _distance_transform_1d(F.pad(maps, (0, 0, pad_left, pad_right)), 2, x_costs, 2)
        maps = parts.shifts.crop(maps, window, chunk).float()
        chunk_scores.append(maps.unflatten(3, (side_count, -1, part_count)).sum(5).transpose(3, 4))
    scores = torch.cat(chunk_scores, 3).flatten(3) / parts.score_scales
    return scores.add_(parts.score_offsets).permute(0, 3, 1, 2)
