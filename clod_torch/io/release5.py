"""Reads the `<class>_final.mat` models of voc-release5."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from scipy.io import loadmat

from clod_torch.io.files import wrap_file_errors
from clod_torch.structures import Mixture


def read_release5(path: Path) -> tuple[str, Mixture]:
    """Return the class name and the mixture in one `.mat` file.

    Only mixtures of mirrored component pairs with box regression are supported, such as the
    PASCAL VOC models. The INRIA person model and grammar models are refused.
    """
    # A foreign or damaged file can fail in SciPy, or in any field below, in many ways.
    with wrap_file_errors(path, "cannot read a voc-release5 mixture model", Exception):
        with path.open("rb") as file:
            contents = loadmat(file, squeeze_me=True, struct_as_record=False)
        if "model" not in contents:
            raise ValueError("it holds no variable named 'model'")
        model = contents["model"]
        class_name = str(getattr(model, "class"))
        if class_name == "inriaperson":
            raise ValueError("the INRIA person model is not supported: use a VOC person_final.mat")
        if model.type != "M":
            raise ValueError("grammar models are not supported")
        if (model.sbin, model.features.dim, model.features.extra_octave) != (8, 32, 0):
            raise ValueError("it must use 8-pixel cells, 32 channels and no extra octave")
        return class_name, _convert_mixture(model)


def _to_tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32, order="C"))


def _get_block(model: Any, reference: Any) -> Any:
    return model.blocks[int(reference.blocklabel) - 1]


def _get_deformation_rules(model: Any, component: Any) -> list[Any]:
    """Return the rule of a component's root, then those of its parts."""
    return [model.rules[int(symbol) - 1] for symbol in np.atleast_1d(component.rhs)]


def _get_filter(model: Any, rule: Any) -> Any:
    return model.filters[int(model.symbols[int(rule.rhs) - 1].filter) - 1]


def _get_weights(model: Any, rule: Any) -> Tensor:
    """Return a rule's filter as [C, height, width]."""
    block = _get_block(model, _get_filter(model, rule))
    return _to_tensor(block.w.reshape(block.shape.astype(int), order="F").transpose(2, 0, 1))


def _list_filter_keys(model: Any, component: Any) -> list[tuple[int, int]]:
    """Return the block label and the flip flag of each of a component's filters."""
    filters = [_get_filter(model, rule) for rule in _get_deformation_rules(model, component)]
    return [(int(entry.blocklabel), int(entry.flip)) for entry in filters]


def _select_unflipped_components(model: Any) -> Any:
    """Return the first component of each mirrored pair."""
    components = np.atleast_1d(model.rules[int(model.start) - 1])
    expected_keys = [
        [(label, 1 + flip) for label, flip in _list_filter_keys(model, component)]
        for component in components[0::2]
    ]
    if expected_keys != [_list_filter_keys(model, component) for component in components[1::2]]:
        raise ValueError("its components are not mirrored pairs")
    return components[0::2]


def _convert_mixture(model: Any) -> Mixture:
    roots, parts, anchors, deformation, biases = [], [], [], [], []
    for component in _select_unflipped_components(model):
        root_rule, *part_rules = _get_deformation_rules(model, component)
        roots.append(_get_weights(model, root_rule))
        parts.append(torch.stack([_get_weights(model, rule) for rule in part_rules]))
        anchors.append([anchor[:2] for anchor in component.anchor[1:]])
        deformation.append([_get_block(model, getattr(rule, "def")).w for rule in part_rules])
        offset = _get_block(model, component.offset).w * float(model.features.bias)
        biases.append(_get_block(model, component.loc).w[1:] + offset)
    regression = [[edges.x1, edges.y1, edges.x2, edges.y2] for edges in model.bboxpred]
    return Mixture(
        roots=roots,
        parts=torch.stack(parts),
        anchors=_to_tensor(anchors).long(),
        deformation=_to_tensor(deformation),
        biases=_to_tensor(biases),
        regression=_to_tensor(regression).transpose(1, 2).unflatten(0, (-1, 2)),
    )
