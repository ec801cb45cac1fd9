"""The results of a scan: dense score maps, and sparse root placements."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.ops.dpm.roots import Window


class RootPlacements(NamedTuple):
    """N placements of a root filter.

    Attributes:
        level: [N], indices into a `PyramidBatch`.
        component: [N], indices into a `Scanner`'s components.
        corner: [N, (x, y)], the root's top-left cell. It may lie outside the map.
        score: [N], including the parts and the bias.
    """

    level: Tensor
    component: Tensor
    corner: Tensor
    score: Tensor

    def select(self, index: Tensor | slice) -> RootPlacements:
        """Return the rows given by a slice, indices [n] or a mask [N]."""
        if isinstance(index, Tensor) and index.dtype == torch.bool:
            index = index.nonzero()[:, 0]  # one host sync, not one for each field
        return RootPlacements(*(field[index] for field in self))


def concatenate_placements(
    placements: Sequence[RootPlacements], device: torch.device
) -> RootPlacements:
    """Concatenate zero or more `placements` on `device`. The scores become float32."""
    corners = torch.empty(0, 2, dtype=torch.long, device=device)
    indices = corners[:, 0]
    empty = RootPlacements(indices, indices, corners, indices.float())
    return RootPlacements(*(torch.cat(field) for field in zip(empty, *placements, strict=True)))


class ScoreMaps(NamedTuple):
    """The score of every component at every root position of B levels.

    Attributes:
        level: [B], indices into a `PyramidBatch`.
        window: The root positions that `scores` spans.
        scores: [B, height, width, components]; -inf where a placement is out of bounds.
    """

    level: Tensor
    window: Window
    scores: Tensor

    def get_placements(self, indices: Tensor) -> RootPlacements:
        """Return the placements at `indices` [N, 4] into `scores`."""
        batch_index, y, x, component = indices.unbind(1)
        corner = torch.stack([x + self.window.left, y + self.window.top], 1)
        score = self.scores[batch_index, y, x, component]
        return RootPlacements(self.level[batch_index], component, corner, score)
