"""Fits the classifier: its codebooks, then its linear SVMs."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.classifier import RegionClassifier
from clod_torch.classifier.examples import (
    Examples,
    concatenate_examples,
    select_image_examples,
    select_region_examples,
)
from clod_torch.classifier.local import DescriptorEncoder, LocalClassifier
from clod_torch.engine.tasks import ImageRecord
from clod_torch.lightning.stages import KMeansStage, Stage, SVMStage
from clod_torch.ops.numerics import make_permutation
from clod_torch.structures import Detections, Sample
from clod_torch.svm import LinearSVM
from clod_torch.training.background import BackgroundSample
from clod_torch.training.classifier_tasks import EncodeTask, PoolTask, SampleDescriptorsTask
from clod_torch.training.context import TrainingContext

_MAX_CODEBOOK_IMAGES = 1000


def fit_encoder(context: TrainingContext, classifier: RegionClassifier) -> EncodeTask:
    """Fit the codebooks of `classifier`, if it has any, and return the task that encodes images."""
    if isinstance(classifier, LocalClassifier):
        _fit_codebooks(context, classifier)
    return EncodeTask(classifier, context.runner.cache)


def fit_image_classifier(context: TrainingContext, encode: EncodeTask) -> None:
    """Fit the SVMs of `encode.classifier` on whole images."""
    examples = _select_all_images(context)
    training_masks = torch.ones_like(examples.image_index)[:, None]
    _fit_linear_svm(context, encode.classifier.svm, encode, examples, training_masks)


def fit_region_classifier(
    context: TrainingContext, encode: EncodeTask, candidates: Sequence[Detections]
) -> list[LinearSVM]:
    """Fit the SVMs of `encode.classifier` on all examples, and cross-fit one more set per fold.

    Args:
        context: The training images.
        encode: The result of `fit_encoder`.
        candidates: Each training image's candidates, of which false positives become negatives.

    Returns:
        For each training image, the SVM that was fitted without its fold.
    """
    classifier, device = encode.classifier, context.runner.device
    fold_count = context.config.classifier.folds
    if context.config.classifier.examples == "images":
        examples = _select_all_images(context)
    else:
        examples = _select_regions(context, candidates)
    image_folds = make_permutation(len(context.records), context.config.seed) % fold_count
    # Weakly labeled images are in no fold, so every SVM is trained on them.
    padded_folds = F.pad(image_folds, (0, len(context.weakly_labeled)), value=-1)
    example_folds = padded_folds[examples.image_index]
    # The last training set excludes no fold.
    training_masks = example_folds[:, None] != torch.arange(fold_count + 1, device="cpu")
    stacked_svm = LinearSVM(C=classifier.svm.C, tol=classifier.svm.tol).to(device)
    _fit_linear_svm(context, stacked_svm, encode, examples, training_masks)

    fold_svms = [LinearSVM().to(device) for _ in range(fold_count)]
    class_count = len(classifier.classes)
    stacked_state = stacked_svm.state_dict()
    for set_index, svm in enumerate([*fold_svms, classifier.svm]):
        rows = slice(set_index * class_count, (set_index + 1) * class_count)
        svm.load_state_dict({name: values[rows] for name, values in stacked_state.items()})
    return [fold_svms[fold] for fold in image_folds.tolist()]


def _fit_codebooks(context: TrainingContext, classifier: LocalClassifier) -> None:
    """Run `fit_codebooks` on a random subset of the annotated images, as cached stages."""
    settings, seed = classifier.settings, context.config.seed
    annotated_records = [
        record
        for sample, record in zip(context.samples, context.records, strict=True)
        if not isinstance(sample, BackgroundSample)
    ]
    indices = make_permutation(len(annotated_records), seed)[:_MAX_CODEBOOK_IMAGES]
    records = [annotated_records[index] for index in indices.tolist()]
    sampling_key = [record.digest for record in records], settings.codebook_samples, seed

    def sample_images(encoder: DescriptorEncoder, count: int) -> Iterator[Tensor]:
        task = SampleDescriptorsTask(encoder, count, seed, context.runner.cache)
        for result in context.runner.map(f"sample {encoder.descriptor_type}", task, records):
            yield result["values"]

    def run_kmeans(encoder: DescriptorEncoder, collect_samples: Callable[[], Tensor]) -> None:
        def make_stage() -> Stage:
            return KMeansStage(encoder, collect_samples(), settings.kmeans_iterations, seed)

        key = sampling_key, encoder.extraction_parameters, encoder.fit_parameters
        context.fit_module(f"{encoder.descriptor_type} codebook", encoder, key, make_stage)

    classifier.fit_codebooks(len(records), sample_images, run_kmeans)


def _fit_linear_svm(
    context: TrainingContext,
    svm: LinearSVM,
    encode: EncodeTask,
    examples: Examples,
    training_masks: Tensor,
) -> None:
    """Fit one SVM per column of `training_masks` [examples, sets] and class, set-major."""
    task = PoolTask(encode)
    all_records = [*context.records, *(record for _, record in context.weakly_labeled)]
    records = [
        all_records[index].with_arguments(examples.regions[index]._asdict())
        for index in examples.image_index.unique().tolist()
    ]

    def make_stage() -> Stage:
        shape = len(examples.signs), encode.classifier.dimensions
        vectors = torch.empty(shape, dtype=torch.float16, device=context.runner.device)
        start = 0
        for result in context.runner.map("encode and pool", task, records):
            stop = start + len(result["vectors"])
            vectors[start:stop] = result["vectors"]
            start = stop
        signs = (training_masks[:, :, None] * examples.signs[:, None]).flatten(1)
        return SVMStage(svm, vectors, signs, signs.abs())

    inputs = [(record.digest, record.arguments) for record in records]
    key = task.identity, inputs, examples.signs, training_masks, svm.C
    context.fit_module("linear svm", svm, key, make_stage)


def _select_images(
    images: Sequence[tuple[Sample, ImageRecord]], max_examples: int, seed: int
) -> Examples:
    sized_samples = [(sample, record.size) for sample, record in images]
    return select_image_examples(sized_samples, max_examples, seed)


def _select_all_images(context: TrainingContext) -> Examples:
    """Return the training images and the weakly labeled images, as whole-image examples."""
    images = [*zip(context.samples, context.records, strict=True), *context.weakly_labeled]
    return _select_images(images, context.config.classifier.max_examples, context.config.seed)


def _select_regions(context: TrainingContext, candidates: Sequence[Detections]) -> Examples:
    """Return regions, then weakly labeled images, which get at most half of `max_examples`."""
    settings, seed = context.config.classifier, context.config.seed
    image_quota = min(len(context.weakly_labeled), settings.max_examples // 2)
    region_quota = settings.max_examples - image_quota
    examples = select_region_examples(
        context.samples, candidates, settings.examples, region_quota, seed
    )
    if not image_quota:
        return examples
    return concatenate_examples(examples, _select_images(context.weakly_labeled, image_quota, seed))
