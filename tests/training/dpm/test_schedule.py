"""The order of phases, relabeling iterations and mining rounds."""

import pytest

from clod_torch.config import DetectorTraining
from clod_torch.training.dpm.schedule import Phase, Progress, advance_progress

SETTINGS = DetectorTraining(root_rounds=(2, 3), merged_rounds=(1, 2), part_rounds=(3, 2))


def list_rounds(final_shard_count=0, mining_converged=False, relabeling_converged=False):
    rounds, progress = [], Progress(Phase.WARPED)
    while progress.phase != Phase.DONE:
        rounds.append(progress)
        progress = advance_progress(
            progress,
            SETTINGS,
            final_shard_count=final_shard_count,
            mining_converged=mining_converged,
            # As in training, only the first round of an iteration relabels.
            relabeling_converged=relabeling_converged and progress.round_index == 0,
        )
    return rounds


@pytest.mark.parametrize("final_shard_count", [0, 1, 3])
@pytest.mark.parametrize("mining_converged", [False, True])
def test_schedule_matches_nested_loops(final_shard_count, mining_converged):
    limits = [(1, 1), SETTINGS.root_rounds, SETTINGS.merged_rounds, SETTINGS.part_rounds]
    expected = [
        (phase, relabel_index, round_index)
        for phase, (relabel_count, round_count) in enumerate(limits)
        for relabel_index in range(relabel_count)
        for round_index in range(1 if mining_converged else round_count)
    ]
    expected += [(Phase.FINAL, 0, shard) for shard in range(final_shard_count)]
    assert list_rounds(final_shard_count, mining_converged) == expected


def test_converged_relabeling_ends_phase_after_its_mining_rounds():
    phases = [progress.phase for progress in list_rounds(relabeling_converged=True)]
    assert phases == [Phase.WARPED] + [Phase.ROOTS] * 3 + [Phase.MERGED] * 2 + [Phase.PARTS] * 2
