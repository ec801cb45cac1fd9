"""The progress bar of DPM training."""

from collections.abc import Sequence

from clod_torch.data.ids import format_name_list
from clod_torch.engine.progress import ProgressBar
from clod_torch.training.dpm.class_trainer import ClassTrainer
from clod_torch.training.dpm.schedule import Phase, advance_progress

_PHASE_NAMES = {
    Phase.WARPED: "warped positives",
    Phase.ROOTS: "roots",
    Phase.MERGED: "mixture",
    Phase.PARTS: "parts",
    Phase.FINAL: "final negatives",
}
_BAR_FORMAT = "{desc}: {n:.1f}/{total:.0f} rounds [{elapsed}<{remaining}]{postfix}"


def count_remaining_rounds(trainer: ClassTrainer) -> int:
    """Return the number of mining rounds that a class has left if no phase converges early."""
    progress, round_count = trainer.progress, 0
    while progress.phase != Phase.DONE:
        progress = advance_progress(
            progress,
            trainer.settings,
            final_shard_count=trainer.count_final_shards(),
            mining_converged=False,
            relabeling_converged=False,
        )
        round_count += 1
    return round_count


class DetectorProgress:
    """Counts the mining rounds of all classes. The total decreases when a phase converges early.

    Args:
        trainers: The classes that remain to be trained.
        is_enabled: Whether the bar is shown.
    """

    def __init__(self, trainers: Sequence[ClassTrainer], is_enabled: bool) -> None:
        self._remaining_counts = {
            trainer.label: count_remaining_rounds(trainer) for trainer in trainers
        }
        self._finished_count = 0
        self._status = ""
        self._bar = ProgressBar(
            desc="DPMs",
            total=sum(self._remaining_counts.values()),
            bar_format=_BAR_FORMAT,
            disable=not (is_enabled and trainers),
        )

    def start_activity(self, trainers: Sequence[ClassTrainer], activity: str) -> None:
        """Show the names and phases of `trainers`, and what is being done for them."""
        names = format_name_list([trainer.name for trainer in trainers])
        phases = sorted({trainer.progress.phase for trainer in trainers})
        phase_names = ", ".join(_PHASE_NAMES[phase] for phase in phases)
        self._status = f"{names} ({phase_names}): {activity}"
        self._bar.set_postfix_str(self._status, refresh=False)
        self._bar.update(0)

    def report_images(self, done_count: int, image_count: int, round_count: float = 0) -> None:
        """Show the current activity's progress. All its images count as `round_count` rounds."""
        status = f"{self._status}, {done_count}/{image_count} images"
        self._bar.set_postfix_str(status, refresh=False)
        self._advance_to(self._finished_count + round_count * done_count / image_count)

    def finish_round(self, trainer: ClassTrainer) -> None:
        """Count the round that `trainer` has just finished."""
        self._finished_count += 1
        self._remaining_counts[trainer.label] = count_remaining_rounds(trainer)
        self._bar.total = self._finished_count + sum(self._remaining_counts.values())
        self._advance_to(self._finished_count)

    def close(self) -> None:
        if not any(self._remaining_counts.values()):
            self._bar.set_postfix_str("", refresh=False)
        self._bar.close()

    def _advance_to(self, round_count: float) -> None:
        self._bar.n = min(max(round_count, self._bar.n), self._bar.total)
        self._bar.update(0)
