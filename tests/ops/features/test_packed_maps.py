import torch
import torch.nn.functional as F

from clod_torch.ops.features.packed_maps import PackedFeatureMaps


def test_crop_and_stack_match_zero_padded_maps():
    sizes = [(4, 6), (7, 3), (1, 1)]
    maps = [torch.randn(*size, 5) for size in sizes]
    packed_maps = PackedFeatureMaps([cells.flatten(0, 1) for cells in maps], torch.tensor(sizes))
    padded = torch.stack(
        [F.pad(cells, (0, 0, 4, 12 - cells.shape[1], 4, 12 - cells.shape[0])) for cells in maps]
    )
    map_index, corners = torch.randint(3, (40,)), torch.randint(-4, 8, (40, 2))
    windows = packed_maps.crop(map_index, corners, 3, 2)
    for actual, index, (x, y) in zip(windows, map_index, corners + 4, strict=True):
        assert torch.equal(actual, padded[index, y : y + 3, x : x + 2])
    assert torch.equal(packed_maps.stack([1, 0]), padded[[1, 0], 4:11, 4:10].permute(0, 3, 1, 2))
