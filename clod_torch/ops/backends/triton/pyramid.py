"""The feature pyramids of a batch."""

import numpy as np
from torch import Tensor

from clod_torch.ops.backends.triton.hog import compute_cells
from clod_torch.ops.backends.triton.image import get_areas, resize_images
from clod_torch.ops.features.pyramid_plan import PyramidPlan
from clod_torch.ops.image_batch import ImageBatch, get_layouts


def compute_pyramid_cells(batch: ImageBatch, plan: PyramidPlan, *, with_lbp: bool) -> Tensor:
    """Replace `compute_padded_pyramid`: return the `compute_cells` of every map in `plan`."""
    interval = plan.interval
    # The first octave has no resized images of its own: it reads those of the second.
    is_resized = plan.level >= interval
    resized_index = is_resized.cumsum() - 1
    sizes, octaves = plan.image_sizes[is_resized], plan.level[is_resized] // interval
    layouts = get_layouts(sizes)
    pixels = batch.pixels.new_empty(batch.channels * int(get_areas(layouts).sum()))

    originals = batch.layouts[plan.image_index[is_resized][octaves == 1]]
    resize_images(batch.pixels, originals, pixels, layouts[octaves == 1], batch.channels)
    for octave in range(2, octaves.max() + 1):  # each is half of the one before it
        (rows,) = (octaves == octave).nonzero()
        resize_images(pixels, layouts[rows - interval], pixels, layouts[rows], batch.channels)

    map_images = resized_index[np.arange(len(plan.level)) + interval * ~is_resized]
    resized = ImageBatch(pixels, sizes.tolist(), batch.channels)
    return compute_cells(resized, map_images, plan.cell_sizes, plan.map_sizes, with_lbp=with_lbp)
