"""The settings of the DPM detector and of its training."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from clod_torch.config.checks import (
    check_choices,
    check_fields,
    check_finite,
    check_holdout_fraction,
    check_minimum,
    check_positive,
    check_range,
)


@dataclass(kw_only=True)
class DetectorSettings:
    """Inference with a deformable part model (DPM).

    Args:
        score_threshold: Detections must score above this.
        interval: Pyramid levels per octave.
        exhaustive: Score every position of every level exactly, instead of pruning.
        box_prediction: Regress each box from the positions of its parts.
        voting: Box voting: the windows that NMS removes adjust a detection's box and score.
            Default: as a saved detector has it; otherwise on, except for voc-release5's models.
        max_side: Larger images are downscaled to this many pixels before detection.
        max_positions: The maximum number of positions of one class in one image that enter NMS.
    """

    score_threshold: float = -1.1
    interval: int = 10
    exhaustive: bool = False
    box_prediction: bool = True
    voting: bool | None = None
    max_side: int = 1024
    max_positions: int = 20_000

    def __post_init__(self) -> None:
        check_positive(self, "interval", "max_positions")
        check_minimum(self, "max_side", minimum=40)
        check_finite(self, "score_threshold")


@dataclass(kw_only=True)
class DetectorTraining:
    """The training of a DPM.

    Args:
        components: Aspect ratios of a class, each a mirrored pair; fewer if boxes are few.
        parts: Parts of each component.
        root_area: The minimum and maximum area of a root filter, in pixels at the image's scale.
        C: The latent SVM's penalty for margin violations.
        root_rounds: The maximum number of latent relabelings, and of hard-negative mining rounds
            for each, while the root filters are trained separately.
        merged_rounds: The same for the mixture of root filters.
        part_rounds: The same for the model with parts.
        negative_images: Images mined for hard negatives in those rounds.
        final_images: Images mined at the end, once each.
        cache_examples: The capacity of a class's negative cache; up to twice that for a class
            with many boxes.
        memory_gb: Classes are trained together as long as their examples fit in this many GB.
        spare: The fraction of images held out, so that the rescorer is fitted on out-of-sample
            detector scores.
    """

    components: int = 3
    parts: int = 8
    root_area: tuple[int, int] = (3000, 5000)
    C: float = 0.001
    root_rounds: tuple[int, int] = (4, 3)
    merged_rounds: tuple[int, int] = (1, 5)
    part_rounds: tuple[int, int] = (8, 10)
    negative_images: int = 200
    final_images: int = 3000
    cache_examples: int = 24_000
    memory_gb: float = 6.0
    spare: float = 0.0

    def __post_init__(self) -> None:
        check_positive(self, "components", "C", "negative_images", "memory_gb")
        check_positive(self, "root_rounds", "merged_rounds", "part_rounds")
        check_minimum(self, "parts", "final_images", minimum=0)
        check_minimum(self, "cache_examples", minimum=100)
        check_minimum(self, "root_area", minimum=576)
        check_fields(
            self,
            "root_area",
            is_valid=lambda area: area >= self.root_area[0],
            requirement="in ascending order",
        )
        check_holdout_fraction(self, "spare")


@dataclass(kw_only=True)
class DetectorConfig(DetectorSettings):
    """The detector that proposes candidates.

    Args:
        model: A saved model whose detector to use instead of training, or "pretrained".
        release5: A directory of voc-release5 models, or one .mat file, to use instead of training.
        features: HOG, or HOG and LBP concatenated and reduced by PCA.
        pca_dimensions: The dimensions that PCA keeps of each cell's 31 + 59.
        lbp_weight: The scale of LBP relative to HOG, before PCA.
    """

    model: Path | None = None
    release5: Path | None = None
    features: Literal["hog", "hog_lbp"] = "hog_lbp"
    pca_dimensions: int = 47
    lbp_weight: float = 1.0
    training: DetectorTraining = field(default_factory=DetectorTraining)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choices(self)
        check_positive(self, "lbp_weight")
        check_range(self, "pca_dimensions", minimum=1, maximum=90)
