"""The latent SVM's bounded cache of hard negatives, and the mining round that fills it."""

from dataclasses import replace

import torch
from torch import Tensor

from clod_torch.training.dpm import latent_svm
from clod_torch.training.dpm.examples import MinedNegatives, NegativeExamples
from clod_torch.training.dpm.linear_model import LatentLinearModel
from clod_torch.training.dpm.mining import add_image_index

#: The priority threshold admits this many times as many negatives as are expected to fit.
_OVERSAMPLING = 1.1
#: A new example must beat the cached ones at its position by this much.
_MIN_SCORE_IMPROVEMENT = 1e-3


class MiningRound:
    """Accumulates one class's mined negatives over the images of one round.

    Args:
        image_count: The number of images that the round mines.
        capacity: The number of negatives that it may add to the cache.
        device: Where to keep them.

    Attributes:
        loss: The hinge loss of all positions in the images so far.
    """

    def __init__(self, image_count: int, capacity: int, device: torch.device) -> None:
        self.image_count = image_count
        self.capacity = capacity
        self.device = device
        self.loss = 0.0
        self._examples: list[NegativeExamples] = []
        self._priorities: list[Tensor] = []

    def add_negatives(self, image_index: int, mined: MinedNegatives) -> None:
        """Record the result for the training image `image_index`."""
        examples = replace(mined.examples, keys=add_image_index(mined.examples.keys, image_index))
        self.loss += float(mined.loss)
        self._examples.append(examples.to(self.device))
        self._priorities.append(mined.priorities.to(self.device))

    def get_priority_threshold(self) -> Tensor:
        """Estimate, from the images so far, the priority that a negative needs to be kept."""
        mined_count = len(self._priorities)
        quota = int(_OVERSAMPLING * self.capacity * mined_count / max(self.image_count, 1))
        padding = torch.zeros(quota + 1, device=self.device)
        return torch.cat([*self._priorities, padding]).topk(quota + 1).values[-1].cpu()

    def pop_examples(self) -> list[NegativeExamples]:
        """Remove and return each image's part of the `capacity` highest-priority examples."""
        image_examples, self._examples = self._examples, []
        counts = [len(examples) for examples in image_examples]
        if sum(counts) <= self.capacity:
            return image_examples
        priorities = torch.cat(
            [values[:count] for values, count in zip(self._priorities, counts, strict=True)]
        )
        ranks = priorities.argsort(descending=True, stable=True).argsort()
        keep_masks = (ranks < self.capacity).split(counts)
        # Each image's examples are sorted by priority, so those kept are a prefix.
        return [
            examples.select(slice(int(mask.sum())))
            for examples, mask in zip(image_examples, keep_masks, strict=True)
        ]


class NegativeCache:
    """At most `capacity` negatives of one class.

    Attributes:
        examples: The negatives, or None if no round has finished since the cache was reset.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.examples: NegativeExamples | None = None

    @property
    def example_count(self) -> int:
        return 0 if self.examples is None else len(self.examples)

    def get_examples(self) -> NegativeExamples:
        assert self.examples is not None, "no mining round has been added"
        return self.examples

    def add_round(self, mining_round: MiningRound, model: LatentLinearModel) -> None:
        """Add the round's negatives, except those no better than a cached one at their position."""
        new_examples = mining_round.pop_examples()
        if not new_examples:
            return
        cached_count = self.example_count
        self.examples = NegativeExamples.concatenate(
            new_examples if self.examples is None else [self.examples, *new_examples]
        )
        del new_examples  # frees their memory before `select` copies the cache

        scores = latent_svm.score_examples(model, self.examples)
        scores[cached_count:] -= _MIN_SCORE_IMPROVEMENT
        group_ids = self.examples.keys.unique(return_inverse=True)[1]
        keep = latent_svm.is_group_maximum(scores, group_ids)
        keep[:cached_count] = True
        self.examples = self.examples.select(keep)

    def evict_easy_examples(self, model: LatentLinearModel) -> int:
        """Keep the highest-scoring examples, and return the number of support vectors.

        Support vectors may fill 7/8 of the capacity. Examples near the margin may fill half.
        """
        examples = self.get_examples()
        scores = latent_svm.score_examples(model, examples)
        support_count = int((scores > latent_svm.SUPPORT_SCORE_THRESHOLD).sum())
        near_margin_count = int((scores > latent_svm.WORKING_SET_SCORE_THRESHOLD).sum())
        keep_count = max(support_count, min(near_margin_count, self.capacity // 2))
        keep_count = min(keep_count, self.capacity * 7 // 8)
        self.examples = examples.select(scores.argsort(descending=True, stable=True)[:keep_count])
        return support_count
