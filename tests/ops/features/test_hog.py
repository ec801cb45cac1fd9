import math
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from clod_torch import ops


def compute_reference_histograms(image, cell_size):
    pixels = image.double().numpy()
    _, height, width = pixels.shape
    rows, columns = math.floor(height / cell_size + 0.5), math.floor(width / cell_size + 0.5)
    angles = np.arange(9) * math.pi / 9
    directions = np.stack([np.cos(angles), np.sin(angles)], 1).round(4)
    histograms = np.zeros((rows, columns, 18))
    for y, x in product(range(1, rows * cell_size - 1), range(1, columns * cell_size - 1)):
        source_y, source_x = min(y, height - 2), min(x, width - 2)
        dx = pixels[:, source_y, source_x + 1] - pixels[:, source_y, source_x - 1]
        dy = pixels[:, source_y + 1, source_x] - pixels[:, source_y - 1, source_x]
        channel = np.argmax(dx**2 + dy**2)
        magnitude = math.hypot(dx[channel], dy[channel])
        projections = directions @ [dx[channel], dy[channel]]
        unsigned_bin = np.argmax(abs(projections))
        signed_bin = unsigned_bin + 9 * (projections[unsigned_bin] < 0)
        cell_y, cell_x = (y + 0.5) / cell_size - 0.5, (x + 0.5) / cell_size - 0.5
        top, left = math.floor(cell_y), math.floor(cell_x)
        for row, column in product((top, top + 1), (left, left + 1)):
            if 0 <= row < rows and 0 <= column < columns:
                weight = (1 - abs(cell_y - row)) * (1 - abs(cell_x - column))
                histograms[row, column, signed_bin] += weight * magnitude
    return histograms


def compute_reference_hog(image, cell_size):
    signed = compute_reference_histograms(image, cell_size)
    rows, columns, _ = signed.shape
    unsigned = signed[..., :9] + signed[..., 9:]
    energy = (unsigned**2).sum(2)
    features = np.zeros((32, rows - 2, columns - 2))
    for y, x in product(range(1, rows - 1), range(1, columns - 1)):
        for block, (top, left) in enumerate([(y, x), (y - 1, x), (y, x - 1), (y - 1, x - 1)]):
            scale = (energy[top : top + 2, left : left + 2].sum() + 1e-4) ** -0.5
            clipped = np.minimum(signed[y, x] * scale, 0.2)
            features[:18, y - 1, x - 1] += clipped / 2
            features[18:27, y - 1, x - 1] += np.minimum(unsigned[y, x] * scale, 0.2) / 2
            features[27 + block, y - 1, x - 1] = 0.2357 * clipped.sum()
    return torch.tensor(features).float()


@pytest.mark.parametrize("size, cell_size", [((37, 44), 8), ((35, 29), 4), ((20, 43), 8)])
@pytest.mark.parametrize("intensity_count", [256, 3])  # 3 gives channel and orientation ties
def test_hog_matches_naive_loop(size, cell_size, intensity_count):
    image = torch.randint(intensity_count, (3, *size), dtype=torch.uint8)
    expected = compute_reference_hog(image, cell_size)
    assert_close(ops.hog(image, cell_size), expected, atol=1e-5, rtol=0)
