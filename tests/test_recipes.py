"""The blocks of docs/recipes.md give the model's own detections."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, run_cli
from PIL import Image
from torch.testing import assert_close

from clod_torch import CLOD
from clod_torch.structures import select_rows


@pytest.fixture
def run_recipe(dataset_root, run_directory, config_path, model, tmp_path, monkeypatch):
    """Return a function that runs a section with the test model, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CLOD, "pretrained", lambda: model)
    Path("photos").mkdir()
    for path in sorted(dataset_root.glob("JPEGImages/*.jpg"))[:3]:
        shutil.copy(path, "photos")
    shutil.copy(dataset_root / "JPEGImages" / "synthetic_0001.jpg", "photo.jpg")
    sections = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")

    def run(heading):
        (section,) = [text for text in sections if text.startswith(heading)]
        namespace = {}
        for language, source in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
            if language == "python":
                exec(source, namespace)
            else:
                argv = shlex.split(source)[1:]
                assert run_cli(*argv, model=run_directory, config=config_path) == 0
        return namespace

    return run


def test_pandas_recipe_counts_each_images_detections(run_recipe, model):
    counts = run_recipe("pandas")["counts"].stack()
    paths = sorted(Path("photos").iterdir())
    expected = {
        (path.name, name): count
        for path, record in zip(paths, model(paths), strict=True)
        for label, name in enumerate(model.classes)
        if (count := int(((record["labels"] == label) & (record["scores"] >= 0.3)).sum()))
    }
    assert expected
    assert counts[counts > 0].to_dict() == expected


@pytest.mark.filterwarnings("ignore:OpenCV")
def test_supervision_recipe_annotates_the_confident_detections(run_recipe, model):
    actual = run_recipe("supervision")["detections"]
    (record,) = model(["photo.jpg"])
    expected = select_rows(record, record["scores"] >= 0.5)
    assert len(actual) > 0
    assert actual.xyxy.tolist() == expected["boxes"].tolist()
    assert actual.class_id.tolist() == expected["labels"].tolist()
    is_changed = (np.array(Image.open("annotated.png")) != np.array(Image.open("photo.jpg"))).any(2)
    x1, y1, x2, y2 = actual.xyxy[0].astype(int)
    assert is_changed[y1, x1:x2].all() and not is_changed[(y1 + y2) // 2, (x1 + x2) // 2]


def test_video_recipe_yields_every_frame_in_rgb(run_recipe, model):
    namespace = run_recipe("The frames of a video")
    frames = list(namespace["detect_in_video"](model, "clip.mp4", batch_size=2))
    assert [seconds for seconds, _, _ in frames] == [0, 0.5, 1]
    assert len(list(Path().glob("frame_*.png"))) == 3
    for (_, array, actual), left in zip(frames, (0, 20, 40), strict=True):
        source = np.array(namespace["photo"], float)[:, left : left + 320]
        assert np.abs(array - source).mean() < np.abs(array[..., ::-1] - source).mean() / 2
        assert_close(actual, model([Image.fromarray(array)])[0])
