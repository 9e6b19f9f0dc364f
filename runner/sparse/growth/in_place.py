"""Moves a user's own model and optimizer from one architecture to another, keeping both objects."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.errors import UserError
from runner.sparse.growth.widening import Widening
from runner.sparse.stages import Tensors
from runner.sparse.structure.architecture import AbsentBlock, is_within, owner_of, saved_tensors, set_size_attribute

AddGradient = Callable[[Tensor, Tensor], None]


def add_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """In place, since a flat optimizer's gradients must stay where they are."""
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


class Resizer:
    """Build it while the model is whole."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._optimizer: Optimizer | None = None
        self._blocks: dict[str, nn.Module] = {}  # the absent ones
        self._attributes: dict[str, Any] = {}  # the whole model's values of those that were changed
        self._slots: list[list[tuple[str | Tensor, str | None]]] = []  # by group: (name or foreign tensor, label)

    def follow(self, optimizer: Optimizer, groups: list[list[str | None]] | None = None) -> None:
        """An optimizer built while blocks are absent lacks their weights. `groups` says where those belong."""
        if optimizer is self._optimizer:
            return
        groups, absent = groups or self.groups(), self.absent_weights()
        self._optimizer, self._slots = optimizer, []
        if not absent:
            return
        self._note_new_groups()
        if self.groups() != [[name for name in names if name not in absent] for names in groups]:
            raise UserError("The optimizer has other parameter groups than the saved run had. Build it the same way.")
        for slots, names, group in zip(self._slots, groups, optimizer.param_groups, strict=True):
            for place, name in enumerate(names):
                if name is not None and name in absent:
                    slots.insert(place, (name, name if "param_names" in group else None))

    def groups(self) -> list[list[str | None]]:
        """The names in each of the optimizer's groups, absent ones included; None for what is not the model's."""
        return [[member if isinstance(member, str) else None for member, _ in slots] for slots in self._slots]

    def absent_weights(self) -> dict[str, nn.Parameter]:
        return dict(pair for name in sorted(self._blocks) for pair in self._blocks[name].named_parameters(name))

    @property
    def _state(self) -> dict[Tensor, Any]:
        return {} if self._optimizer is None else self._optimizer.state

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [] if self._optimizer is None else self._optimizer.param_groups

    def resize(
        self,
        architecture: dict[str, Any],
        weights: Tensors,
        widening: Widening | None = None,
        add_late: AddGradient = add_gradient,
    ) -> None:
        """With a `widening`, optimizer state and gradients go on in their new shape; without, they are dropped.

        `add_late` takes the gradients of an earlier forward pass that has yet to have its backward one.
        """
        model, state = self._model, self._state
        self._note_new_groups()
        earlier = dict(model.named_parameters())
        added = self._set_blocks(architecture.get("absent", {}))
        self._set_attributes(architecture.get("attributes", {}))
        replacements: dict[Tensor, Tensor] = {}
        for name, old in list(saved_tensors(model)):
            if old.shape != weights[name].shape:
                # A new Parameter, since autograd remembers the old one's shape for as long as a loss refers to it.
                if old not in replacements:
                    replacements[old] = _replacement(old, weights[name])
                    self._hand_over(name, old, replacements[old], widening, add_late)
                setattr(*owner_of(model, name), replacements[old])
            elif widening or is_within(name, added):  # rescaling changes tensors whose shape stays
                old.data.copy_(weights[name])
        parameters = dict(model.named_parameters())
        for name in earlier.keys() - parameters.keys():
            state.pop(earlier[name], None)
        self._fill_groups(parameters)

    def _note_new_groups(self) -> None:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
        for group in self._groups[len(self._slots) :]:
            members = [names.get(parameter, parameter) for parameter in group["params"]]
            self._slots.append(list(zip(members, group.get("param_names") or [None] * len(members), strict=True)))

    def _set_blocks(self, absent: dict[str, str]) -> list[str]:
        """Returns the blocks that came back."""
        returning = [name for name in self._blocks if name not in absent]
        for name in returning:
            parent, key = owner_of(self._model, name)
            block = self._blocks.pop(name).to(next(self._model.parameters()).device)
            _follow_casts(block, self._model)
            if block.training != getattr(parent, key).training:
                block.train(not block.training)
            setattr(parent, key, block)
        for name in absent.keys() - self._blocks.keys():
            self._blocks[name] = self._model.get_submodule(name)
            self._blocks[name].zero_grad()
            setattr(*owner_of(self._model, name), AbsentBlock(absent[name]).train(self._blocks[name].training))
        return returning

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        for name in attributes.keys() | self._attributes.keys():
            if not is_within(name, self._blocks):
                whole = self._attributes.setdefault(name, getattr(*owner_of(self._model, name)))
                set_size_attribute(self._model, name, attributes.get(name, whole))

    def _hand_over(self, name: str, old: Tensor, new: Tensor, widening: Widening | None, add_late: AddGradient) -> None:
        values = self._state.pop(old, None)
        if widening is None or not old.requires_grad:
            return
        if values:
            carried = widening.optimizer_state(name, values, old.ndim)
            for key, value in values.items():
                if isinstance(value, Tensor) and value.ndim == old.ndim:
                    like = new if value.shape == old.shape else carried[key]
                    carried[key] = torch.empty_like(like, device=value.device, dtype=value.dtype).copy_(carried[key])
                elif not _is_scalar(value):
                    raise UserError(
                        f"Growth cannot resize the state {key!r} of {type(self._optimizer).__name__}. "
                        "Use an optimizer that keeps a value for each weight, such as SGD or AdamW."
                    )
            self._state[new] = carried
        _gradient_forwarder(name, new, widening, add_gradient)(old)
        old.register_post_accumulate_grad_hook(_gradient_forwarder(name, new, widening, add_late))

    def _fill_groups(self, parameters: dict[str, nn.Parameter]) -> None:
        state = self._state
        for group, slots in zip(self._groups, self._slots, strict=True):
            present = [
                (member, label) for member, label in slots if not isinstance(member, str) or member in parameters
            ]
            group["params"][:] = [parameters[member] if isinstance(member, str) else member for member, _ in present]
            if "param_names" in group:
                group["param_names"] = [label for _, label in present]
            # Fused SGD wants a momentum buffer for all of a group or for none. Zeros give the same first update.
            if group.get("fused") and any("momentum_buffer" in state.get(member, {}) for member in group["params"]):
                for member in group["params"]:
                    state[member].setdefault("momentum_buffer", torch.zeros_like(member))


def _follow_casts(block: nn.Module, model: nn.Module) -> None:
    """The model may have been cast while the block was away, and perhaps only some kinds of layer."""
    in_use: dict[type, set[torch.dtype]] = defaultdict(set)
    for layer in model.modules():
        in_use[type(layer)] |= {weight.dtype for weight in layer.parameters(recurse=False)}
    for layer in block.modules():
        dtypes, weights = in_use[type(layer)], list(layer.parameters(recurse=False))
        if len(dtypes) == 1 and dtypes.isdisjoint(weight.dtype for weight in weights):
            for tensor in filter(Tensor.is_floating_point, (*weights, *layer.buffers(recurse=False))):
                tensor.data = tensor.data.to(next(iter(dtypes)))


def _replacement(old: Tensor, values: Tensor) -> Tensor:
    is_channels_last = old.ndim == 4 and old.stride(1) == 1 and old.stride(3) != 1
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    new = torch.empty(values.shape, dtype=old.dtype, device=old.device, memory_format=layout).copy_(values)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def _gradient_forwarder(name: str, new: Tensor, widening: Widening, add: AddGradient) -> Callable[[Tensor], None]:
    def pass_on(old: Tensor) -> None:
        if old.grad is not None:
            add(new, torch.empty_like(new).copy_(widening.padded(name, old.grad.cpu(), 0.0)))
            old.grad = None

    return pass_on


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
