"""The settings of the region classifier, and the defaults that depend on its encoder."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from clod_torch.config.checks import (
    check_choices,
    check_fields,
    check_minimum,
    check_positive,
    check_range,
)
from clod_torch.errors import ClodError

Encoder = Literal["fisher", "bag_of_words", "backbone"]
Pooling = Literal["max", "log"]
ExampleSource = Literal["images", "boxes", "false_alarms", "both"]

_PAPER_WORD_COUNT = 10_240
_PAPER_GRIDS = (1, 1), (1, 2), (2, 3)
_DEFAULT_GRIDS = (1, 1), (3, 3)
#: The default length of an image's longer side, in cells of a backbone's last feature map.
_BACKBONE_CELL_COUNT = 24


@dataclass(kw_only=True)
class FisherSettings:
    """The settings that apply only to the encoder `fisher`.

    Args:
        fisher_words: Fisher vectors: Gaussians for each descriptor type.
        fisher_sizes: Fisher vectors: SIFT patch sizes in pixels; an empty list disables SIFT.
        fisher_stride: Fisher vectors: the stride of SIFT patches, in pixels.
        colour_sizes: Fisher vectors: color patch sizes in pixels; an empty list disables color.
    """

    fisher_words: int = 64
    fisher_sizes: list[int] = field(default_factory=lambda: [12, 20, 32])
    fisher_stride: int = 6
    colour_sizes: list[int] = field(default_factory=lambda: [16, 32])


@dataclass(kw_only=True)
class BagOfWordsSettings:
    """The settings that apply only to the encoder `bag_of_words`.

    Args:
        words: Bag of words: the size of each codebook. Default: the paper's 10240.
        sift_sizes: Bag of words: SIFT patch sizes in pixels; an empty list disables SIFT.
        sift_stride: Bag of words: the stride of SIFT patches, in pixels.
        lbp_sizes: Bag of words: LBP patch sizes in pixels, even; an empty list disables LBP.
        neighbours: Bag of words: the nearest words that LLC uses for each descriptor.
        shortlist: Bag of words: candidate words searched for each descriptor; 0 is exact search.
        pooling: Bag of words: reduce a word's weights in a cell to their maximum, or to
            log(1 + their sum).
        lbp_weight: Bag of words: the norm of the LBP vector relative to the SIFT vector's.
    """

    words: int | None = None
    sift_sizes: list[int] = field(default_factory=lambda: [8, 16, 25, 36])
    sift_stride: int = 4
    lbp_sizes: list[int] = field(default_factory=lambda: [12, 16, 20, 24])
    neighbours: int = 5
    shortlist: int = 512
    pooling: Pooling = "max"
    lbp_weight: float = 1.0


@dataclass(kw_only=True)
class BackboneSettings:
    """The settings that apply only to the encoder `backbone`.

    Args:
        backbone: Backbone: a timm model's name, such as timm/resnet50.a1_in1k.
        backbone_stages: Backbone: how many of that model's last feature maps are pooled.
        backbone_side: Backbone: images are resized to about this many pixels on the longer side.
            Default: 768, or 24 patches for a vision transformer.
    """

    backbone: str | None = None
    backbone_stages: int = 2
    backbone_side: int | None = None


@dataclass(kw_only=True)
class CodebookSettings:
    """The settings that Fisher vectors and a bag of words share. A backbone ignores them.

    Args:
        max_side: Larger images are downscaled to this many pixels before descriptor extraction.
        codebook_samples: Descriptors that k-means clusters, for each codebook.
        kmeans_iterations: The maximum number of k-means iterations.
    """

    max_side: int = 500
    codebook_samples: int = 300_000
    kmeans_iterations: int = 10


@dataclass(kw_only=True)
class CommonSettings:
    """The settings that apply to every encoder.

    Args:
        pyramid: The (rows, columns) of each pooling grid. Default: 1 x 1 and 3 x 3, or the
            paper's 1 x 1, 1 x 2 and 2 x 3 with a bag of words.
        margin: The background around a candidate that joins its supporting region, as a fraction
            of its width and height.
        whole_share: The weight of the whole box in a candidate's score; its supporting region
            has the remaining weight.
        C: The linear SVMs' penalty for margin violations.
        examples: The training examples for detection: whole images, ground-truth boxes against
            those of other classes, ground-truth boxes against false positives, or both of those.
        max_examples: The maximum number of training vectors in memory, at 2 bytes a dimension.
        folds: Cross-fitting folds, which give the training images out-of-sample scores.
    """

    pyramid: list[tuple[int, int]] | None = None
    margin: float = 0.0
    whole_share: float = 0.0
    C: float = 1.0
    examples: ExampleSource = "both"
    max_examples: int = 18_000
    folds: int = 5


#: The settings that apply only to each encoder, with their defaults.
ENCODER_DEFAULTS: dict[Encoder, dict[str, Any]] = {
    "fisher": asdict(FisherSettings()),
    "bag_of_words": asdict(BagOfWordsSettings()),
    "backbone": asdict(BackboneSettings()),
}
#: These also apply to a `backbone=` module passed to `fit`, which replaces any configured encoder.
BACKBONE_MODULE_SETTINGS = frozenset({"backbone_stages", "backbone_side"})


def get_named_encoder(values: Mapping[str, Any]) -> Encoder | None:
    """Return the encoder that `encoder`, `backbone` or `words` selects, in that precedence."""
    if values.get("encoder") is not None:
        return values["encoder"]
    if values.get("backbone") is not None:
        return "backbone"
    return None if values.get("words") is None else "bag_of_words"


def resolve_encoder(values: Mapping[str, Any]) -> Encoder:
    """Return the encoder that the classifier settings `values` select, or else the default."""
    return get_named_encoder(values) or "fisher"


def get_unused_defaults(encoder: Encoder) -> dict[str, Any]:
    """Return the defaults of the settings that apply only to encoders other than `encoder`."""
    return {
        name: default
        for owner, defaults in ENCODER_DEFAULTS.items()
        if owner != encoder
        for name, default in defaults.items()
    }


@dataclass(kw_only=True)
class ClassifierSettings(
    CommonSettings, CodebookSettings, BackboneSettings, BagOfWordsSettings, FisherSettings
):
    """The region classifier.

    Args:
        encoder: Fisher vectors, the paper's bag of words, or a network's feature maps. A setting
            of another encoder is an error. Default: backbone if `backbone` is set, else
            bag_of_words if `words` is set, else fisher.
    """

    encoder: Encoder | None = None

    def __post_init__(self) -> None:
        check_choices(self)
        self.check_unused_settings(allow_backbone_module=True)
        self._check_fisher_settings()
        self._check_bag_of_words_settings()
        check_positive(self, "backbone_stages")
        check_range(self, "backbone_side", minimum=64, maximum=2048)
        self._check_codebook_settings()
        self._check_common_settings()

    @property
    def resolved_encoder(self) -> Encoder:
        """`encoder`, or its default."""
        return resolve_encoder(vars(self))

    @property
    def word_count(self) -> int:
        """The size of each codebook: `words` or its default, or else `fisher_words`."""
        if self.resolved_encoder != "bag_of_words":
            return self.fisher_words
        return _PAPER_WORD_COUNT if self.words is None else self.words

    @property
    def grids(self) -> list[tuple[int, int]]:
        """`pyramid`, or its default."""
        if self.pyramid is not None:
            return self.pyramid
        return list(_PAPER_GRIDS if self.resolved_encoder == "bag_of_words" else _DEFAULT_GRIDS)

    def get_backbone_side(self, stride: int) -> int:
        """Return `backbone_side`, or its default for a last feature map with this `stride`."""
        return self.backbone_side or _BACKBONE_CELL_COUNT * stride

    def resolve_defaults(self, backbone_stride: int | None = None) -> Self:
        """Return a copy in which the defaults that depend on the encoder are explicit.

        A classifier holds and saves this copy, so a later change of defaults cannot alter it.

        Args:
            backbone_stride: The stride of the backbone's last feature map, if there is a backbone.
        """
        encoder = self.resolved_encoder
        return replace(
            self,
            encoder=encoder,
            pyramid=self.grids,
            words=self.word_count if encoder == "bag_of_words" else None,
            backbone_side=backbone_stride and self.get_backbone_side(backbone_stride),
        )

    def check_unused_settings(self, *, allow_backbone_module: bool) -> None:
        """Raise a `ClodError` for a non-default setting of an encoder that is not selected.

        Args:
            allow_backbone_module: Accept `BACKBONE_MODULE_SETTINGS` with any encoder.
        """
        encoder = self.resolved_encoder
        for owner, defaults in ENCODER_DEFAULTS.items():
            for name, default in defaults.items():
                if owner == encoder or (allow_backbone_module and name in BACKBONE_MODULE_SETTINGS):
                    continue
                value = getattr(self, name)
                if (list(value) if isinstance(value, tuple) else value) == default:
                    continue
                hint = f"set classifier.encoder to {owner}"
                if owner == "backbone" and self.backbone is None:
                    hint = "set classifier.backbone to a timm model's name"
                raise ClodError(
                    f"the setting {name} is {value}, but applies only to the encoder {owner}, "
                    f"not {encoder}: {hint}, or omit {name}"
                )

    def _check_fisher_settings(self) -> None:
        check_range(self, "fisher_words", minimum=1, maximum=1024)
        check_positive(self, "fisher_stride")
        check_minimum(self, "fisher_sizes", "colour_sizes", minimum=4)
        if not self.fisher_sizes and not self.colour_sizes:
            raise ClodError("the setting fisher_sizes cannot be empty if colour_sizes is empty")

    def _check_bag_of_words_settings(self) -> None:
        check_positive(self, "sift_stride", "neighbours", "lbp_weight")
        check_range(self, "words", minimum=self.neighbours, maximum=32_768)
        if self.shortlist:
            check_minimum(self, "shortlist", minimum=self.neighbours)
        check_minimum(self, "sift_sizes", "lbp_sizes", minimum=4)
        check_fields(self, "lbp_sizes", is_valid=lambda size: size % 2 == 0, requirement="even")
        if not self.sift_sizes and not self.lbp_sizes:
            raise ClodError("the setting sift_sizes cannot be empty if lbp_sizes is empty")

    def _check_codebook_settings(self) -> None:
        check_minimum(self, "max_side", minimum=40)
        check_minimum(self, "codebook_samples", minimum=self.word_count)
        check_positive(self, "kmeans_iterations")

    def _check_common_settings(self) -> None:
        if not self.grids:
            raise ClodError("the setting pyramid needs at least one grid")
        requirement = "pairs of positive numbers"
        check_fields(self, "pyramid", is_valid=lambda grid: min(grid) > 0, requirement=requirement)
        check_minimum(self, "margin", minimum=0)
        check_range(self, "whole_share", minimum=0, maximum=1)
        check_positive(self, "C")
        check_minimum(self, "folds", "max_examples", minimum=2)
