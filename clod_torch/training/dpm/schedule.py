"""The training schedule: phases, relabeling iterations in a phase, and mining rounds in those."""

from enum import IntEnum
from typing import NamedTuple

from clod_torch.config import DetectorTraining

#: A round of the final phase mines one shard of this many consecutive training images.
FINAL_SHARD_SIZE = 500


class Phase(IntEnum):
    """The stages of voc-release5's `pascal_train`, in order."""

    WARPED = 0  # roots, on warped positives and random negatives
    ROOTS = 1  # roots, on latent positives of each root's aspect ratio and hard negatives
    MERGED = 2  # the mixture of roots, with each positive's component latent
    PARTS = 3  # the mixture with parts
    FINAL = 4  # more negative images, with the positives fixed
    DONE = 5


class Progress(NamedTuple):
    """A class's next mining round.

    Attributes:
        phase: The phase.
        relabel_index: The relabeling iteration within the phase.
        round_index: The round within the iteration. In the final phase, the shard.
    """

    phase: Phase
    relabel_index: int = 0
    round_index: int = 0

    @property
    def seed_offset(self) -> int:
        return 10_000 * self.phase + 100 * self.relabel_index + self.round_index


def advance_progress(
    progress: Progress,
    settings: DetectorTraining,
    *,
    final_shard_count: int,
    mining_converged: bool,
    relabeling_converged: bool,
) -> Progress:
    """Return the round that follows `progress`.

    Args:
        progress: The round that has just finished.
        settings: The maximum numbers of iterations and rounds in each phase.
        final_shard_count: The number of rounds in the final phase. 0 skips it.
        mining_converged: End this relabeling iteration now.
        relabeling_converged: Make this relabeling iteration the phase's last.
    """
    phase, relabel_index, round_index = progress
    round_index += 1
    if phase == Phase.FINAL:
        is_finished = round_index >= final_shard_count
        return Progress(Phase.DONE) if is_finished else Progress(phase, relabel_index, round_index)

    max_relabelings, max_rounds = {
        Phase.WARPED: (1, 1),
        Phase.ROOTS: settings.root_rounds,
        Phase.MERGED: settings.merged_rounds,
        Phase.PARTS: settings.part_rounds,
    }[phase]
    if relabeling_converged:
        relabel_index = max_relabelings
    if not mining_converged and round_index < max_rounds:
        return Progress(phase, relabel_index, round_index)
    if relabel_index + 1 < max_relabelings:
        return Progress(phase, relabel_index + 1)
    if phase == Phase.PARTS and not final_shard_count:
        return Progress(Phase.DONE)
    return Progress(Phase(phase + 1))
