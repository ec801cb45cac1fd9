"""Dense responses of a DPM's root filters."""

from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.ops.dpm.correlation import FilterBank, mirror_filters
from clod_torch.ops.numerics import full_precision, get_floating_dtype
from clod_torch.ops.validation import allow_empty_batch, check_tensors

#: Roots of similar aspect ratio share a bank of this size, which limits their zero padding.
_ROOTS_PER_BANK = 32


class Window(NamedTuple):
    """A rectangle of root positions, in cells. It may extend beyond the feature map."""

    top: int
    left: int
    height: int
    width: int


class ChannelShifts:
    """Crops each channel of a map at a different offset.

    Args:
        offsets: Integer tensor [sides, N, ..., (x, y)].
    """

    def __init__(self, offsets: Tensor) -> None:
        minimum, maximum = offsets.reshape(-1, 2).aminmax(dim=0)
        self.offsets = offsets - minimum
        self.minimum, self.extent = torch.stack([minimum, maximum - minimum]).tolist()

    def crop(self, maps: Tensor, window: Window, offset_slice: slice) -> Tensor:
        """Return `out[b, y, x, c] = maps[b, top + y + dy[c], left + x + dx[c], c]`, 0 off the map.

        The channels of `maps` [B, H, W, C] are those of `offsets[:, offset_slice]`, flattened.
        """
        batch_size, map_height, map_width, channel_count = maps.shape
        (min_x, min_y), (extent_x, extent_y) = self.minimum, self.extent
        top, left = window.top + min_y, window.left + min_x
        height, width = window.height + extent_y, window.width + extent_x
        region = maps.new_zeros(batch_size, height, width, channel_count)
        y0, y1 = max(top, 0), min(top + height, map_height)
        x0, x1 = max(left, 0), min(left + width, map_width)
        if y0 < y1 and x0 < x1:
            region[:, y0 - top : y1 - top, x0 - left : x1 - left] = maps[:, y0:y1, x0:x1]
        # Each position's last dimension runs on to the largest offset, so one gather reads all.
        shape = (batch_size, window.height, window.width)
        run_length = (extent_y * width + extent_x + 1) * channel_count
        runs = region.as_strided((*shape, run_length), region.stride())
        dx, dy = self.offsets[:, offset_slice].reshape(-1, 2).unbind(1)
        channels = torch.arange(channel_count, device=maps.device)
        return runs.gather(3, ((dy * width + dx) * channel_count + channels).expand(*shape, -1))


class Roots:
    """Root filters, prepared for `score_roots`.

    Args:
        filters: [K, C, h, w]. Each root is in the top-left corner, with zeros elsewhere.
        sizes: [K, (x, y)], each root's extent in cells.
        mirror: [C, C]. If given, component 2k is filter k and 2k + 1 its mirror image.
        dtype: The compute dtype: a floating-point type, or int8 on a CPU.

    Attributes:
        filters: [components, h, w, C], with the mirror images.
    """

    @check_tensors(filters="float [K, C, h, w]", sizes="integer [K, 2]", mirror="float [C, C]")
    @full_precision
    def __init__(
        self,
        filters: Tensor,
        sizes: Tensor,
        mirror: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        sides = [filters]
        if mirror is not None:
            columns = torch.arange(filters.shape[3], device=filters.device)
            source_columns = ((columns - sizes[:, :1]) % len(columns))[:, None, None]
            mirrored = mirror_filters(filters, mirror)
            sides.append(mirrored.gather(3, source_columns.expand_as(filters)))
        components = torch.stack(sides, 1).flatten(0, 1).permute(0, 2, 3, 1)
        self.filters = components.to(get_floating_dtype(dtype, filters.device)).contiguous()
        order = (sizes[:, 1] / sizes[:, 0]).argsort(stable=True)
        self.inverse_order = order.argsort()
        self.banks: list[tuple[FilterBank, ChannelShifts]] = []
        for indices in order.split(_ROOTS_PER_BANK):
            extent = sizes[indices].amax(0)
            width, height = extent.tolist()
            offsets = (extent - 1).repeat(len(sides), len(indices), 1)
            offsets[1:, :, 0] = sizes[indices, 0] - 1  # mirroring moves a root to the right edge
            bank = FilterBank(filters[indices, :, :height, :width], mirror, dtype)
            self.banks.append((bank, ChannelShifts(offsets)))


@check_tensors(features="float [B, C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def score_roots(features: Tensor, roots: Roots, window: Window) -> Tensor:
    """Correlate feature maps with root filters.

    Args:
        features: [B, C, H, W], zero beyond its edges.
        roots: The filters.
        window: The positions of a root's top-left cell.

    Returns:
        Responses [B, components, window.height, window.width].
    """
    maps, bank_scores = features.permute(0, 2, 3, 1), []
    for bank, shifts in roots.banks:
        responses = bank.correlate(bank.prepare(maps), slice(None))
        cropped = shifts.crop(responses.flatten(3), window, slice(None))
        bank_scores.append(cropped.unflatten(3, responses.shape[3:]).transpose(3, 4))
    scores = torch.cat(bank_scores, 3).index_select(3, roots.inverse_order)
    return scores.flatten(3).permute(0, 3, 1, 2)
