"""Correlation of feature maps with a bank of filters and their mirror images.

Maps are channels-last here, [B, H, W, C], and zero beyond their edges.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.ops.dispatch import create_backend_correlator
from clod_torch.ops.dpm.column_correlation import (
    ColumnCorrelator,
    DirectCorrelator,
    Im2colCorrelator,
    RowWiseCorrelator,
)
from clod_torch.ops.numerics import has_fast_int8_matmul

#: The largest quantized feature or weight, so that the sum of two fits in an int8.
_QUANTIZED_MAX = 63
_MAX_ROW_WISE_KERNELS = 8


def mirror_filters(filters: Tensor, mirror: Tensor) -> Tensor:
    """Return the mirror images of `filters` [..., C, h, w]. `mirror` [C, C] mirrors one cell."""
    return torch.einsum("dc,...chw->...dhw", mirror, filters.flip(-1))


def _create_correlator(kernels: Tensor) -> ColumnCorrelator:
    if correlator := create_backend_correlator(kernels):
        return correlator
    if not kernels.is_cpu and kernels.dtype == torch.float32:  # cuDNN would round inputs to TF32
        return Im2colCorrelator(kernels)
    if len(kernels) > _MAX_ROW_WISE_KERNELS:
        return DirectCorrelator(kernels)
    return RowWiseCorrelator(kernels)


def _quantize_symmetric(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each of `values` [N, ., ., .] as rounded multiples of its scale [N, 1, 1, 1]."""
    scales = values.abs().amax((1, 2, 3), keepdim=True).clamp_(min=1e-12) / _QUANTIZED_MAX
    return (values / scales).round_(), scales


class PreparedMaps(NamedTuple):
    """One input for each correlator of a bank, and the maps' quantization `scales`, if any."""

    inputs: list[Any]
    scales: Tensor | None


class FilterBank:
    """Filters and, optionally, their mirror images at no further cost.

    A filter is the sum of a symmetric and an antisymmetric one, and its mirror image is their
    difference. Each of the two needs only half its columns, applied to the sum or the
    difference of the map and its mirror image.

    Args:
        filters: [N, C, h, w].
        mirror: [C, C], or None for no mirror images.
        dtype: The compute dtype. With int8, each map and filter is quantized to 7 bits. The rest
            is exact, so a response depends neither on the CPU nor on the other filters.
    """

    def __init__(self, filters: Tensor, mirror: Tensor | None, dtype: torch.dtype) -> None:
        self.channel_count, self.height, self.width = filters.shape[1:]
        self.dtype, self.mirror = dtype, mirror
        self.filter_scales: Tensor | None = None
        if dtype == torch.int8:
            filters, scales = _quantize_symmetric(filters)
            self.filter_scales = scales.flatten() / (1 if mirror is None else 2)
            self.dtype = dtype if has_fast_int8_matmul(filters.device) else torch.float32
        terms = [filters]
        if mirror is not None:
            mirrored, half_width = mirror_filters(filters, mirror), (self.width + 1) // 2
            terms = [(filters + sign * mirrored)[..., :half_width] for sign in (1, -1)]
            if self.filter_scales is None:  # otherwise the scales include this factor
                terms = [term / 2 for term in terms]
        self.correlators = [
            _create_correlator(term.permute(0, 2, 3, 1).flatten(2).to(self.dtype)) for term in terms
        ]

    def _stack_columns(self, maps: Tensor, offsets: range) -> Tensor:
        """Zero-pad `maps`, and concatenate its shifts by the column `offsets` along channels."""
        output_width = maps.shape[2] + self.width - 1
        padding = (0, 0, self.width - 1, self.width - 1, self.height - 1, self.height - 1)
        padded = F.pad(maps.to(self.dtype), padding)
        return torch.cat([padded.narrow(2, offset, output_width) for offset in offsets], 3)

    def prepare(self, maps: Tensor) -> PreparedMaps:
        """Transform `maps` [B, H, W, C] once, for any number of calls of `correlate`."""
        if maps.shape[3] != self.channel_count:
            raise ClodError(
                f"features has {maps.shape[3]} channels, but the filters have {self.channel_count}"
            )
        scales, width = None, self.width
        if self.filter_scales is not None:
            maps, scales = _quantize_symmetric(maps.float())
        if self.mirror is None:
            inputs = [self._stack_columns(maps, range(width))]
        else:
            left = self._stack_columns(maps, range((width + 1) // 2))
            right_offsets = range(width - 1, width // 2 - 1, -1)
            right = self._stack_columns(maps @ self.mirror.to(maps), right_offsets)
            right[..., width // 2 * maps.shape[3] :] = 0  # a middle column counts once
            inputs = [left + right, left.sub_(right)]
        pairs = zip(self.correlators, inputs, strict=True)
        return PreparedMaps([correlator.prepare(values) for correlator, values in pairs], scales)

    def correlate(
        self,
        prepared: PreparedMaps,
        filter_slice: slice,
        pad_top: int = 0,
        pad_bottom: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Return the full correlation: the response wherever a filter overlaps the map.

        Args:
            prepared: The result of `prepare`.
            filter_slice: The n filters to apply.
            pad_top: Rows of zeros to add above the responses.
            pad_bottom: Rows of zeros to add below them.
            dtype: The result's dtype.

        Returns:
            [B, pad_top + H + h - 1 + pad_bottom, W + w - 1, sides, n]. Side 1 holds the mirror
            images, if the bank has them.
        """
        pairs = zip(self.correlators, prepared.inputs, strict=True)
        terms = [correlator.correlate(values, filter_slice) for correlator, values in pairs]
        batch_size, height, width, filter_count = terms[0].shape
        shape = batch_size, pad_top + height + pad_bottom, width, len(terms), filter_count
        responses = terms[0].new_empty(shape, dtype=dtype)
        responses[:, :pad_top] = responses[:, pad_top + height :] = 0
        scales = None
        if self.filter_scales is not None and prepared.scales is not None:
            scales = self.filter_scales[filter_slice] * prepared.scales
            if terms[0].is_floating_point():  # Winograd's sums of integers are not exact
                terms = [term.round_() for term in terms]
        can_write_in_place = scales is None and terms[0].dtype == dtype
        sides = responses[:, pad_top : pad_top + height].unbind(3)
        for sign, side in zip((1, -1), sides, strict=False):
            total = terms[0]
            if len(terms) == 2:
                total = torch.add(*terms, alpha=sign, out=side if can_write_in_place else None)
            side.copy_(total if scales is None else total.float().mul_(scales))
        return responses
