"""Loads weights into a model, with a head for the dataset's classes, or says briefly why they do not fit."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.weights.read import WRAPPER_NAMES, WeightsFile

log = logging.getLogger(__name__)

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
# Auxiliary classifiers, the projection heads of self-supervised training, and a loss's own weights.
_TRAINING_ONLY = re.compile(
    r"(^|\.)(aux\d*|AuxLogits|aux_\w+|auxiliary_head|projector|projection_head|predictor|criterion|loss(_fn)?)\."
)


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], *, replace_head: bool) -> list[str]:
    """Loads all of the model or raises UserError, and returns the keys of a classifier that kept the model's values."""
    own = model.state_dict()
    tensors = under_names_of(model, tensors)
    # Files from before PyTorch 0.4.1, torchvision's first weights among them, lack BatchNorm's counter.
    missing = [name for name in own if name not in tensors and not name.endswith("num_batches_tracked")]
    extra = [name for name in tensors if name not in own]
    head = head_of(model)
    if missing and set(missing) == set(head) and len(missing) < len(own) and not extra:
        if not replace_head:
            raise UserError(f"The weights have no head ({_some(missing)}). Train from them to get one, then use that.")
        log.info(f"The weights have no head: starting a new one ({', '.join(missing)}).")
        missing = []
    if missing or extra:
        faults = [f"the file lacks {_some(missing)}"] if missing else []
        faults += [f"the model has no {_some(extra)}"] if extra else []
        raise UserError(f"The weights do not fit the model: {'; '.join(faults)}. Choose the model= they belong to.")

    misfits = [name for name in own if name in tensors and tensors[name].shape != own[name].shape]
    if others := [it for it in misfits if not differs_in_outputs(model, it, tensors[it].shape, own[it].shape)]:
        first, more = others[0], f" ({len(misfits)} tensors differ)" if len(misfits) > 1 else ""
        raise UserError(
            f"The weights do not fit the model: {first} is {list(tensors[first].shape)} in the file and "
            f"{list(own[first].shape)} in the model{more}. Check model= and the dataset's channels and image size."
        )
    if misfits:
        # Had one of these fed another layer, that layer's inputs would differ too: so they are the classifier.
        counts = f"The weights are for {len(tensors[misfits[0]])} classes and the dataset has {len(own[misfits[0]])}"
        if not replace_head:
            raise UserError(f"{counts}. Use the dataset they were trained on, or train from them to get a new head.")
        log.info(f"{counts}: replacing the head ({', '.join(misfits)}) with a new one.")
    load_state(model, {name: own[name] if name in misfits else tensors.get(name, own[name]) for name in own})
    return misfits + [name for name in head if name not in tensors]


def load_state(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """`load_state_dict` for a plain dictionary, which lacks the layers' version numbers that MNASNet asks for."""
    state = model.state_dict()  # it carries them as an attribute
    state.clear()
    state.update(tensors)
    model.load_state_dict(state)


def under_names_of(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without what a wrapper added to the names, and without the heads that only served the weights' training."""
    own = model.state_dict()
    return _without_spare_heads(_without_prefixes(_rename_wrapped(tensors, own), own), own)


def _without_prefixes(tensors: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Finds the model inside a larger one: Lightning's `model.`, or mmpretrain's `backbone.` and `head.`."""
    wanted = own.keys() - tensors.keys()
    by_prefix: dict[str, dict[str, str]] = {}  # the model's names that each prefix covers, with the file's
    for name in (name for name in tensors if name not in own):
        parts = name.split(".")
        cut = next((at for at in range(1, len(parts)) if ".".join(parts[at:]) in own), 0)
        prefix, rest = ".".join(parts[:cut]) + ".", ".".join(parts[cut:])
        if rest in wanted and not _TRAINING_ONLY.search(prefix):
            by_prefix.setdefault(prefix, {})[rest] = name
    renamed: dict[str, str] = {}
    for prefix, names in by_prefix.items():
        if twice := names.keys() & set(renamed.values()):
            raise UserError(
                f"The file holds {min(twice)} more than once, as under {prefix}, so it is unclear which model is "
                "meant. Save the state_dict of the one that you want."
            )
        renamed |= {theirs: ours for ours, theirs in names.items()}
    if renamed:
        log.info(f"Dropping the prefix {' and '.join(by_prefix)} from the weights' names.")
    return {renamed.get(name, name): tensor for name, tensor in tensors.items()}


def _without_spare_heads(tensors: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    spare = [name for name in tensors if name not in own and _TRAINING_ONLY.search(name)]
    if spare:
        log.info(f"Leaving out {_some(spare)}: they only served the weights' own training.")
    return {name: tensor for name, tensor in tensors.items() if name not in spare}


def head_of(model: nn.Module) -> list[str]:
    """The parameters of the last layer, and of any that timm lists beside it, as it does for a distilled DeiT."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _LAYERS)}
    heads = list(layers)[-1:]
    for prefix, module in model.named_modules():
        listed = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
        names = [f"{prefix}.{name}".lstrip(".") for name in ([listed] if isinstance(listed, str) else listed)]
        # A backbone's classifier is no head where the user's own layers follow it.
        if (names := [name for name in names if name in layers]) and (module is model or heads[-1] in names):
            heads = names
            break
    return [key for name in heads for key, _ in layers[name].named_parameters(name)]


def _rename_wrapped(tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Matches keys such as `features.module.0.weight`, left by a wrapper around a part of the model."""

    def unwrapped(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)

    unmatched = {unwrapped(name): name for name in own if name not in tensors}
    return {name if name in own else unmatched.pop(unwrapped(name), name): tensor for name, tensor in tensors.items()}


def differs_in_outputs(model: nn.Module, name: str, theirs: Sequence[int], ours: Sequence[int]) -> bool:
    layer = dict(model.named_modules(remove_duplicate=False)).get(name.rpartition(".")[0])
    is_layer = isinstance(layer, _LAYERS)
    return is_layer and len(theirs) == len(ours) and theirs[1:] == ours[1:]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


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
    rest = f", and starts {new} anew" if new else ""
    log.info("The head keeps its outputs for %d classes, by name%s.", len(shared), rest)
    return replace(source, tensors=source.tensors | tensors, masks=source.masks | masks), head if new else []


def _are_places(classes: Sequence[str]) -> bool:
    """0, 1, 2 and so on stand in for names, and mean other things in each dataset."""
    return all(name == str(place) for place, name in enumerate(classes))
