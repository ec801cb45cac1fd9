import shutil

import pytest
from helpers import make_argv

from clod_torch import ClodError, DeformablePartDetector, cli
from clod_torch.config import DetectorConfig
from clod_torch.engine.runner import Runner
from clod_torch.training.plan import load_detector, make_training_plan

ALL_INDICES = list(range(63))


@pytest.fixture
def make_plan(dataset_root, config_path, tmp_path):
    def make(**options):
        options = {
            "config": config_path,
            "data__root": dataset_root,
            "out": tmp_path / "run",
        } | options
        _, fit_config = cli.parse_arguments(make_argv("fit", **options))
        return make_training_plan(fit_config, Runner(fit_config))

    return make


@pytest.mark.parametrize("spare", [0, 0.01])  # 0.01 of 63 images rounds down to none
def test_stages_share_all_images_unless_some_are_held_out(make_plan, spare):
    split = make_plan(detector__training__spare=spare).stage_split
    assert split.detector_indices == split.rescorer_indices == ALL_INDICES
    assert split.in_sample == [True] * 63


def test_spare_partitions_the_training_images(make_plan):
    split = make_plan(detector__training__spare=0.4).stage_split
    assert len(split.rescorer_indices) == 25
    assert sorted(split.detector_indices + split.rescorer_indices) == ALL_INDICES
    assert split.candidate_indices == ALL_INDICES
    assert split.in_sample == [False] * 25
    assert make_plan(detector__training__spare=0.4).stage_split == split
    assert make_plan(detector__training__spare=0.4, seed=1).stage_split != split


def test_rescorer_images_are_nested_subsets_of_the_held_out_images(make_plan):
    small, large, complete = (
        make_plan(detector__training__spare=0.4, rescorer_images=count).stage_split
        for count in (5, 15, None)
    )
    assert (len(small.rescorer_indices), len(large.rescorer_indices)) == (5, 15)
    assert {*small.rescorer_indices} < {*large.rescorer_indices} < {*complete.rescorer_indices}
    assert small.candidate_indices == small.rescorer_indices
    assert small.detector_indices == complete.detector_indices


@pytest.mark.parametrize("has_splits", [True, False])
def test_training_and_test_images_partition_the_data_set(
    make_plan, dataset_root, tmp_path, has_splits
):
    ignore = None if has_splits else shutil.ignore_patterns("ImageSets")
    plan = make_plan(data__root=shutil.copytree(dataset_root, tmp_path / "voc", ignore=ignore))
    test_positions = plan.get_test_positions()
    assert test_positions
    assert sorted(plan.dataset_split.train_positions + test_positions) == list(range(84))
    assert plan.dataset_split.holdout_positions == ([] if has_splits else test_positions)


def test_fingerprint_depends_on_contents_and_settings_but_not_paths(
    make_plan, dataset_root, tmp_path
):
    expected = make_plan().fingerprint
    root = shutil.copytree(dataset_root, tmp_path / "voc")
    assert make_plan(data__root=root, out=tmp_path / "other").fingerprint == expected
    assert make_plan(rescorer_images=30).fingerprint != expected
    assert make_plan(rescorer__budget=7).fingerprint != expected
    with (root / "JPEGImages" / "synthetic_0080.jpg").open("ab") as file:
        file.write(b"\0")
    assert make_plan(data__root=root).fingerprint != expected


def test_detector_images_requires_an_existing_detector(make_plan, tmp_path):
    (tmp_path / "list.txt").write_text("synthetic_0080\n")
    with pytest.raises(ClodError, match=r"detector_images=.*list\.txt describes an existing"):
        make_plan(detector_images=tmp_path / "list.txt")


@pytest.mark.parametrize("voting, expected", [(None, False), (True, True)])
def test_load_detector_keeps_the_saved_voting_unless_it_is_set(
    run_directory, tmp_path, voting, expected
):
    DeformablePartDetector.load(run_directory, voting=False).save(tmp_path)
    detector = load_detector(DetectorConfig(model=tmp_path, voting=voting), None)
    assert detector.settings.voting is expected
