"""Functions and settings that several test modules use."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils._pytree import tree_map_only

from clod_torch import DeformablePartDetector, cli
from clod_torch.config import DataConfig
from clod_torch.data.dataset import DatasetIndex
from clod_torch.detector.features import CellFeatures
from clod_torch.io import coco
from clod_torch.structures import Mixture

ROOT = Path(__file__).parents[2]
CLASSES = ["fish", "house", "vase"]
TINY_SETTINGS = {
    "detector": {
        "interval": 3,
        "pca_dimensions": 15,
        "training": {
            "components": 1,
            "parts": 2,
            "root_area": [1600, 2000],
            "root_rounds": [1, 1],
            "merged_rounds": [1, 1],
            "part_rounds": [1, 2],
            "negative_images": 10,
            "final_images": 10,
            "cache_examples": 400,
        },
    },
    "classifier": {
        "sift_sizes": [12],
        "lbp_sizes": [12],
        "words": 128,
        "shortlist": 32,
        "codebook_samples": 4000,
        "kmeans_iterations": 4,
        "max_examples": 400,
        "folds": 3,
    },
    "rescorer": {"budget": 15, "min_score": None, "C": [1.0], "gamma": [0.01]},
    "trainer": {"accelerator": "cpu", "enable_progress_bar": False},
}


def write_config(path, cache):
    path.write_text(yaml.safe_dump(TINY_SETTINGS | {"cache": {"dir": str(cache)}}))
    return path


def make_argv(command, *positional, **options):
    """`data__root=x` becomes `--data.root x`. Only `fit` takes the whole of a config file."""
    if command != "fit" and "config" in options:
        cache = yaml.safe_load(options.pop("config").read_text())["cache"]["dir"]
        options = {"cache__dir": cache, "trainer__enable_progress_bar": False} | options
    argv = [command, *map(str, positional)]
    for name, value in options.items():
        text = str(value) if isinstance(value, str | Path) else json.dumps(value)
        argv += [f"--{name.replace('__', '.')}", text]
    return argv


def run_cli(command, *positional, **options):
    return cli.main(make_argv(command, *positional, **options))


def spawn_cli(argv, launcher=(ROOT / "train.py",), timeout=600, **options):
    """Run the command line in a subprocess."""
    command = [sys.executable, *map(str, launcher), *argv]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def get_error_line(capsys):
    """The one line that a failed command ends with."""
    error = capsys.readouterr().err
    assert "Traceback" not in error
    last = error.strip().splitlines()[-1]
    assert last.startswith("clod: error: ")
    return last


def make_random_image(height, width, seed=0):
    """A uint8 RGB image with detail at several scales."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        F.interpolate(
            torch.rand(1, 3, height // k + 2, width // k + 2, generator=generator),
            (height, width),
            mode="bilinear",
        )
        for k in (1, 3, 9)
    ]
    return (sum(layers)[0] / 3 * 255).byte()


def make_random_boxes(count, side=100):
    corners = torch.randint(side * 3 // 4, (count, 2))
    return torch.cat([corners, corners + torch.randint(1, side // 2, (count, 2))], 1).float()


def make_random_detector(
    channels, class_count, component_count, part_count, part_size=(6, 6), **settings
):
    """Return a DPM with random weights, and roots of random sizes up to 13 cells a side."""
    features, shape = CellFeatures(), (component_count, part_count)
    if channels != 32:
        features.fit(torch.rand(200, 90), channels - 1, 1.0)

    def make_mixture():
        root_sizes = torch.randint(3, 14, (component_count, 2)).tolist()
        deformation = torch.rand(*shape, 4) / 20 - torch.tensor([0, 0.025, 0, 0.025])
        return Mixture(
            roots=[torch.randn(channels, *size) / 20 for size in root_sizes],
            parts=torch.randn(*shape, channels, *part_size) / 20,
            anchors=torch.randint(6, (*shape, 2)),
            deformation=deformation,
            biases=torch.randn(component_count, 2) / 4,
            regression=torch.randn(component_count, 2, 2 * part_count + 3, 4) / 100,
        )

    mixtures = {f"class {label}": make_mixture() for label in range(class_count)}
    return DeformablePartDetector.from_mixtures(mixtures, features, **settings)


def load_samples(root, split="all"):
    dataset_index = DatasetIndex(DataConfig(root=root))
    return dataset_index.load(dataset_index.get_split(split), CLASSES).samples


def make_noisy_detections(samples, seed=0):
    """Each object, and each object under the wrong names, with uninformative probabilities."""
    generator = torch.Generator().manual_seed(seed)
    detections = []
    for sample in samples:
        boxes, labels = sample.target["boxes"].repeat(3, 1), sample.target["labels"]
        is_correct = torch.arange(len(boxes)) < len(labels)
        detections.append(
            {
                "boxes": boxes + torch.rand(boxes.shape, generator=generator),
                "scores": 0.85 * torch.rand(len(boxes), generator=generator) + 0.1 * is_correct,
                "labels": torch.cat([(labels + k) % 3 for k in range(3)]),
            }
        )
    return detections


def has_equal_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def to_device(device, values):
    """Return `values` with each tensor in it moved, and each module copied, to `device`."""
    values = tree_map_only(nn.Module, lambda module: copy.deepcopy(module).to(device), values)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


def write_coco_data_set(samples, directory):
    """Write `frame_0.jpg` and so on with COCO ids from 1, and the category ids 10, 20 and 30."""
    directory.mkdir(parents=True)
    images, annotations = [], []
    for index, sample in enumerate(samples):
        shutil.copy(sample.path, directory / f"frame_{index}.jpg")
        images.append({"id": index + 1, "file_name": f"frame_{index}.jpg"})
        annotations += coco.make_box_records(index + 1, sample.target, [10, 20, 30])
    categories = [{"id": 10 * (label + 1), "name": name} for label, name in enumerate(CLASSES)]
    contents = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(contents))
