"""Fits a trained classifier to a dataset that has only some of its classes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from runner.weights.fit import head_of
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)


def with_head_for(classes: Sequence[str], model: nn.Module, source: WeightsFile) -> tuple[WeightsFile, list[str]]:
    """`source` with each output moved to the class of its name, and the keys that have gained an untrained one."""
    theirs, head = source.classes or (), head_of(model)
    places = {name: place for place, name in enumerate(theirs)}
    shared = [(place, places[name]) for place, name in enumerate(classes) if name in places]
    is_in_place = len(theirs) == len(classes) and all(ours == old for ours, old in shared)
    is_classifier = all(len(source.tensors.get(key, ())) == len(theirs) for key in head)
    if not (shared and head and is_classifier) or is_in_place or _are_places(theirs) or _are_places(classes):
        return source, []
    rows = [places.get(name, len(theirs)) for name in classes]

    def moved(tensor: Tensor, new_row: Tensor) -> Tensor:
        return torch.cat([tensor, new_row[None]])[rows]

    # An average output neither draws the other classes' images nor is ruled out.
    tensors = {key: moved(source.tensors[key], source.tensors[key].mean(0)) for key in head}
    masks = {key: moved(mask, torch.ones_like(mask[0])) for key, mask in source.masks.items() if key in head}
    new = len(classes) - len(shared)
    log.info(
        "The head keeps its outputs for %d classes, by name%s.", len(shared), f", and starts {new} anew" * bool(new)
    )
    return replace(source, tensors=source.tensors | tensors, masks=source.masks | masks), head if new else []


def _are_places(classes: Sequence[str]) -> bool:
    """0, 1, 2 and so on stand in for names, and mean other things in each dataset."""
    return all(name == str(place) for place, name in enumerate(classes))
