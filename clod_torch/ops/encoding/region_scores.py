"""Inner products of pooled region vectors with linear SVM weights, for a batch of images.

In each function, `masks` [R, max(codes.counts)] selects the points of each region among those of
its image; None selects the points in its box. `weights` is [classes, dimensions], and the result
is float32 [R, L], for `regions.labels`.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from clod_torch.config import Pooling
from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.encoding.fisher import fisher_gradients, fisher_pool
from clod_torch.ops.encoding.llc import Codes
from clod_torch.ops.encoding.pooling import spm_pool
from clod_torch.ops.encoding.regions import CodeTable, Regions
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import get_offsets

#: Quantization steps per standard deviation in an int8 residual.
RESIDUAL_STEPS = 32
#: Takes one image's boxes [R, 4] and their masks, and returns vectors [R, dimensions].
Pooler = Callable[[Tensor, Tensor | None], Tensor]
#: The (rows, columns) of each level of a spatial pyramid.
Grids = Sequence[tuple[int, int]]


def make_fisher_pooler(
    words: Tensor, residuals: Tensor, points: Tensor, mixture_weights: Tensor, grids: Grids
) -> Pooler:
    """Bind `fisher_pool` to one image's `words` [M], int8 `residuals` [M, D] and `points`."""
    words = words.long()
    word_count = len(mixture_weights)
    gradients = fisher_gradients(residuals / RESIDUAL_STEPS, mixture_weights.float()[words])
    return lambda boxes, masks: fisher_pool(
        gradients, words, points, boxes, word_count, masks, grids
    )


def make_spm_pooler(
    words: Tensor, weights: Tensor, points: Tensor, word_count: int, grids: Grids, pooling: Pooling
) -> Pooler:
    """Bind `spm_pool` to one image's `words` [M, k], LLC `weights` [M, k] and `points`."""
    codes = Codes(words, weights.float())
    return lambda boxes, masks: spm_pool(codes, points, boxes, word_count, masks, grids, pooling)


def multiply_by_class_weights(vectors: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
    """Return [R, L]: each of `vectors` [R, D] times the rows `labels` [R, L] of `weights`."""
    used_labels, columns = labels.unique(return_inverse=True)
    return (vectors @ weights[used_labels].float().T).gather(1, columns)


def _pool_and_multiply(
    make_pooler: Callable[[Tensor, Tensor, Tensor], Pooler],
    codes: CodeTable,
    regions: Regions,
    masks: Tensor | None,
    weights: Tensor,
) -> Tensor:
    """The reference implementation: materialize the vectors, one image at a time."""
    products = regions.boxes.new_empty(regions.labels.shape)
    code_starts, _ = get_offsets(codes.counts)
    for image in regions.image_index.unique().tolist():
        count = codes.counts[image]
        code_rows = slice(code_starts[image], code_starts[image] + count)
        pool = make_pooler(codes.words[code_rows], codes.values[code_rows], codes.points[code_rows])
        (region_rows,) = (regions.image_index == image).nonzero(as_tuple=True)
        for chunk in iter_chunks(len(region_rows), weights.shape[1], weights.device):
            rows = region_rows[chunk]
            vectors = pool(regions.boxes[rows], None if masks is None else masks[rows, :count])
            products[rows] = multiply_by_class_weights(vectors, weights, regions.labels[rows])
    return products


@full_precision
def score_fisher_regions(
    codes: CodeTable,
    regions: Regions,
    masks: Tensor | None,
    weights: Tensor,
    mixture_weights: Tensor,
    grids: Grids,
) -> Tensor:
    """Multiply the regions' Fisher vectors by `weights`. `codes.values` holds int8 residuals."""
    if kernels := get_kernels(weights.device):
        return kernels.score_fisher_regions(codes, regions, masks, weights, mixture_weights, grids)
    make_pooler = partial(make_fisher_pooler, mixture_weights=mixture_weights, grids=grids)
    return _pool_and_multiply(make_pooler, codes, regions, masks, weights)


@full_precision
def score_spm_regions(
    codes: CodeTable,
    regions: Regions,
    masks: Tensor | None,
    weights: Tensor,
    grids: Grids,
    pooling: Pooling,
) -> Tensor:
    """Multiply the regions' `spm_pool` vectors by `weights`. `codes.values` holds LLC weights."""
    if kernels := get_kernels(weights.device):
        return kernels.score_spm_regions(codes, regions, masks, weights, grids, pooling)
    make_pooler = partial(
        make_spm_pooler, word_count=codes.word_count, grids=grids, pooling=pooling
    )
    return _pool_and_multiply(make_pooler, codes, regions, masks, weights)
