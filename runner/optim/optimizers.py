"""Builds optimizers, and moves their state in and out by parameter name."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.errors import UserError
from runner.hardware import ascend
from runner.hardware.base import Device
from runner.hardware.capture import Capture
from runner.hardware.options import NPU_FUSED_KINDS, needs_npu
from runner.optim.options import AdamOptions, OptimizerOptions, ParamGroup, SgdOptions
from runner.utils.patterns import matches
from runner.utils.torch_private import RunningNorm

OptimizerFactory = Callable[[list[dict[str, Any]]], Optimizer]
NamedState = dict[str, dict[str, Any]]

_NORMS = (RunningNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def optimizer_factory(options: SgdOptions | AdamOptions, device: Device) -> OptimizerFactory:
    settings: dict[str, Any] = {"lr": options.lr, "weight_decay": options.weight_decay}
    if isinstance(options, SgdOptions):
        settings.update(momentum=options.momentum, nesterov=options.nesterov)
    else:
        settings.update(betas=tuple(options.betas), eps=options.eps)

    if options.kind in NPU_FUSED_KINDS:
        if device.kind != "npu":
            raise needs_npu(options.kind, device.kind)
        optim = ascend.load_torch_npu().optim
        flattening = optim.NpuFusedSGD if options.kind == "npu_fused_sgd" else optim.NpuFusedAdam
        return lambda groups: flattening(groups, **settings)

    plain = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[options.kind]

    def build(groups: list[dict[str, Any]]) -> Optimizer:
        all_fp32 = all(parameter.dtype == torch.float32 for group in groups for parameter in group["params"])
        fused = all_fp32 and device.fuses(partial(plain, **settings, fused=True))
        # Without `fused`, torch takes the foreach kernels wherever the device has them.
        return plain(groups, **settings, fused=fused or None)

    return build


class Membership(NamedTuple):
    """The group that a parameter belongs to."""

    order: int
    settings: ParamGroup
    undecayed: bool

    @property
    def name(self) -> str:
        return self.settings.match + " undecayed" * self.undecayed


def group_parameters(model: nn.Module, options: OptimizerOptions) -> dict[str, Membership]:
    rules, groups = [*enumerate(options.param_groups, start=1), (0, ParamGroup("*"))], {}
    exempt: Any = () if options.decay_tokens else getattr(model, "no_weight_decay", tuple)()
    for prefix, module in model.named_modules():
        for name, _ in module.named_parameters(prefix, recurse=False):
            is_norm, is_bias = isinstance(module, _NORMS), name.endswith("bias")
            undecayed = (is_norm and not options.decay_norms) or (is_bias and not options.decay_biases)
            undecayed = undecayed or any(matches(name, pattern) for pattern in exempt)
            groups[name] = next(Membership(at, rule, undecayed) for at, rule in rules if matches(name, rule.match))
    return groups


class NamedOptimizer:
    """An optimizer whose state is keyed by parameter name, so that it outlives the tensors it was built on."""

    def __init__(
        self,
        make: OptimizerFactory,
        parameters: dict[str, nn.Parameter],
        groups: dict[str, Membership],
        state: NamedState,
        group_state: NamedState,
        device: Device,
        capture: Capture,
    ) -> None:
        self._parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        if not self._parameters:
            raise UserError("Every parameter of the model is frozen, so there is nothing to train.")
        self.trained: list[Tensor] = list(self._parameters.values())
        self._optimizer = make(self._groups(groups, {}))
        # torch_npu's optimizers lay parameters, gradients and state out in flat buffers once, and never look again.
        self._flattens = getattr(self._optimizer, "is_fused_optimizer", False)
        if self._flattens:
            # They also count steps by group, while layers added by growth are younger than the rest.
            ages = {name: int(values.get("step", 0)) for name, values in state.items()}
            self._optimizer = make(self._groups(groups, ages))
        self._state_dtype = torch.float32 if getattr(self._optimizer, "keeps_fp32_state", False) else None
        self._refuse_vanishing_eps()
        self._names = {parameter: name for name, parameter in self._parameters.items()}
        self._restore(state)
        self._base_lrs: list[float] = []
        # Each group by a name that outlasts growth, with its settings as built. What differs later is its state.
        self._as_built: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._group_state = dict(group_state)
        for group in self._optimizer.param_groups:
            member = groups[self._names[group["params"][0]]] if group["params"] else next(iter(groups.values()))
            self._base_lrs.append(float(group["lr"]) * member.settings.lr_scale)
            name = member.name
            while name in self._as_built:  # an optimizer may split a group
                name += "+"
            self._as_built[name] = group, _settings_of(group)
            for key, value in group_state.get(name, {}).items():
                group[key] = value.to(self.trained[0].device, copy=True) if isinstance(value, Tensor) else value
        # An NPU's fused AdamW takes the flag of an overflow, and ignores it.
        is_fused = device.has_fused_optimizers and self._optimizer.defaults.get("fused")
        self._skips_on_device = is_fused and isinstance(self._optimizer, torch.optim.SGD | torch.optim.Adam)
        if isinstance(getattr(self._optimizer, "capture", None), Capture):
            self._optimizer.capture = capture  # type: ignore[attr-defined]
        if self._flattens:
            # Flatten now: a parameter that had no gradient in the first step would be left out for good.
            for parameter in self.trained:
                parameter.grad = torch.zeros_like(parameter)
            self._optimizer.zero_grad()

    @property
    def base_lr(self) -> float:
        return self._base_lrs[0]

    @property
    def owns_gradients(self) -> bool:
        """Whether it needs each gradient to stay in the memory that it was first in."""
        return self._flattens

    def step(self, lr_factor: float, overflowed: Tensor | None) -> None:
        """Updates the weights unless `overflowed` holds 1, then clears the gradients."""
        optimizer = self._optimizer
        for group, base_lr in zip(optimizer.param_groups, self._base_lrs, strict=True):
            group["lr"] = base_lr * lr_factor
        if self._skips_on_device:
            optimizer.found_inf = overflowed  # type: ignore[attr-defined]  # as torch's GradScaler passes it
            optimizer.step()
        elif overflowed is None or not overflowed.item():
            optimizer.step()
        if self._flattens:
            optimizer.zero_grad()
        else:
            for parameter in self.trained:
                parameter.grad = None

    def moments(self, name: str) -> list[Tensor]:
        """The live state that has a value for each element of the parameter."""
        if (parameter := self._parameters.get(name)) is None:
            return []
        state = self._optimizer.state.get(parameter, {})
        tensors = (value for key, value in state.items() if key != "step" and isinstance(value, Tensor))
        return [tensor for tensor in tensors if tensor.shape == parameter.shape]

    def state_dict(self) -> dict[str, Any]:
        """torch's form with names for ids. It is the same for an optimizer and its NPU twin."""
        state = {}
        for name, parameter in self._parameters.items():
            if values := self._optimizer.state.get(parameter):
                state[name] = {key: portable(value) for key, value in values.items()}
                if (self._flattens or self._state_dtype) and "step" in values:  # they count in Python
                    state[name]["step"] = torch.tensor(float(values["step"]))
        groups = [
            _settings_of(group)
            | {
                "lr": portable(group["lr"]),
                "initial_lr": base_lr,
                "params": [self._names[it] for it in group["params"]],
            }
            for group, base_lr in zip(self._optimizer.param_groups, self._base_lrs, strict=True)
        ]
        for name, (group, built) in self._as_built.items():
            now = _settings_of(group)
            self._group_state[name] = {key: now[key] for key in now if not _is_as_built(now[key], built, key)}
        return {"state": state, "param_groups": groups, "group_state": dict(self._group_state)}

    def _groups(self, members: dict[str, Membership], ages: dict[str, int]) -> list[dict[str, Any]]:
        groups: dict[tuple[int, bool, int], dict[str, Any]] = {}
        for name, parameter in self._parameters.items():
            order, settings, undecayed = members[name]
            own = {"lr": settings.lr, "weight_decay": 0.0 if undecayed else settings.weight_decay}
            given = {key: value for key, value in own.items() if value is not None}
            group = groups.setdefault((order, undecayed, ages.get(name, 0)), {"params": [], "param_names": [], **given})
            group["params"].append(parameter)
            group["param_names"].append(name)
        return [groups[key] for key in sorted(groups)]

    def _refuse_vanishing_eps(self) -> None:
        eps = self._optimizer.defaults.get("eps")
        in_float16 = any((self._state_dtype or parameter.dtype) == torch.float16 for parameter in self.trained)
        if in_float16 and isinstance(eps, float) and eps < torch.finfo(torch.float16).tiny:
            raise UserError(
                f"{type(self._optimizer).__name__} cannot update float16 weights: its eps of {eps:g} rounds away "
                "and the weights become NaN. Set amp.master_weights=true or amp.dtype=bfloat16."
            )

    def _restore(self, state: NamedState) -> None:
        optimizer = self._optimizer
        is_sgd = isinstance(optimizer, torch.optim.SGD) or type(optimizer).__name__ == "NpuFusedSGD"
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                saved = state.get(self._names[parameter], {})
                values = {key: self._placed(key, value, parameter, group) for key, value in saved.items()}
                if is_sgd and group["momentum"] and not group["dampening"] and values.get("momentum_buffer") is None:
                    # Zeros give the same first update. Fused kernels need a buffer for every parameter or for
                    # none, and leave new ones uninitialised when the first step is skipped.
                    values["momentum_buffer"] = torch.zeros_like(parameter)
                if values:
                    optimizer.state[parameter].update(values)

    def _placed(self, key: str, value: Any, parameter: Tensor, group: dict[str, Any]) -> Any:
        """A copy of a saved value, in the form that this optimizer keeps it."""
        if key == "step" and self._flattens:
            return int(value)
        if key == "step" and (isinstance(value, Tensor) or isinstance(self._optimizer, torch.optim.Adam)):
            on_device = group.get("fused") or group.get("capturable")
            return torch.tensor(float(value)).to(parameter.device if on_device else "cpu")
        if not isinstance(value, Tensor):
            return value
        if value.shape == parameter.shape and value.is_floating_point():
            # Fused kernels walk memory in order, so the state needs its parameter's layout too.
            return torch.empty_like(parameter, dtype=self._state_dtype).copy_(value)
        return value.to(parameter.device if value.dim() else "cpu", copy=True)


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Without the rate, which the schedule sets."""
    return {key: copy.deepcopy(portable(group[key])) for key in group if key not in ("params", "param_names", "lr")}


def _is_as_built(value: Any, built: dict[str, Any], key: str) -> bool:
    return key in built and not isinstance(value, Tensor) and value == built[key]


def portable(value: Any) -> Any:
    """A tensor as a contiguous CPU copy, in fp32 if it was half. Any other value as it is."""
    if not isinstance(value, Tensor):
        return value
    host = value.detach().cpu()
    dtype = torch.float32 if host.dtype in (torch.float16, torch.bfloat16) else host.dtype
    return torch.empty(host.shape, dtype=dtype).copy_(host)
