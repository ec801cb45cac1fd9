"""The settings of the rescorer."""

from dataclasses import dataclass, field

from clod_torch.config.checks import check_finite, check_minimum, check_positive
from clod_torch.errors import ClodError


@dataclass(kw_only=True)
class RescorerSettings:
    """The RBF SVMs that fuse detector and classifier scores.

    Args:
        budget: The top k candidates of an image are rescored; the rest are ranked below them.
        min_score: A DPM's candidates are rescored only above this score.
        C: Penalties that cross-validation chooses from.
        gamma: RBF kernel coefficients that cross-validation chooses from.
        context_weight: The scale of the box and context features, relative to the candidate's
            detector and classifier scores.
        folds: Cross-validation folds.
        min_examples: A class is rescored only with this many true positives, and as many false
            positives.
        max_examples: The maximum number of candidates that one class's SVM is fitted on.
        overrating: The mean bias of a DPM's scores for the objects that it was trained on.
        overrating_spread: The standard deviation of that bias across objects.
        refine: Refine a DPM's high-probability boxes with the classifier, then demote duplicates.
        mirror: Refine in the horizontally flipped image, which reduces the scores' variance. It
            does not suit classes that differ only in left-right orientation.
    """

    budget: int = 100
    min_score: float | None = -1.0
    C: list[float] = field(default_factory=lambda: [0.1, 1.0])
    gamma: list[float] = field(default_factory=lambda: [0.003, 0.01])
    context_weight: float = 4.0
    folds: int = 3
    min_examples: int = 10
    max_examples: int = 4000
    overrating: float = 0.12
    overrating_spread: float = 0.0
    refine: bool = False
    mirror: bool = False

    def __post_init__(self) -> None:
        check_positive(self, "budget", "C", "gamma")
        check_minimum(self, "context_weight", "overrating", "overrating_spread", minimum=0)
        check_minimum(self, "folds", "min_examples", minimum=2)
        check_minimum(self, "max_examples", minimum=2 * self.min_examples)
        check_finite(self, "min_score")
        for name in ("C", "gamma"):
            if not getattr(self, name):
                raise ClodError(f"the setting {name} needs at least one value")
