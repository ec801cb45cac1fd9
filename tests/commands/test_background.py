"""`fit` with `data.background`."""

import shutil

import pytest
import torch
from helpers import (
    CLASSES,
    get_error_line,
    load_samples,
    make_argv,
    make_noisy_detections,
    make_random_image,
    run_cli,
)
from PIL import Image, ImageOps
from torch import nn

import clod_torch
from clod_torch import CLOD, ExternalDetector, cli, read_image
from clod_torch.data.results import write_detections
from clod_torch.engine.runner import Runner
from clod_torch.io.images import get_content_id
from clod_torch.training.dpm.tasks import MineNegativesTask
from clod_torch.training.plan import make_training_plan

ANNOTATED_COUNT, BACKGROUND_COUNT = 63, 12
BACKGROUND_INDICES = list(range(ANNOTATED_COUNT, ANNOTATED_COUNT + BACKGROUND_COUNT))


def write_noise_images(directory, seeds):
    directory.mkdir(parents=True)
    for seed in seeds:
        pixels = make_random_image(120, 150, seed).permute(1, 2, 0).numpy()
        ImageOps.autocontrast(Image.fromarray(pixels)).save(directory / f"{seed}.png")


@pytest.fixture(scope="module")
def background_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("background")
    write_noise_images(directory / "a", range(6))
    write_noise_images(directory / "b" / "nested", range(6, BACKGROUND_COUNT))
    return directory


@pytest.fixture(scope="module")
def background_paths(background_directory):
    return sorted(background_directory.rglob("*.png"))


@pytest.fixture
def options(dataset_root, config_path, background_directory, tmp_path):
    return {
        "config": config_path,
        "data__root": dataset_root,
        "data__background": background_directory,
        "out": tmp_path / "run",
    }


def make_config(**options):
    return cli.parse_arguments(make_argv("fit", **options))[1]


def make_plan(**options):
    config = make_config(**options)
    return make_training_plan(config, Runner(config))


def select_background(indices):
    return [index for index in indices if index >= ANNOTATED_COUNT]


def list_record_paths(plan, indices):
    return {plan.records[index].path for index in select_background(indices)}


@pytest.mark.parametrize("spare", [0, 0.4])
def test_detector_and_rescorer_get_disjoint_halves(options, background_paths, spare):
    options |= {"detector__training__spare": spare}
    plan = make_plan(**options)
    assert [sample.path for sample in plan.samples[ANNOTATED_COUNT:]] == background_paths
    split = plan.stage_split
    mined, calibrating = map(select_background, (split.detector_indices, split.rescorer_indices))
    assert len(mined) == len(calibrating) == 6
    assert sorted(mined + calibrating) == BACKGROUND_INDICES
    assert select_background(split.candidate_indices) == BACKGROUND_INDICES

    reference = make_plan(**options | {"data__background": None}).stage_split
    assert split.detector_indices == reference.detector_indices + mined
    assert split.rescorer_indices == reference.rescorer_indices + calibrating
    assert split.in_sample == reference.in_sample + [False] * 6


def test_rescorer_images_limits_the_background_images_separately(options):
    split = make_plan(**options, rescorer_images=4).stage_split
    assert (len(split.rescorer_indices), len(select_background(split.rescorer_indices))) == (8, 4)
    assert split.candidate_indices == split.rescorer_indices


def test_fingerprint_depends_on_the_contents_but_not_the_path(
    options, background_directory, tmp_path
):
    expected = make_plan(**options).fingerprint
    assert make_plan(**options | {"data__background": None}).fingerprint != expected
    options["data__background"] = shutil.copytree(background_directory, tmp_path / "copy")
    assert make_plan(**options).fingerprint == expected
    with (tmp_path / "copy" / "a" / "0.png").open("ab") as file:
        file.write(b"\0")
    assert make_plan(**options).fingerprint != expected


def test_duplicates_are_left_out_of_a_directory_inside_the_root(
    options, dataset_root, background_directory, tmp_path, caplog
):
    reference = make_plan(**options)
    root = shutil.copytree(dataset_root, tmp_path / "voc")
    directory = shutil.copytree(background_directory, root / "negatives")
    for split in ("trainval", "test"):
        shutil.copy(load_samples(root, split)[0].path, directory)
    shutil.copy(directory / "a" / "0.png", directory / "copy.png")
    with caplog.at_level("INFO", "clod_torch"):
        plan = make_plan(**options | {"data__root": root, "data__background": directory})
    assert "adding 12 background images, and leaving out 3 duplicates" in caplog.text
    assert len(plan.background_paths) == 15
    assert plan.fingerprint == reference.fingerprint
    assert len(plan.get_test_positions()) == 21


