"""What a growing model adds to its state dict, and how it follows one that it is given.

The place in the schedule travels in the metadata, which safetensors drops. So for the loops that save that way, it
has a key too. And a stage that lacks blocks holds an empty tensor for one of their weights: a plain model then
refuses the file even with `strict=False`, where it would have kept those blocks at random.
"""

import json
import re
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.sparse.structure.architecture import STATE_KEY

_STEP_DIGITS = 20


def add_state(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    if not (growth := vars(module).get("_growth")):
        return
    metadata["growth"] = state = growth.state()
    if growth.saves_by_key and 0 <= state["stage"] < state["stages"] - 1:
        state_dict[prefix + STATE_KEY] = _encoded(state)
    for name, weight in growth.absent_weights().items():
        if weight.ndim > 1:
            state_dict[prefix + name] = torch.empty(0, dtype=weight.dtype, device="cpu")
            break


def follow_state(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if not (growth := vars(module).get("_growth")):
        return
    encoded = state_dict.pop(prefix + STATE_KEY, None)
    state = metadata.get("growth") or _decoded(encoded)
    if state is not None:
        growth.restore(state)
    absent = list(growth.absent_weights())
    for name in absent:
        if prefix + name in state_dict and not state_dict[prefix + name].numel():
            del state_dict[prefix + name]
    if state is None:
        given = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        _refuse_another_stage(module, given, absent)
        growth.was_loaded = True


def _encoded(state: dict[str, Any]) -> Tensor:
    """Of one length throughout a stage, for the loops that average a state dict key by key."""
    text = json.dumps(state) + " " * (_STEP_DIGITS - len(str(state["steps"])))
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _decoded(encoded: Tensor | None) -> dict[str, Any] | None:
    """None too where such an average has garbled it."""
    if encoded is None or (encoded != encoded.int()).any():
        return None
    try:
        return json.loads(bytes(encoded.int().tolist()))
    except ValueError:
        return None


def _refuse_another_stage(module: nn.Module, given: dict[str, Tensor], absent: list[str]) -> None:
    own = dict(module.named_parameters())
    resized = [name for name in own if name in given and given[name].shape != own[name].shape]
    surplus = [name for name in absent if name in given]
    # Both ends of the model are there, so this is no shard or backbone, and yet a numbered block is not.
    kinds, names = set(map(_unnumbered, given)), list(own)
    is_entire = names[0] in given and names[-1] in given
    # safetensors keeps a tied weight under any one of its names.
    filled = {weight for name, weight in module.named_parameters(remove_duplicate=False) if name in given}
    lacking = [name for name in own if is_entire and own[name] not in filled and _unnumbered(name) in kinds]
    if differing := resized + surplus + lacking:
        raise UserError(
            f"These weights differ from the model at {differing[0]}, and do not say which stage of its growth they "
            "are from. Save growth_state(model) beside them and call restore_growth before loading, or use "
            "GrowthCallback under a trainer. If they are another model's, load them before wrapping."
        )


def _unnumbered(name: str) -> str:
    return re.sub(r"\b\d+\b", "", name)
