"""Stateless tensor functions. They run on their input's device, without autograd.

Images are [..., 1 or 3, H, W], uint8 or float in 0..1. Boxes are `x1, y1, x2, y2` in pixels,
0-based and half-open. Points are (x, y), with the center of the first pixel at (0.5, 0.5).
"""

from clod_torch.ops.boxes import batched_nms_ioa, box_iou
from clod_torch.ops.dpm.parts import Parts, distance_transform, score_parts
from clod_torch.ops.dpm.roots import Roots, Window, score_roots
from clod_torch.ops.encoding.fisher import fisher_gradients, fisher_pool
from clod_torch.ops.encoding.kmeans import Clustering, kmeans
from clod_torch.ops.encoding.knn import CandidateWordIndex, build_word_index, nearest_words
from clod_torch.ops.encoding.llc import Codes, llc_encode
from clod_torch.ops.encoding.pooling import map_pool, spm_pool
from clod_torch.ops.encoding.regions import supporting_regions
from clod_torch.ops.features.color import dense_colour
from clod_torch.ops.features.hog import hog
from clod_torch.ops.features.lbp import dense_lbp, lbp
from clod_torch.ops.features.patches import Descriptors
from clod_torch.ops.features.pyramid import Pyramid, feature_pyramid
from clod_torch.ops.features.sift import dense_sift
from clod_torch.ops.image import resize_area

__all__ = [
    "CandidateWordIndex",
    "Clustering",
    "Codes",
    "Descriptors",
    "Parts",
    "Pyramid",
    "Roots",
    "Window",
    "batched_nms_ioa",
    "box_iou",
    "build_word_index",
    "dense_colour",
    "dense_lbp",
    "dense_sift",
    "distance_transform",
    "feature_pyramid",
    "fisher_gradients",
    "fisher_pool",
    "hog",
    "kmeans",
    "lbp",
    "llc_encode",
    "map_pool",
    "nearest_words",
    "resize_area",
    "score_parts",
    "score_roots",
    "spm_pool",
    "supporting_regions",
]
