"""Loads weights into a model, or says briefly why they do not fit."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from runner.errors import UserError
from runner.weights.read import WRAPPER_NAMES

log = logging.getLogger(__name__)


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], *, replace_head: bool) -> list[str]:
    """Loads strictly, and returns the keys of a classifier that kept the model's values."""
    own = model.state_dict()
    tensors = _rename_wrapped(tensors, own)
    # Files from before PyTorch 0.4.1, torchvision's first weights among them, lack BatchNorm's counter.
    missing = [name for name in own if name not in tensors and not name.endswith("num_batches_tracked")]
    extra = [name for name in tensors if name not in own]
    if missing or extra:
        faults = [f"the file lacks {_some(missing)}"] if missing else []
        faults += [f"the model has no {_some(extra)}"] if extra else []
        raise UserError(f"The weights do not fit the model: {'; '.join(faults)}. Choose the model= they belong to.")

    misfits = [name for name in own if name in tensors and tensors[name].shape != own[name].shape]
    if others := [name for name in misfits if not _differs_in_outputs(model, name, tensors[name], own[name])]:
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
    model.load_state_dict({name: own[name] if name in misfits else tensors.get(name, own[name]) for name in own})
    return misfits


def _rename_wrapped(tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Matches keys such as `features.module.0.weight`, left by a wrapper around a part of the model."""

    def unwrapped(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)

    unmatched = {unwrapped(name): name for name in own if name not in tensors}
    return {name if name in own else unmatched.pop(unwrapped(name), name): tensor for name, tensor in tensors.items()}


def _differs_in_outputs(model: nn.Module, name: str, theirs: Tensor, ours: Tensor) -> bool:
    layer = dict(model.named_modules(remove_duplicate=False)).get(name.rpartition(".")[0])
    is_layer = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)
    return is_layer and theirs.ndim == ours.ndim and theirs.shape[1:] == ours.shape[1:]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