def test_fit_names_an_unusable_directory_or_image(options, dataset_root, tmp_path, capsys):
    directory = options["data__background"] = tmp_path / "negatives"

    def check_error(expected):
        assert run_cli("fit", **options) == 1
        assert expected in get_error_line(capsys)
        assert not options["out"].exists()

    check_error(f"data.background={directory} is not a directory")
    directory.mkdir()
    check_error(f"{directory}: the directory holds no images")
    shutil.copy(load_samples(dataset_root)[0].path, directory)
    check_error(f"data.background={directory} adds no image")
    (directory / "corrupt.jpg").write_text("?")
    check_error(f"{directory / 'corrupt.jpg'}: cannot read the image")


def test_fit_never_replaces_a_background_image(options, capsys):
    directory = options["data__background"] = options["out"] / "filters"
    write_noise_images(directory, [0])
    path = (directory / "0.png").rename(directory / "fish.png")
    assert run_cli("fit", **options, overwrite=True) == 1
    assert f"{path} is an input of this command" in get_error_line(capsys)


def test_fit_mines_half_and_calibrates_a_reused_detector_on_the_other_half(
    options, background_paths, monkeypatch
):
    mined_paths = set()
    load_input = MineNegativesTask.load_input

    def record_path(task, record):
        mined_paths.add(record.path)
        return load_input(task, record)

    monkeypatch.setattr(MineNegativesTask, "load_input", record_path)
    options |= {"data__classes": ["fish"], "detector__training__final_images": 100}
    assert run_cli("fit", **options) == 0
    mined_paths &= set(background_paths)
    assert len(mined_paths) == 6

    model = CLOD.load(options["out"])
    content_ids = set(map(get_content_id, background_paths))
    assert content_ids < model.training_images
    assert content_ids & model.detector.training_images == set(map(get_content_id, mined_paths))

    plan = make_plan(**options, detector__model=options["out"])
    assert not plan.trains_detector
    calibrating_paths = list_record_paths(plan, plan.stage_split.rescorer_indices)
    assert calibrating_paths == set(background_paths) - mined_paths


def test_fit_lowers_the_probabilities_in_similar_images(options, run_directory, model):
    options |= {"detector__model": run_directory}
    assert select_background(make_plan(**options).stage_split.rescorer_indices) == (
        BACKGROUND_INDICES
    )
    assert run_cli("fit", **options) == 0
    write_noise_images(options["out"] / "unseen", range(100, 104))
    images = [read_image(path) for path in (options["out"] / "unseen").iterdir()]
    before, after = (
        torch.cat([detections["scores"] for detections in module(images)]).sum()
        for module in (model, CLOD.load(options["out"]))
    )
    assert after < before / 2


def test_external_detector_searches_every_background_image(options):
    image_shapes = []

    class Network(nn.Module):
        def forward(self, images):
            image_shapes.extend(image.shape[1:] for image in images)
            boxes, labels = torch.tensor([[9.0, 9.0, 80.0, 70.0]]), torch.tensor([0])
            return [
                {"boxes": boxes, "scores": image.mean()[None], "labels": labels} for image in images
            ]

    clod_torch.fit(make_config(**options), ExternalDetector(Network(), CLASSES, CLASSES))
    assert len(image_shapes) == ANNOTATED_COUNT + BACKGROUND_COUNT
    assert image_shapes[ANNOTATED_COUNT:] == [(120, 150)] * BACKGROUND_COUNT


@pytest.mark.parametrize("task", ["classification", "detection"])
def test_background_images_are_whole_image_negatives_without_a_detector(
    options, dataset_root, background_paths, tmp_path, task, capsys
):
    options["task"] = task
    if task == "detection":
        samples = load_samples(dataset_root)
        options["detections"] = tmp_path / "detections.json"
        write_detections(
            options["detections"],
            "coco",
            samples,
            make_noisy_detections(samples),
            sizes=[sample.size for sample in samples],
            classes=CLASSES,
            category_ids=[1, 2, 3],
        )
    assert run_cli("fit", **options | {"data__background": None, "out": tmp_path / "plain"}) == 0
    assert run_cli("fit", **options) == 0
    assert ("do not calibrate" in capsys.readouterr().err) == (task == "detection")

    model, reference = CLOD.load(options["out"]), CLOD.load(tmp_path / "plain")
    content_ids = set(map(get_content_id, background_paths))
    assert model.training_images - reference.training_images == content_ids
    images = [read_image(path) for path in background_paths]
    scores = model.classifier(images)
    assert scores.max() < -0.5
    assert scores.mean() < reference.classifier(images).mean()


def test_plan_warns_about_a_class_in_every_image_unless_there_are_background_images(
    options, dataset_root, tmp_path, caplog
):
    samples = load_samples(dataset_root, "trainval")
    list_path = tmp_path / "fish.txt"
    list_path.write_text("\n".join(sample.id for sample in samples if sample.presence[0] > 0))
    make_plan(**options, data__train_split=list_path)
    options["data__background"] = None
    make_plan(**options)
    assert "--data.background" not in caplog.text
    make_plan(**options, data__train_split=list_path)
    assert "show fish, so the probabilities hold only for images like these" in caplog.text
    assert "--data.background" in caplog.text
