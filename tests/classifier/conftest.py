import json

import pytest
from helpers import CLASSES, load_samples, make_noisy_detections


@pytest.fixture
def detections_path(dataset_root, tmp_path):
    """A COCO results file of noisy detections in every image of `dataset`."""
    samples = load_samples(dataset_root)
    records = []
    for sample, detections in zip(samples, make_noisy_detections(samples), strict=True):
        columns = (detections[key].tolist() for key in ("boxes", "scores", "labels"))
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
            record = {"file_name": sample.id, "category_name": CLASSES[label], "score": score}
            records.append(record | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    path = tmp_path / "boxes.json"
    path.write_text(json.dumps(records))
    return path
