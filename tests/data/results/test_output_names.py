import pytest
import torch
from helpers import CLASSES, load_samples, make_noisy_detections

from clod_torch.data.results import read_rows, write_detections


@pytest.mark.parametrize("results_format", ["coco", "csv", "devkit", "yolo"])
@pytest.mark.parametrize("name", ["out", "out.txt", "out.json", "out.csv", "out.json.gz", "out.xz"])
def test_results_are_read_back_under_any_name(dataset_root, tmp_path, results_format, name):
    samples = load_samples(dataset_root, "test")[:3]
    detections = make_noisy_detections(samples)
    sizes = [sample.size for sample in samples]
    options = {"sizes": sizes, "classes": CLASSES, "category_ids": [1, 2, 3]}
    write_detections(tmp_path / name, results_format, samples, detections, **options)
    actual = read_rows(tmp_path / name, CLASSES).scores.float()
    expected = torch.cat([record["scores"] for record in detections])
    torch.testing.assert_close(actual.sort().values, expected.sort().values)
