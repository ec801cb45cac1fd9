"""Every public op names an invalid argument, and takes an empty batch."""

import inspect

import pytest
import torch
from helpers import make_random_boxes, make_random_image
from torch.utils._pytree import tree_leaves

from clod_torch import ClodError, ops


def make_arguments(count, point_count=7):
    """Return valid arguments for each op, with `count` items in its batch dimension."""
    images = make_random_image(48, 56).repeat(count, 1, 1, 1)
    boxes, scores, labels = make_random_boxes(count), torch.rand(count), torch.zeros(count).long()
    vectors, codebook = torch.randn(count, 8), torch.randn(6, 8)
    points, words = 99 * torch.rand(point_count, 2), torch.randint(6, (point_count, 5))
    features = torch.randn(count, 4, 9, 11)
    roots = ops.Roots(torch.randn(2, 4, 3, 3), torch.full((2, 2), 3), torch.eye(4))
    parts = ops.Parts(torch.randn(9, 8, 4, 6, 6), torch.ones(9, 8, 2).long(), torch.rand(9, 8, 4))
    image_ops = "dense_colour", "dense_lbp", "dense_sift", "feature_pyramid", "hog", "lbp"
    return dict.fromkeys(image_ops, (images,)) | {
        "batched_nms_ioa": (boxes, scores, labels),
        "box_iou": (boxes, boxes),
        "build_word_index": (vectors, codebook, codebook[:2], 3, 2),
        "distance_transform": (features, torch.rand(4, 4)),
        "fisher_gradients": (vectors, scores),
        "fisher_pool": (torch.randn(point_count, 8), words[:, 0], points, boxes, 6),
        "kmeans": (vectors, 1),
        "llc_encode": (vectors, codebook),
        "map_pool": (torch.randn(5, 6, 8), torch.tensor([130, 130]), boxes),
        "nearest_words": (vectors, codebook),
        "resize_area": (images, 0.5),
        "score_parts": (features, parts),
        "score_roots": (features, roots, ops.Window(0, 0, 4, 5)),
        "spm_pool": (ops.Codes(words, torch.rand(point_count, 5)), points, boxes, 6),
        "supporting_regions": (boxes, scores, labels, points),
    }


OP_NAMES = [name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))]


def list_tensors(result):
    return [value for value in tree_leaves(result) if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("name", OP_NAMES)
@pytest.mark.parametrize("corrupt", [torch.Tensor.numpy, lambda tensor: tensor.flatten()[0]])
def test_invalid_tensor_argument_is_named(name, corrupt):
    op = getattr(ops, name)
    arguments = inspect.signature(op).bind(*make_arguments(3)[name]).arguments
    for parameter, value in arguments.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises(ClodError, match=f"{name}: {parameter} must be"):
                op(**arguments | {parameter: corrupt(value)})


@pytest.mark.parametrize("name", sorted({*OP_NAMES} - {"build_word_index", "kmeans"}))
def test_empty_batch_gives_empty_result(name):
    empty, single = (list_tensors(getattr(ops, name)(*make_arguments(n)[name])) for n in (0, 1))
    assert len(empty[0]) == 0
    assert [(x.shape[1:], x.dtype) for x in empty] == [(x.shape[1:], x.dtype) for x in single]


@pytest.mark.parametrize("name", ["fisher_pool", "spm_pool", "supporting_regions"])
def test_regions_without_points_are_zero(name):
    actual = getattr(ops, name)(*make_arguments(3, point_count=0)[name])
    assert len(actual) == 3 and not actual.any()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.nearest_words(torch.ones(2, 3), torch.ones(4, 5)), r"codebook.*D = 3.*4, 5"),
        (lambda: ops.nearest_words(torch.ones(2, 3), torch.ones(4, 3), 5), "k .* 1 to 4, not 5"),
        (lambda: ops.nearest_words(torch.ones(2, 3).long(), torch.ones(4, 3)), "vectors.*int64"),
        (lambda: ops.box_iou(torch.ones(4), torch.ones(4, device="meta")), "boxes2 is on the"),
        (lambda: ops.hog(make_random_image(30, 30), 0), "cell_size .* at least 1, not 0"),
        (lambda: ops.dense_sift(make_random_image(30, 30), [8.5]), "sizes takes integers"),
        (lambda: ops.kmeans(torch.ones(0, 3), 1), "0"),
        (lambda: ops.Roots(torch.ones(2, 4, 3, 3), torch.ones(3, 2).long()), "Roots: sizes.*K = 2"),
        (lambda: ops.spm_pool(*make_arguments(1)["spm_pool"], pooling="sum"), "pooling must be"),
        (
            lambda: ops.score_parts(torch.ones(1, 5, 9, 9), make_arguments(1)["score_parts"][1]),
            "features has 5 channels, but the filters have 4",
        ),
    ],
)
def test_error_gives_the_expected_and_actual_value(call, message):
    with pytest.raises(ClodError, match=message):
        call()
