"""Matches the rows of a results file to a data set's images and classes."""

import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from clod_torch.data.ids import ImageIndex, format_name_list, is_coco_id
from clod_torch.data.results.plausibility import check_confidence_column, check_file_numbers
from clod_torch.errors import ClodError
from clod_torch.io.coco import IMAGE_ID_PREFIX
from clod_torch.io.records import Results
from clod_torch.structures import Detections, ImageSize, Sample, Target, select_rows

log = logging.getLogger(__name__)


def select_searched_classes(classes: Sequence[str], searched: Collection[str]) -> list[str]:
    """Return those of `classes` that a detector searched for, and warn about the others."""
    if not (selected := [name for name in classes if name in searched]):
        names = format_name_list(sorted(searched)) or "nothing"
        raise ClodError(
            f"the results are for {names}, but the images show {format_name_list(classes)}"
        )
    if omitted := [name for name in classes if name not in searched]:
        log.warning(f"left out the classes with no results: {', '.join(omitted)}")
    return selected


def _format_references(references: Sequence[str]) -> str:
    return format_name_list(text.removeprefix(IMAGE_ID_PREFIX) for text in references)


def _apply_file_names(results: Results, image_index: ImageIndex) -> Results:
    """Replace `image_id`s by `results.file_names`, unless the data set's own ids resolve them."""
    if not (file_names := results.file_names):
        return results
    references = set(results.images)
    if image_index.has_coco_ids and None not in map(image_index.find, references):
        return results
    # A file that was given for its categories alone lists other images.
    if not file_names.keys() >= references:
        return results
    if not any(image_index.find_all(file_names[reference]) for reference in references):
        return results
    return results._replace(images=[file_names[reference] for reference in results.images])


def _match_images(
    references: Collection[str], samples: Sequence[Sample], image_index: ImageIndex, strict: bool
) -> dict[str, int]:
    """Return the sample index of each reference to one of `samples`.

    With `strict`, a reference that matches no image of `image_index` is an error.
    """
    indices_by_id = {sample.id: index for index, sample in enumerate(samples)}
    sample_indices: dict[str, int] = {}
    unknown: list[str] = []
    omitted: list[str] = []
    has_reused_ids = False
    for reference in references:
        matches = image_index.find_all(reference)
        selected = [index for index in matches if image_index.ids[index] in indices_by_id]
        if len(selected) > 1:
            names = format_name_list(image_index.ids[index] for index in selected)
            raise ClodError(
                f"the results' image {_format_references([reference])} matches several images, "
                f"{names}: identify images by a file_name with its directory, or choose one "
                "split with --data.split"
            )
        if not selected:
            (unknown if strict and not matches else omitted).append(reference)
            continue
        if len(matches) > 1 and image_index.check_ambiguity:
            image_index.check_ambiguity(reference, selected[0], matches)
            has_reused_ids |= is_coco_id(reference)
        sample_indices[reference] = indices_by_id[image_index.ids[selected[0]]]
    if unknown:
        raise ClodError(
            f"the results name images that the data set lacks: {_format_references(unknown)}"
        )
    if omitted and has_reused_ids:
        raise ClodError(
            f"image ids restart in each split, and the results' ids {_format_references(omitted)} "
            "are not in this one: name their split with --data.split, or add a file_name to each "
            "detection"
        )
    if omitted:
        names = _format_references(omitted)
        log.info(f"left out the results for {len(omitted)} other images: {names}")
    return sample_indices


def _check_distinct_files(sample_indices: dict[str, int], samples: Sequence[Sample]) -> None:
    references: dict[int, str] = {}
    for reference, index in sample_indices.items():
        if (other := references.setdefault(index, reference)) != reference:
            raise ClodError(
                f"the results files {other}.txt and {reference}.txt are both for the image "
                f"{samples[index].id}: remove one, or name a subdirectory with --detections"
            )


def _match_classes(results: Results, classes: Sequence[str]) -> dict[str | int, int]:
    labels: dict[str | int, int] = {name: label for label, name in enumerate(classes)}
    if other_classes := sorted({str(name) for name in results.classes} - labels.keys()):
        if labels.keys().isdisjoint(results.classes):
            raise ClodError(
                f"the results are for {format_name_list(other_classes)}, "
                f"not {format_name_list(classes)}"
            )
        log.warning(f"left out the results for other classes: {', '.join(other_classes)}")
    return labels


def _make_index_tensor(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device="cpu")


def match_results(
    results: Results,
    samples: Sequence[Sample],
    classes: Sequence[str],
    *,
    get_size: Callable[[int], ImageSize],
    known: ImageIndex | None,
) -> list[Detections]:
    """Distribute the rows of a results file over images.

    Args:
        results: Rows with named classes. Those of other images or classes are left out.
        samples: The images.
        classes: The classes. Labels index this list.
        get_size: Returns a sample's size from its index, to scale relative boxes.
        known: The index of the samples' whole data set. With it, an unknown image is an error.

    Returns:
        Each sample's detections, in file order, with float64 boxes and scores.
    """
    image_index = known or ImageIndex(
        [sample.id for sample in samples], [sample.coco_id for sample in samples]
    )
    results = _apply_file_names(results, image_index)
    references = dict.fromkeys(results.images)
    sample_indices = _match_images(references, samples, image_index, strict=known is not None)
    labels = _match_classes(results, classes)
    matches = {reference: samples[index] for reference, index in sample_indices.items()}
    if results.relative:
        _check_distinct_files(sample_indices, samples)
        check_confidence_column(results, matches)
    elif not image_index.has_coco_ids:
        check_file_numbers(results, matches, samples, image_index.ids)

    row_images = _make_index_tensor([sample_indices.get(name, -1) for name in results.images])
    row_labels = _make_index_tensor([labels.get(name, -1) for name in results.classes])
    order = row_images.argsort(stable=True)
    order = order[(row_images[order] >= 0) & (row_labels[order] >= 0)]
    rows: Detections = {"boxes": results.boxes, "scores": results.scores, "labels": row_labels}
    counts = row_images[order].bincount(minlength=len(samples)).tolist()
    detections = [select_rows(rows, image_rows) for image_rows in order.split(counts)]
    for index, record in enumerate(detections):
        if results.relative and counts[index]:
            record["boxes"] *= record["boxes"].new_tensor(get_size(index).bounds)
    return detections


def check_matched_results(
    path: Path, results: Results, detections: Sequence[Detections], targets: Sequence[Target] = ()
) -> None:
    """Refuse results that would silently give no output, or a fraction of their true AP.

    Args:
        path: The results file.
        results: Its rows.
        detections: The output of `match_results`.
        targets: The images' objects, if the user chose no split. The results must then cover more
            than half of the images that have objects.
    """
    if not any(len(record["scores"]) for record in detections):
        if results.images:
            raise ClodError(
                f"{path}: none of its detections is in the split or images given; "
                "--data.split chooses another split"
            )
        log.warning(f"{path} holds no detections")
    elif targets:
        pairs = zip(detections, targets, strict=True)
        covered = [len(record["scores"]) > 0 for record, target in pairs if len(target["labels"])]
        if 2 * sum(covered) <= len(covered):
            raise ClodError(
                f"the results cover only {sum(covered)} of the {len(covered)} images with objects: "
                'give --data.split the list of images that were searched, or "all"'
            )
