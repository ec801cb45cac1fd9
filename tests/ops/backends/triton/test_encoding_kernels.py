"""Nearest words, LLC, pooling and region scores, against plain torch."""

import pytest
import torch
from helpers import make_random_boxes

from clod_torch import ops
from clod_torch.ops.encoding.region_scores import score_fisher_regions, score_spm_regions
from clod_torch.ops.encoding.regions import CodeTable, Regions

POINT_COUNTS = [150, 0, 70, 9]
GRIDS = [[(1, 1), (3, 3)], [(1, 1), (1, 1), (4, 4), (3, 1)]]


@pytest.mark.parametrize(
    "count, dimensions, word_count, k",
    [(70, 128, 64, 1), (1, 59, 130, 5), (130, 3, 7, 7), (20, 8, 200, 16), (3, 16, 10_240, 5)],
)
def test_nearest_words(compare_backends, count, dimensions, word_count, k):
    inputs = torch.randn(count, dimensions), torch.randn(word_count, dimensions)
    compare_backends(lambda *inputs: ops.nearest_words(*inputs, k), *inputs)


@pytest.mark.parametrize("dtype, k", [(torch.float64, 2), (torch.float32, 17)])
def test_unsupported_searches_use_plain_torch(compare_backends, dtype, k):
    inputs = torch.randn(9, 4, dtype=dtype), torch.randn(30, 4, dtype=dtype)
    compare_backends(lambda *inputs: ops.nearest_words(*inputs, k), *inputs, launches_kernels=False)


@pytest.mark.parametrize("dimensions, k", [(128, 5), (59, 5), (12, 1), (12, 8)])
def test_llc(compare_backends, dimensions, k):
    descriptors, codebook = torch.randn(2, 19, dimensions), torch.randn(70, dimensions)
    descriptors[0, 0] = codebook[3]
    compare_backends(lambda *inputs: ops.llc_encode(*inputs, k), descriptors, codebook, atol=1e-4)


def test_kmeans(compare_backends):
    vectors = torch.randn(90, 5) + 4 * torch.randn(3, 5).repeat(30, 1)
    compare_backends(lambda vectors: ops.kmeans(vectors, 4)[:2], vectors, atol=1e-4)


def test_llc_with_shortlists(run_on_both_backends):
    descriptors, codebook = torch.randn(300, 6), torch.randn(400, 6)
    index = ops.build_word_index(descriptors, codebook, ops.kmeans(descriptors, 9).centres, 70, 5)
    codes, _ = run_on_both_backends(
        lambda x, codebook, index: ops.llc_encode(x, codebook, shortlists=index),
        *(descriptors, codebook, index),
    )
    # Plain torch may search in 16 bits, so the expected words come from the definition.
    listed_words = index.words[torch.cdist(descriptors, index.centres).argmin(1)]
    distances = torch.cdist(descriptors.double(), codebook.double()).gather(1, listed_words)
    assert torch.equal(
        codes.words, listed_words.gather(1, distances.topk(5, largest=False).indices)
    )


@pytest.mark.parametrize("pooling", ["max", "log"])
@pytest.mark.parametrize("masked", [False, True])
def test_spm_pool(compare_backends, masked, pooling):
    boxes, points = make_random_boxes(3), torch.randint(100, (120, 2)).float()
    boxes[0] = torch.tensor([200, 200, 210, 210])
    codes = ops.Codes(torch.randint(19, (120, 3)), torch.randn(120, 3) * torch.rand(120, 1) ** 4)
    masks = torch.rand(3, 120) < 0.3 if masked else None
    compare_backends(
        lambda codes, points, boxes, masks: ops.spm_pool(
            codes, points, boxes, 19, masks, pooling=pooling
        ),
        *(codes, points, boxes, masks),
        atol=1e-5,
    )


def make_regions(label_count, masked):
    """Return regions of `POINT_COUNTS`' images, and their masks. One box is empty."""
    image_index = torch.tensor([0, 0, 1, 3, 3])
    boxes = make_random_boxes(5, 60) + torch.rand(5, 4)
    boxes[1], boxes[3] = torch.tensor([5, 5, 5, 5]), torch.tensor([0, 0, 60, 60])
    regions = Regions(boxes, image_index, torch.randint(3, (5, label_count)))
    return regions, torch.rand(5, max(POINT_COUNTS)) < 0.5 if masked else None


@pytest.mark.parametrize(
    "axes, grids, label_count, masked",
    [(64, GRIDS[0], 1, True), (32, GRIDS[0], 2, False), (32, GRIDS[1], 1, True)],
)
def test_fisher_scores(compare_backends, axes, grids, label_count, masked):
    count, cell_count = sum(POINT_COUNTS), sum(rows * columns for rows, columns in grids)
    words = (3 * torch.rand(count) ** 2).short()  # the fourth word is unused
    residuals = (40 * torch.randn(count, axes)).clamp(-127, 127).char()

    def score(words, residuals, points, *inputs):
        codes = CodeTable(words, residuals, points, POINT_COUNTS, 4)
        return score_fisher_regions(codes, *inputs, grids)

    inputs = words, residuals, 60 * torch.rand(count, 2), *make_regions(label_count, masked)
    weights, mixture_weights = torch.randn(3, cell_count * 8 * axes), torch.rand(4) + 0.1
    compare_backends(score, *inputs, weights, mixture_weights, atol=1e-3)


@pytest.mark.parametrize(
    "pooling, grids, label_count, masked",
    [("max", GRIDS[0], 1, True), ("log", GRIDS[0], 2, False), ("log", GRIDS[1], 1, True)],
)
def test_spm_scores(compare_backends, pooling, grids, label_count, masked):
    count, cell_count = sum(POINT_COUNTS), sum(rows * columns for rows, columns in grids)

    def score(words, values, points, *inputs):
        codes = CodeTable(words, values, points, POINT_COUNTS, 21)
        return score_spm_regions(codes, *inputs, grids, pooling)

    codes = torch.randint(21, (count, 2)).short(), torch.randn(count, 2).half()
    inputs = *codes, 60 * torch.rand(count, 2), *make_regions(label_count, masked)
    compare_backends(score, *inputs, torch.randn(3, cell_count * 21), atol=1e-5)
