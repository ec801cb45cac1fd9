"""Buffers of over 2^31 elements. On a CPU, the pages that no kernel touches are never mapped."""

import numpy as np
import pytest
import torch
from helpers import make_random_detector, make_random_image
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.ops.dpm.sparse_scoring import place_parts
from clod_torch.ops.features.packed_maps import PackedFeatureMaps
from clod_torch.ops.image_batch import ImageBatch

pytest.importorskip("triton")
from clod_torch.ops.backends.triton import correlation, histograms, image, parts

OFFSET = 2**31 + 16


def place_at_offset(values, offset):
    """Return an uninitialized buffer whose rows from `offset` on are `values`."""
    try:
        buffer = values.new_empty(offset + len(values), *values.shape[1:])
    except RuntimeError as error:
        pytest.skip(f"cannot reserve the buffer: {error}")
    buffer[offset:] = values
    return buffer


def shift_layouts(layouts, offset):
    return layouts + np.array([offset, 0, 0])


def test_resize_and_histograms(kernel_device):
    pixels = ImageBatch.pack([make_random_image(20, 30)[:1]], kernel_device).pixels
    source, target, grid = np.array([[[0, 20, 30]], [[0, 14, 21]], [[0, 4, 6]]])
    resized = pixels.new_empty(14 * 21)
    buffer = place_at_offset(pixels, OFFSET)
    image.resize_images(buffer, shift_layouts(source, OFFSET), resized, target, 1)
    assert_close(resized.cpu(), ops.resize_area(pixels.view(20, 30).cpu(), 0.7).flatten())

    bins, steps = (pixels % 18).byte(), np.array([4])
    inputs = [(bins, source), (place_at_offset(bins, OFFSET), shift_layouts(source, OFFSET))]
    expected, actual = (
        histograms.compute_histograms(values, None, 18, layouts, grid, steps, bilinear=False)
        for values, layouts in inputs
    )
    assert torch.equal(actual, expected)


def test_correlation_distance_transform_and_placement(kernel_device, monkeypatch):
    monkeypatch.setenv("CLOD_BACKEND", "triton")
    model = make_random_detector(16, 1, 1, 2).to(kernel_device).get_scanner().parts
    cells, layouts = torch.rand(9 * 11, 16).to(kernel_device), np.array([[0, 9, 11]])
    costs = parts.pack_costs(model)
    filters = correlation.pack_filters(model.filters.reshape(-1, 6, 6, 16), costs.shape[2])

    def relocate(record):
        row_offset = OFFSET // record[0].shape[1] + 1
        shifted = place_at_offset(record[0], row_offset), shift_layouts(record[1], row_offset)
        return record._make(shifted)

    def transform(relocate):
        maps = correlation.pad_maps(*relocate(correlation.PaddedMaps(cells, layouts)))
        responses = correlation.correlate(
            relocate(maps), [0], filters, costs.shape[2], planar=False
        )
        planes, plane_layouts = parts.compute_distance_transform(relocate(responses), costs)
        return planes.view(-1, *plane_layouts[0, 1:])

    assert torch.equal(transform(relocate), transform(lambda record: record))

    packed_maps, zeros = (
        PackedFeatureMaps([cells], torch.tensor([[9, 11]])),
        cells.new_zeros(1, 2).long(),
    )
    expected = place_parts(packed_maps, model, zeros[:, 0], zeros[:, 1], zeros)
    packed_maps.table, packed_maps.starts = (
        place_at_offset(cells, OFFSET // 16),
        packed_maps.starts + OFFSET // 16,
    )
    assert_close(place_parts(packed_maps, model, zeros[:, 0], zeros[:, 1], zeros), expected)
