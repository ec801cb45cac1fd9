import ctypes
import ctypes.util

import numpy as np
import pytest
import torch
from helpers import make_random_image

from clod_torch import ops
from clod_torch.ops.image import to_grayscale


class VlDsiftFilter(ctypes.Structure):
    """The leading fields of VLFeat's struct of this name."""

    _fields_ = (
        ("settings", ctypes.c_int * 14),
        ("window_size", ctypes.c_double),
        ("frame_count", ctypes.c_int),
        ("descriptor_length", ctypes.c_int),
        ("frames", ctypes.POINTER(ctypes.c_double)),
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    )


def compute_vlfeat_sift(gray, bin_size):
    if not (library_name := ctypes.util.find_library("vl")):
        pytest.skip("VLFeat is not installed (libvlfeat1)")
    vlfeat = ctypes.CDLL(library_name)
    vlfeat.vl_dsift_new_basic.restype = ctypes.c_void_p
    height, width = gray.shape
    handle = ctypes.c_void_p(vlfeat.vl_dsift_new_basic(width, height, 4, bin_size))
    vlfeat.vl_dsift_process(handle, ctypes.c_void_p(gray.data_ptr()))
    result = VlDsiftFilter.from_address(handle.value)
    shape = result.frame_count, result.descriptor_length
    descriptors = torch.tensor(np.ctypeslib.as_array(result.descriptors, shape))
    centers = torch.tensor(np.ctypeslib.as_array(result.frames, (result.frame_count, 4))[:, :2])
    vlfeat.vl_dsift_delete(handle)
    return descriptors, centers.float() + 0.5


@pytest.mark.parametrize("size, bin_size", [(8, 2), (16, 4), (25, 6), (36, 9)])
def test_dense_sift_matches_vlfeat(size, bin_size):
    image = make_random_image(90, 113)
    expected, expected_centers = compute_vlfeat_sift(to_grayscale(image.float()), bin_size)
    actual, actual_centers = ops.dense_sift(image, [size])
    assert torch.equal(actual_centers, expected_centers)
    assert torch.cosine_similarity(actual, expected).min() > 0.999
