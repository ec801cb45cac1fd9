"""Triton kernels. Each function replaces the plain-torch op that its docstring names."""

from clod_torch.ops.backends.triton.boxes import compute_nms_mask
from clod_torch.ops.backends.triton.color import describe_color
from clod_torch.ops.backends.triton.dense_scoring import DenseScorer, supports_dense_scoring
from clod_torch.ops.backends.triton.fisher import score_fisher_regions
from clod_torch.ops.backends.triton.grids import describe_stack
from clod_torch.ops.backends.triton.hog import compute_hog
from clod_torch.ops.backends.triton.image import resize_batch
from clod_torch.ops.backends.triton.knn import find_nearest_words, supports_knn
from clod_torch.ops.backends.triton.launch import IS_INTERPRETED
from clod_torch.ops.backends.triton.lbp import compute_lbp, describe_lbp
from clod_torch.ops.backends.triton.llc import compute_covariances
from clod_torch.ops.backends.triton.pyramid import compute_pyramid_cells
from clod_torch.ops.backends.triton.self_check import compare_examples, run_examples
from clod_torch.ops.backends.triton.sift import describe_sift
from clod_torch.ops.backends.triton.sparse_scoring import find_best_placements, score_roots_at
from clod_torch.ops.backends.triton.spm import pool_spm, score_spm_regions

DESCRIPTOR_FUNCTIONS = {"sift": describe_sift, "lbp": describe_lbp, "colour": describe_color}

__all__ = [
    "DESCRIPTOR_FUNCTIONS",
    "IS_INTERPRETED",
    "DenseScorer",
    "compare_examples",
    "compute_covariances",
    "compute_hog",
    "compute_lbp",
    "compute_nms_mask",
    "compute_pyramid_cells",
    "describe_color",
    "describe_lbp",
    "describe_sift",
    "describe_stack",
    "find_best_placements",
    "find_nearest_words",
    "pool_spm",
    "resize_batch",
    "run_examples",
    "score_fisher_regions",
    "score_roots_at",
    "score_spm_regions",
    "supports_dense_scoring",
    "supports_knn",
]
