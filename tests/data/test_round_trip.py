"""Property tests: random data sets and results read back as they were written."""

import random

import pytest
import torch
from layout_fixtures import CLASS_NAMES, LAYOUT_WRITERS, make_random_images, open_dataset
from torch.testing import assert_close

from clod_torch.config import CandidatesConfig
from clod_torch.data.results import match_results, read_results, write_detections
from clod_torch.structures import ImageSize


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_layout_round_trip(tmp_path, write_layout, seed):
    images = make_random_images(seed)
    write_layout(tmp_path / "mes données", images)
    dataset_index = open_dataset(tmp_path if seed % 2 else tmp_path / "mes données")
    splits = {"train": dataset_index.train_split, "val": dataset_index.test_split}
    for split, actual_split in splits.items():
        samples = dataset_index.load(dataset_index.get_split(actual_split), CLASS_NAMES).samples
        expected_images = [image for image in images if image.split == split]
        assert len(samples) == len(expected_images)
        for image in expected_images:
            (sample,) = [sample for sample in samples if sample.path.match(image.name)]
            expected_boxes = torch.tensor([box for _, box in image.objects]).float().view(-1, 4)
            assert sample.path.is_file() and split in str(sample.path.relative_to(tmp_path))
            assert_close(sample.target["boxes"], expected_boxes)
            expected_labels = [CLASS_NAMES.index(name) for name, _ in image.objects]
            assert sample.target["labels"].tolist() == expected_labels


def make_random_detections(rng, size):
    count = rng.randint(0, 4)
    corners = torch.rand(count, 2, 2).sort(1).values.flatten(1)
    return {
        "boxes": corners * torch.tensor(size.bounds),
        "scores": torch.rand(count),
        "labels": torch.randint(len(CLASS_NAMES), (count,)).sort().values,
    }


@pytest.mark.parametrize("seed", range(len(LAYOUT_WRITERS)))
@pytest.mark.parametrize("results_format", ["coco", "devkit", "yolo"])
def test_results_round_trip(tmp_path, results_format, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    LAYOUT_WRITERS[seed](tmp_path / "data", make_random_images(seed))
    dataset_index = open_dataset(tmp_path / "data")
    samples = dataset_index.load(dataset_index.get_split("all"), CLASS_NAMES).samples
    sizes = [sample.size or ImageSize(120, 160) for sample in samples]
    expected = [make_random_detections(rng, size) for size in sizes]
    path = tmp_path / ("results.json" if results_format == "coco" else "results")
    category_ids = dataset_index.get_json_category_ids(CLASS_NAMES)
    options = {"sizes": sizes, "classes": CLASS_NAMES, "category_ids": category_ids}
    write_detections(path, results_format, samples, expected, **options)

    numbering = dataset_index.layout.category_names
    results = read_results(CandidatesConfig(detections=path), CLASS_NAMES, numbering)
    actual = match_results(
        results, samples, CLASS_NAMES, get_size=sizes.__getitem__, known=dataset_index.index
    )
    for actual_record, expected_record in zip(actual, expected, strict=True):
        order = actual_record["labels"].argsort(stable=True)  # devkit files group rows by class
        actual_record = {name: values[order] for name, values in actual_record.items()}
        assert_close(actual_record, expected_record, check_dtype=False, atol=1e-4, rtol=0)
