"""PASCAL VOC average precision (AP), and its bootstrap over images.

Detections are ranked by descending score, and ties keep their input order. `outcomes` are those of
`match_detections`; ignored detections take no rank.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.matching import IGNORED, TRUE_POSITIVE


def _rank_detections(scores: Tensor, outcomes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the detections in rank order, and the true positives' 0-based ranks."""
    order = scores.argsort(descending=True, stable=True)
    order = order[outcomes[order] != IGNORED]
    (ranks,) = (outcomes[order] == TRUE_POSITIVE).nonzero(as_tuple=True)
    return order, ranks


def compute_precision_at_true_positives(scores: Tensor, outcomes: Tensor) -> Tensor:
    """Return the precision at each true positive, in rank order.

    Args:
        scores: [N].
        outcomes: [N].

    Returns:
        Float64 [T], for T true positives.
    """
    _, ranks = _rank_detections(scores, outcomes)
    true_positives = torch.arange(1, len(ranks) + 1, device=scores.device, dtype=torch.float64)
    return true_positives / (ranks + 1)


def _integrate_precision(
    precision: Tensor, true_positives: Tensor, object_count: Tensor, all_points: bool
) -> Tensor:
    """Return AP [...] from `precision` and cumulative `true_positives`, both [..., T]."""
    envelope = precision.flip(-1).cummax(-1).values.flip(-1)
    if all_points:
        zeros = true_positives.new_zeros(*true_positives.shape[:-1], 1)
        return (envelope * true_positives.diff(prepend=zeros)).sum(-1) / object_count
    # Recall >= k / 10 is compared in integers, so that rounding cannot skip a recall level.
    levels = torch.arange(11, device=true_positives.device) * object_count[..., None]
    level_indices = torch.searchsorted(10 * true_positives, levels)
    average = F.pad(envelope, (0, 1)).gather(-1, level_indices).mean(-1)
    return average.where(object_count > 0, torch.nan)


def compute_average_precision(
    scores: Tensor, outcomes: Tensor, object_count: int, all_points: bool = False
) -> float:
    """Compute the AP of one class.

    Args:
        scores: [N].
        outcomes: [N].
        object_count: The number of counted ground-truth objects.
        all_points: Integrate the whole interpolated curve, instead of VOC2007's 11 recall levels.

    Returns:
        The AP in 0..1, or NaN if `object_count` is 0.
    """
    precision = compute_precision_at_true_positives(scores, outcomes)
    true_positives = torch.arange(1, len(precision) + 1, device=scores.device)
    total = true_positives.new_tensor(object_count)
    return float(_integrate_precision(precision, true_positives, total, all_points))


def compute_bootstrap_ap(
    scores: Tensor,
    outcomes: Tensor,
    image_index: Tensor,
    object_counts: Tensor,
    draw_counts: Tensor,
    all_points: bool,
) -> Tensor:
    """Compute the AP of one class in each of B resamples of I images.

    Args:
        scores: [N].
        outcomes: [N].
        image_index: Int64 [N], each detection's image.
        object_counts: Int64 [I], each image's number of counted objects.
        draw_counts: Int64 [B, I], the number of copies of each image in each resample.
        all_points: As in `compute_average_precision`.

    Returns:
        Float64 [B]; NaN for a resample with no objects.
    """
    order, ranks = _rank_detections(scores, outcomes)
    ranked_images = image_index[order]
    results = []
    for chunk in iter_chunks(len(draw_counts), len(ranked_images), draw_counts.device):
        weights = draw_counts[chunk][:, ranked_images]
        true_positives = weights[:, ranks].cumsum(1)
        precision = true_positives.double() / weights.cumsum(1)[:, ranks].clamp(min=1)
        totals = (draw_counts[chunk] * object_counts).sum(1)
        results.append(_integrate_precision(precision, true_positives, totals, all_points))
    return torch.cat(results)


def draw_bootstrap_counts(
    image_count: int, resample_count: int, seed: int, device: torch.device
) -> Tensor:
    """Draw `image_count` images with replacement, `resample_count` times.

    Returns:
        Int64 [resample_count, image_count] on `device`: how often each image was drawn. The result
        depends on `seed`, and not on the device.
    """
    generator = torch.Generator().manual_seed(seed)
    shape = resample_count, image_count
    indices = torch.randint(image_count, shape, generator=generator, device="cpu").to(device)
    return torch.zeros_like(indices).scatter_add_(1, indices, torch.ones_like(indices))
