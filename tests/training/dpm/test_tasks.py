"""Mining for several classes from one pyramid."""

from dataclasses import replace

import torch
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch.engine.tasks import ImageRecord
from clod_torch.structures import ImageSize
from clod_torch.training.dpm.examples import (
    GroundTruthObjects,
    MinedNegatives,
    MiningRequest,
    deserialize_by_label,
    serialize_by_label,
)
from clod_torch.training.dpm.linear_model import build_scanner
from clod_torch.training.dpm.tasks import (
    ClassMiner,
    DetectorPreprocessor,
    MineNegativesTask,
    MiningPyramidTask,
)


def test_mined_negatives_are_independent_of_other_classes(make_random_model):
    first_model, features = make_random_model()
    second_model = replace(make_random_model()[0], root_sizes=torch.tensor([[7, 4], [3, 3]]))
    root_only_model, _ = make_random_model(part_count=0)
    miners = [
        ClassMiner(model, build_scanner([model], features), max_per_image=30, seed=0)
        for model in (first_model, second_model, root_only_model)
    ]
    pyramid_task = MiningPyramidTask(DetectorPreprocessor(features, 500), None)
    record = ImageRecord(None, ImageSize(120, 150), "0" * 8, "")
    pyramids = pyramid_task.compute([record], [make_random_image(120, 150)])
    no_objects = GroundTruthObjects(torch.zeros(0, 4), torch.zeros(0, dtype=torch.bool))

    def mine_negatives(labels, priority_threshold=0.0):
        request = MiningRequest(no_objects, torch.tensor(priority_threshold))
        arguments = serialize_by_label(dict.fromkeys(labels, request))
        task = MineNegativesTask(pyramid_task, {label: miners[label] for label in labels})
        (result,) = task.compute([record.with_arguments(arguments)], pyramids)
        return deserialize_by_label(MinedNegatives, result)

    joint = mine_negatives(range(3))
    for label in range(3):
        single = mine_negatives([label])[label]
        assert len(single.examples) == 30
        assert_close(single.serialize(), joint[label].serialize(), atol=0, rtol=0)

    thresholded = mine_negatives([0], float(joint[0].priorities[7]))[0]
    assert len(thresholded.priorities) == 30
    assert torch.equal(thresholded.examples.vectors, joint[0].examples.vectors[:7])
