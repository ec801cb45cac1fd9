"""A model's training images are excluded from its hold-out and its default test split."""

import json
import shutil
import tarfile

import pytest
from helpers import get_error_line, load_samples, run_cli

from clod_torch import CLOD, DeformablePartDetector
from clod_torch.config import DataConfig
from clod_torch.data import training_images
from clod_torch.data.dataset import DatasetIndex
from clod_torch.io.images import get_content_id
from clod_torch.lightning import stages


@pytest.fixture
def unsplit_dataset(dataset_root, tmp_path):
    return shutil.copytree(
        dataset_root, tmp_path / "unsplit", ignore=shutil.ignore_patterns("ImageSets")
    )


@pytest.fixture
def in_sample_flags(monkeypatch):
    """The `in_sample` of each rescorer that is fitted."""
    calls = []
    fit_rescorer = stages.fit_rescorer

    def record_call(*arguments, in_sample, **options):
        calls.append(in_sample)
        return fit_rescorer(*arguments, in_sample=in_sample, **options)

    monkeypatch.setattr(stages, "fit_rescorer", record_call)
    return calls


def count_scored_images(tmp_path, **options):
    outputs = {"json": tmp_path / "ap.json", "report": tmp_path / "report.html"}
    assert run_cli("test", **options, **outputs) == 0
    return json.loads((tmp_path / "ap.json").read_text())["images"]


def remove_training_image_record(directory):
    """Rewrite a model in format 4, which has no such record."""
    description = json.loads((directory / "model.json").read_text())
    del description["training_images"], description["detector_training_images"]
    (directory / "model.json").write_text(json.dumps(description | {"format_version": 4}))


def test_training_images_are_saved_with_the_model_and_its_detector(
    dataset_root, run_directory, model, tmp_path
):
    expected = {get_content_id(sample.path) for sample in load_samples(dataset_root, "trainval")}
    model.detector.save(tmp_path)
    assert model.training_images == model.detector.training_images == expected
    assert DeformablePartDetector.load(tmp_path, classes=["vase"]).training_images == expected


def test_renamed_training_images_are_recognized(
    dataset_root, config_path, run_directory, tmp_path, capsys, monkeypatch
):
    root = shutil.copytree(dataset_root, tmp_path / "voc")
    sources, destinations = (load_samples(root, split)[:4] for split in ("trainval", "test"))
    for source, destination in zip(sources, destinations, strict=True):
        shutil.copy(source.path, destination.path)
    options = {"model": run_directory, "data__root": root, "config": config_path}
    assert count_scored_images(tmp_path, **options) == 17
    assert "4 of the 21 images in test; they are left out" in capsys.readouterr().err
    assert count_scored_images(tmp_path, **options, data__split="test") == 21
    assert "4 of the 21 images in test; they are included" in capsys.readouterr().err
    monkeypatch.setattr(training_images, "is_voc2007_test", lambda image_ids: True)
    assert count_scored_images(tmp_path, **options) == 21


def test_default_split_of_only_training_images_is_rejected(
    dataset_root, run_directory, tmp_path, capsys
):
    list_directory = shutil.copytree(dataset_root, tmp_path / "voc") / "ImageSets" / "Main"
    shutil.copy(list_directory / "trainval.txt", list_directory / "test.txt")
    assert run_cli("test", model=run_directory, data__root=tmp_path / "voc") == 1
    assert "trained on 63 of the 63 images" in get_error_line(capsys)


def test_official_voc2007_test_split_is_recognized(reference_data):
    with tarfile.open(reference_data / "voc2007-annotations.tar.xz") as archive:
        member = next(member for member in archive if member.name.endswith("Main/test.txt"))
        image_ids = archive.extractfile(member).read().decode().split()
    assert training_images.is_voc2007_test(image_ids)
    assert not training_images.is_voc2007_test(image_ids[1:])


@pytest.mark.parametrize("seed", range(3))
def test_holdout_membership_does_not_depend_on_other_images(unsplit_dataset, seed):
    def get_holdout_ids():
        dataset_index = DatasetIndex(DataConfig(root=unsplit_dataset))
        return {dataset_index.ids[index] for index in dataset_index.split_train_holdout(seed)[1]}

    original_ids = get_holdout_ids()
    removed_ids = {f"synthetic_{index:04}" for index in range(0, 84, 5)}
    for path in list(unsplit_dataset.rglob("synthetic_*")):
        if path.stem in removed_ids:
            path.unlink()
    assert 6 < len(original_ids) < 30
    assert get_holdout_ids() == original_ids - removed_ids


def test_reused_detector_images_are_in_sample_and_never_holdout_ids(
    dataset_root, unsplit_dataset, config_path, run_directory, tmp_path, in_sample_flags
):
    options = {
        "config": config_path,
        "data__root": unsplit_dataset,
        "detector__model": run_directory,
    }
    assert run_cli("fit", **options, out=tmp_path / "new", rescorer__C=[0.7]) == 0
    holdout_ids = (tmp_path / "new" / "holdout.txt").read_text().split()
    assert holdout_ids
    assert {*holdout_ids} < {sample.id for sample in load_samples(dataset_root, "test")}
    assert in_sample_flags == [[False] * (21 - len(holdout_ids)) + [True] * 63]


def test_model_without_a_record_uses_its_holdout_file(
    dataset_root, unsplit_dataset, config_path, run_directory, tmp_path, capsys
):
    model_directory = shutil.copytree(run_directory, tmp_path / "model")
    remove_training_image_record(model_directory)
    holdout = "".join(f"{sample.id}\n" for sample in load_samples(dataset_root, "test"))
    (model_directory / "holdout.txt").write_text(holdout)
    assert CLOD.load(model_directory).training_images is None
    options = {"config": config_path, "data__root": unsplit_dataset}
    assert count_scored_images(tmp_path, **options, model=model_directory, data__split="all") == 84
    assert "trained on 63 of the 84 images" in capsys.readouterr().err
    assert run_cli("fit", **options, detector__model=model_directory, out=tmp_path / "new") == 0
    assert (tmp_path / "new" / "holdout.txt").read_text() == holdout


def test_detector_images_change_the_fingerprint(
    dataset_root, config_path, run_directory, tmp_path, capsys
):
    options = {"config": config_path, "data__root": dataset_root, "detector__model": run_directory}
    assert run_cli("fit", **options, out=tmp_path / "new") == 0
    list_path = tmp_path / "empty.txt"
    list_path.touch()
    assert run_cli("fit", **options, out=tmp_path / "new", detector_images=list_path) == 1
    assert "a different model" in get_error_line(capsys)


def test_listed_detector_images_are_excluded_from_the_test_split(
    dataset_root, config_path, run_directory, tmp_path
):
    (tmp_path / "list.txt").write_text("synthetic_0001\nsynthetic_0002\n")
    options = {"config": config_path, "data__root": dataset_root}
    sources = {"detector__model": run_directory, "detector_images": tmp_path / "list.txt"}
    assert run_cli("fit", **options, **sources, out=tmp_path / "new") == 0
    assert count_scored_images(tmp_path, **options, model=tmp_path / "new") == 19
