import math

import torch

from clod_torch.evaluation.error_analysis import find_worst_errors


def make_square(x, side=10):
    return [float(x), 0.0, float(x + side), float(side)]


def make_record(boxes, labels, **columns):
    record = {"boxes": torch.tensor(boxes).view(-1, 4), "labels": torch.tensor(labels).long()}
    return record | {name: torch.tensor(values) for name, values in columns.items()}


TARGETS = [
    make_record([make_square(0), make_square(20, 12)], [0, 0]),
    make_record([make_square(0, 30), make_square(40, 50)], [0, 0], difficult=[False, True]),
    make_record([make_square(0, 5)], [1]),
]
DETECTIONS = [
    # A true positive, its duplicate, and a match below the threshold.
    make_record(
        [make_square(0), make_square(1), make_square(20, 12)], [0] * 3, scores=[1, 0.75, 0.25]
    ),
    # The wrong class, a match of a difficult object, and background.
    make_record(
        [make_square(0, 30), make_square(40, 50), make_square(200)],
        [1, 0, 0],
        scores=[0.375, 1, 0.125],
    ),
    make_record([make_square(70)], [0], scores=[0.5]),
]


def test_errors_are_counted_and_ordered():
    errors = find_worst_errors(DETECTIONS, TARGETS, [0, 1], 0.5, max_count=8)
    assert (errors.false_positive_count, errors.missed_object_count) == (2, 3)
    assert errors.false_positives == [
        (0, 0, make_square(1), 0.75),
        (2, 0, make_square(70), 0.5),
        (1, 1, make_square(0, 30), 0.375),
    ]
    assert errors.missed_objects == [
        (1, 0, make_square(0, 30), -math.inf),
        (0, 0, make_square(20, 12), 0.25),
        (2, 1, make_square(0, 5), -math.inf),
    ]


def test_each_selected_class_gets_an_example():
    errors = find_worst_errors(DETECTIONS, TARGETS, [0, 1], 0.5, max_count=2)
    assert [error.label for error in errors.false_positives + errors.missed_objects] == [0, 1] * 2
    errors = find_worst_errors(DETECTIONS, TARGETS, [1], 0.5, max_count=2)
    assert [error.label for error in errors.false_positives + errors.missed_objects] == [1, 1]


def test_without_detections_every_object_is_missed():
    errors = find_worst_errors([make_record([], [], scores=[])] * 3, TARGETS, [0, 1], 0.5, 8)
    assert (errors.false_positives, errors.missed_object_count) == ([], 4)
