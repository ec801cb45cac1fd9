"""Compile every Triton kernel at the shipped shapes, without a GPU, and print its resource use.

    python scripts/compile_kernels.py 90    # the compute capability: 80 is an A100, 90 an H100

It fails if a kernel spills registers, needs more shared memory than any supported GPU has, is
never compiled, or is compiled again for another image size.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from clod_torch import CLOD, BagOfWordsClassifier, DeformablePartDetector, ops
from clod_torch.detector.features import CellFeatures
from clod_torch.ops import dispatch
from clod_torch.ops.backends import triton as kernels
from clod_torch.ops.backends.triton.launch import LAUNCH_OPTIONS
from clod_torch.structures import Mixture

MAX_SHARED_BYTES = 99 << 10  # of compute capabilities 8.6 and 8.9


class OfflineDriver:
    """A Triton driver that reports a compilation target and needs no GPU."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


def make_detector(channels, component_count, part_count):
    """Return a detector of the given shape, with arbitrary weights."""
    features = CellFeatures()
    if channels != 32:
        features.fit(torch.rand(200, 90), channels - 1, 1.0)
    shape = component_count, part_count
    mixture = Mixture(
        roots=[torch.zeros(channels, 7, 11)] * component_count,
        parts=torch.zeros(*shape, channels, 6, 6),
        anchors=torch.zeros(*shape, 2, dtype=torch.long),
        deformation=torch.zeros(*shape, 4),
        biases=torch.zeros(component_count, 2),
        regression=torch.zeros(component_count, 2, 2 * part_count + 3, 4),
    )
    return DeformablePartDetector.from_mixtures({"a": mixture}, features, max_positions=2)


def make_bag_of_words(pooling, with_word_index):
    """Return a classifier at the paper's sizes, with arbitrary weights."""
    classifier = BagOfWordsClassifier(["a"], pooling=pooling, whole_share=0.5)
    for vocabulary, dimensions in zip(classifier.vocabularies.values(), (128, 59), strict=True):
        vocabulary.codebook = torch.rand(vocabulary.width, dimensions)
        if with_word_index:
            vocabulary.centres = vocabulary.codebook[:128]
            vocabulary.shortlists = torch.zeros(128, 512, dtype=torch.int16)
    classifier.svm.weight = torch.zeros(1, classifier.dimensions)
    classifier.svm.bias = torch.ones(1)
    return classifier


def make_workload():
    """Return a function that runs the shipped models and the public ops on a list of images."""
    pretrained = CLOD.pretrained()
    pretrained.detector.settings.max_positions = 2
    # voc-release5's models, the demo's, the small config's, and the maximum channel count.
    shapes = (32, 60, 8), (24, 3, 4), (48, 2, 8), (91, 1, 0)
    detectors = [pretrained.detector, *(make_detector(*shape) for shape in shapes)]
    classifiers = [make_bag_of_words("max", False), make_bag_of_words("log", True)]
    classifiers.append(pretrained.classifier)

    def run_workload(images):
        for detector in detectors:
            detector(images)
        count = len(images)
        boxes = torch.rand(count, 4).sort().values
        record = {"boxes": boxes, "scores": torch.rand(count), "labels": torch.zeros(count).long()}
        for classifier in classifiers:
            classifier.score_regions(images, [record] * count)
        descriptors, points = ops.dense_sift(images[0])
        codes = ops.llc_encode(descriptors, torch.rand(10_240, 128))
        ops.spm_pool(codes, points, boxes, 10_240)

    return run_workload


def get_resource_use(kernel):
    """Return the registers of each thread, and its stack bytes, which hold spilled registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def compile_kernels(capability):
    """Return the kernel variants for the first images, and those that other sizes then added."""
    variants = {}
    original_run = JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = original_run(function, *args, grid=grid, warmup=True, **kwargs)
        variants[kernel.hash] = kernel

    triton.runtime.driver.set_active(OfflineDriver(capability))
    run_workload = make_workload()
    with ExitStack() as patches:
        patches.enter_context(patch.object(JITFunction, "run", compile_only))
        patches.enter_context(patch.object(dispatch, "_load_kernels", return_value=kernels))
        patches.enter_context(patch.dict(os.environ, CLOD_BACKEND="triton"))
        # No kernel runs, so its outputs must start as valid indices.
        patches.enter_context(patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros))
        patches.enter_context(patch.object(torch, "empty_like", torch.zeros_like))
        kernels.run_examples(torch.device("cpu"))
        for channels in (3, 1):
            run_workload([torch.rand(channels, 75, 101)])
        first_variants = dict(variants)
        for sizes in ([(64, 64)], [(33, 49), (96, 128), (1, 1)], [(80, 1100)] + [(48, 48)] * 15):
            run_workload([torch.rand(3, *size) for size in sizes])
    recompiled = [kernel for key, kernel in variants.items() if key not in first_variants]
    return list(first_variants.values()), recompiled


def main():
    variants, recompiled = compile_kernels(int(sys.argv[1]))
    errors = [f"{kernel.name} was compiled again for another size" for kernel in recompiled]
    missing = LAUNCH_OPTIONS.keys() - {kernel.name for kernel in variants}
    errors += [f"{name} was not compiled" for name in missing]
    print(f"Triton {triton.__version__}, sm_{sys.argv[1]}\n")
    print(
        "| kernel | registers | stack bytes | shared bytes | tensor cores |\n" + "| --- " * 5 + "|"
    )
    for kernel in sorted(variants, key=lambda kernel: kernel.name):
        registers, stack_bytes = get_resource_use(kernel)
        shared_bytes = kernel.metadata.shared
        tensor_cores = "yes" if re.search(r"\b(wg)?mma\.", kernel.asm["ptx"]) else "no"
        print(f"| {kernel.name} | {registers} | {stack_bytes} | {shared_bytes} | {tensor_cores} |")
        if stack_bytes or shared_bytes > MAX_SHARED_BYTES:
            errors.append(f"{kernel.name} spills registers or uses too much shared memory")
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
