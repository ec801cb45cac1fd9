"""Regions as pooled LLC codes."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from clod_torch import ops
from clod_torch.classifier.base import DEFAULTS
from clod_torch.classifier.local import DescriptorEncoder, ImageCodes, LocalClassifier
from clod_torch.config import ClassifierSettings, ExampleSource, Pooling
from clod_torch.ops.encoding.kmeans import fit_word_index, iter_kmeans
from clod_torch.ops.encoding.region_scores import Pooler, make_spm_pooler, score_spm_regions
from clod_torch.ops.encoding.regions import CodeTable, Regions
from clod_torch.structures import Metrics


class LLCEncoder(DescriptorEncoder):
    """Codes a descriptor by locality-constrained linear coding: k nearest words and their weights.

    The arguments are those of `DescriptorEncoder`.
    """

    # The two tensors of a `CandidateWordIndex`. They are empty if the search is exact.
    centres: Tensor
    shortlists: Tensor
    value_name = "weights"
    size_setting = "words"

    def __init__(
        self,
        descriptor_type: str,
        settings: ClassifierSettings,
        sizes: Sequence[int],
        stride: int | None = None,
    ) -> None:
        super().__init__(descriptor_type, settings, sizes, stride)
        self.width = settings.word_count
        self.register_empty_buffers("centres", "shortlists")

    @property
    def fit_parameters(self) -> Any:
        settings = self.settings
        return self.width, settings.kmeans_iterations, settings.shortlist, settings.neighbours

    @property
    def output_scale(self) -> float:
        is_beside_sift = self.descriptor_type == "lbp" and self.settings.sift_sizes
        return self.settings.lbp_weight if is_beside_sift else 1

    def iter_fit(self, samples: Tensor, iterations: int, seed: int) -> Iterator[Metrics]:
        samples = self._prepare_samples(samples)
        shortlist_size = self.settings.shortlist
        for clustering in iter_kmeans(samples, self.width, iterations, seed, shortlist_size):
            self.codebook = clustering.centres
            yield {"inertia": clustering.inertia / len(samples)}
        neighbor_count = self.settings.neighbours
        word_index = fit_word_index(samples, self.codebook, shortlist_size, neighbor_count, seed)
        if word_index is not None:
            self.centres = word_index.centres
            self.shortlists = word_index.words.short()

    def _encode_descriptors(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        word_index = None
        if len(self.centres):
            word_index = ops.CandidateWordIndex(self.centres.float(), self.shortlists)
        words, weights = ops.llc_encode(
            descriptors, self.codebook, self.settings.neighbours, shortlists=word_index
        )
        return words.short(), weights.half()

    def make_pooler(self, codes: ImageCodes) -> Pooler:
        return make_spm_pooler(*codes, self.width, self.settings.grids, self.settings.pooling)

    def compute_products(
        self, codes: CodeTable, regions: Regions, masks: Tensor | None, weights: Tensor
    ) -> Tensor:
        settings = self.settings
        return score_spm_regions(codes, regions, masks, weights, settings.grids, settings.pooling)


class BagOfWordsClassifier(LocalClassifier):
    """The paper's classifier: linear SVMs on LLC codes of SIFT and LBP, in a spatial pyramid.

    Scores are SVM margins. `ClassifierSettings` documents the keyword arguments; `examples`,
    `max_examples` and `folds` affect only `clod_torch.fit`.

    Args:
        classes: The class names, which labels index.
        words: The size of each codebook. Default: the paper's 10,240.
    """

    def __init__(
        self,
        classes: Sequence[str],
        words: int | None = DEFAULTS.words,
        *,
        sift_sizes: Sequence[int] = DEFAULTS.sift_sizes,
        sift_stride: int = DEFAULTS.sift_stride,
        lbp_sizes: Sequence[int] = DEFAULTS.lbp_sizes,
        neighbours: int = DEFAULTS.neighbours,
        shortlist: int = DEFAULTS.shortlist,
        pooling: Pooling = DEFAULTS.pooling,
        lbp_weight: float = DEFAULTS.lbp_weight,
        max_side: int = DEFAULTS.max_side,
        codebook_samples: int = DEFAULTS.codebook_samples,
        kmeans_iterations: int = DEFAULTS.kmeans_iterations,
        pyramid: list[tuple[int, int]] | None = DEFAULTS.pyramid,
        margin: float = DEFAULTS.margin,
        whole_share: float = DEFAULTS.whole_share,
        C: float = DEFAULTS.C,
        examples: ExampleSource = DEFAULTS.examples,
        max_examples: int = DEFAULTS.max_examples,
        folds: int = DEFAULTS.folds,
    ) -> None:
        settings = ClassifierSettings(
            encoder="bag_of_words",
            words=words,
            sift_sizes=list(sift_sizes),
            sift_stride=sift_stride,
            lbp_sizes=list(lbp_sizes),
            neighbours=neighbours,
            shortlist=shortlist,
            pooling=pooling,
            lbp_weight=lbp_weight,
            max_side=max_side,
            codebook_samples=codebook_samples,
            kmeans_iterations=kmeans_iterations,
            pyramid=pyramid,
            margin=margin,
            whole_share=whole_share,
            C=C,
            examples=examples,
            max_examples=max_examples,
            folds=folds,
        ).resolve_defaults()
        encoders = [
            LLCEncoder("sift", settings, settings.sift_sizes, sift_stride),
            LLCEncoder("lbp", settings, settings.lbp_sizes),
        ]
        super().__init__(classes, settings, encoders)

    @property
    def encoder_state(self) -> Any:
        extraction_parameters = [encoder.extraction_parameters for encoder in self.encoders]
        return self.vocabularies, extraction_parameters, self.settings.neighbours
