"""Small examples that launch every kernel, for comparing this back end with plain torch."""

import numpy as np
import torch
from torch import Tensor

from clod_torch import ops
from clod_torch.ops.backends.triton.dense_scoring import DenseScorer
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.dpm.sparse_scoring import place_parts
from clod_torch.ops.encoding.region_scores import score_fisher_regions
from clod_torch.ops.encoding.regions import CodeTable, Regions
from clod_torch.ops.features.packed_maps import PackedFeatureMaps
from clod_torch.ops.image_batch import ImageBatch, shrink_batch
from clod_torch.ops.numerics import full_precision

_TOLERANCE = 5e-3  # float16 correlation has the largest error


def _score_dense(maps: Tensor, roots: ops.Roots, parts: ops.Parts, sizes: Tensor) -> Tensor:
    """Return one component's scores at the 4 x 4 first positions of `maps` [1, C, 8, 8]."""
    if not get_kernels(maps.device):
        window = ops.Window(0, 0, 4, 4)
        return (
            ops.score_roots(maps, roots, window) + ops.score_parts(maps, parts, window)
        ).flatten()
    corners = torch.zeros_like(sizes)
    scorer = DenseScorer(
        roots, parts, sizes, corners[0, :1], maps.new_zeros(2, 1), corners, corners
    )
    levels = np.zeros((1, 2), np.int64), np.zeros(1, np.int64), corners[None] + 3
    return scorer.find_placements(_make_atlas(maps), *levels, -torch.inf)[3]


def _make_atlas(maps: Tensor) -> PackedFeatureMaps:
    return PackedFeatureMaps([maps[0].flatten(1).T], torch.tensor([maps.shape[2:]], device="cpu"))


@full_precision
def run_examples(device: torch.device) -> dict[str, Tensor]:
    """Return the results of fixed inputs on `device`, from the active back end."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    image, points = (256 * draw_uniform(3, 30, 37)).byte(), 40 * draw_uniform(60, 2)
    boxes = torch.cat([points[:9], points[:9] + 20], 1)
    zeros = boxes.new_zeros(len(boxes), dtype=torch.long)
    codes = ops.llc_encode(draw_uniform(60, 128), draw_uniform(8, 128))
    residuals = (100 * draw_uniform(60, 64) - 50).char()
    fisher_inputs = (
        CodeTable(codes.words[:, 0].short(), residuals, points, [60], 8),
        Regions(boxes, zeros, zeros[:, None]),
        None,
        draw_uniform(1, 4 * 8 * 128) - 0.5,
        draw_uniform(8) + 0.1,
    )
    maps, sizes = draw_uniform(1, 16, 8, 8) / 4, zeros[:2].view(1, 2) + 7
    roots = ops.Roots(draw_uniform(1, 16, 7, 7) - 0.5, sizes)
    anchors = (5 * draw_uniform(1, 2, 2)).long()
    parts = ops.Parts(draw_uniform(1, 2, 16, 6, 6) - 0.5, anchors, draw_uniform(1, 2, 4) / 10)
    return {
        "resize": shrink_batch(ImageBatch.from_stack(image), 25)[0].pixels,
        "hog": ops.hog(image),
        "dense_lbp": ops.dense_lbp(image, [12]).values,
        "dense_sift": ops.dense_sift(image, [8]).values,
        "dense_colour": ops.dense_colour(image, [16]).values,
        "dense scores": _score_dense(maps, roots, parts, sizes),
        "place_parts": place_parts(_make_atlas(maps), parts, zeros[:1], zeros[:1], sizes - 6)[1],
        "nms": ops.batched_nms_ioa(boxes, draw_uniform(len(boxes)), zeros),
        "llc_encode": codes.weights,
        "spm_pool": ops.spm_pool(codes, points, boxes, 8),
        "fisher scores": score_fisher_regions(*fisher_inputs, [(2, 2)]),
    }


def compare_examples(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Raise `AssertionError`, naming the example, unless two results of `run_examples` agree."""
    for name, values in expected.items():
        result = actual[name].cpu()
        if result.shape != values.shape or not (result - values).abs().max() <= _TOLERANCE:
            raise AssertionError(f"{name} differs from plain torch by more than {_TOLERANCE}")
