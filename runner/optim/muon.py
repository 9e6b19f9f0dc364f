"""Muon: momentum with its singular values levelled for weight matrices, and AdamW for the other parameters."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from runner.hardware.base import Device
from runner.hardware.capture import Capture
from runner.hardware.precision import Precision
from runner.optim.optimizers import OptimizerFactory
from runner.optim.options import MuonOptions
from runner.utils.torch_private import Convolution
from runner.weights.fit import head_of

# Each round takes a singular value s to a*s + b*s^3 + c*s^5 (Jordan et al., 2024). Three lift all from 0.02 to 1
# to between 0.68 and 1.21, which trains as well as exactly 1.
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ROUNDS = 3
# The work grows with the cube of the rows, so many rows are levelled in slabs of about this many.
_SLAB_ROWS = 256
# The root mean square of AdamW's usual update. Matching it lets one rate and one decay serve both parts.
_UPDATE_SIZE = 0.2
_NEGLIGIBLE = 1e-18  # its square is still a normal float32
_LARGE = 2**17  # values; a CPU is quicker with such a matrix alone than in a stack
_SHARED_ROWS = 96
_HALVED_ROWS = 128  # from here on, a CPU gains by computing a symmetric product in blocks

_LAYERS = (nn.Linear, Convolution)


def muon_factory(options: MuonOptions, model: nn.Module, device: Device, precision: Precision) -> OptimizerFactory:
    """Splits each of the runner's groups into its two parts. The plain `model` has the names of every stage."""
    chosen = orthogonal_names(model)

    def part(group: dict[str, Any], orthogonal: bool) -> dict[str, Any]:
        named = zip(group["param_names"], group["params"], strict=True)
        members = {name: weight for name, weight in named if (name in chosen) == orthogonal}
        return group | {"params": list(members.values()), "param_names": list(members), "orthogonal": orthogonal}

    def build(groups: list[dict[str, Any]]) -> Optimizer:
        parts = [each for group in groups for each in (part(group, True), part(group, False)) if each["params"]]
        beta1, beta2 = options.betas
        muon = Muon(
            parts, options.lr, options.momentum, options.weight_decay, (beta1, beta2), options.eps, options.nesterov
        )
        if precision.dtype == torch.bfloat16 and device.accelerates(torch.bfloat16):
            muon.cpu_dtype = torch.bfloat16
        return muon

    return build


def orthogonal_names(model: nn.Module) -> set[str]:
    """The weights of convolutions, attention and linear layers, but for the head and those tied to embeddings."""
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    ordinary = layers[-1:] + [module for module in model.modules() if isinstance(module, nn.Embedding)]
    attention = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    chosen = {weight for module in layers + attention for weight in _matrices(module)}
    chosen -= {weight for module in ordinary for weight in _matrices(module)}
    return {name for name, parameter in model.named_parameters() if parameter in chosen} - set(head_of(model))


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [value for name, value in module.named_parameters(recurse=False) if "weight" in name and value.ndim > 1]


class _Averaging(NamedTuple):
    """The settings that the moments depend on."""

    momentum: float
    past: float  # the momentum's share of the direction, beside the gradient
    beta1: float
    beta2: float


class Muon(Optimizer):
    """Vectors, and all of a group with `orthogonal=False`, get AdamW with `betas` and `eps`.

    A matrix, or a filter bank flattened to one row a filter, gets momentum with its singular values moved
    close to 0.2 * sqrt(its longer side). Weight decay is decoupled in both parts.
    """

    keeps_fp32_state = True  # whatever the weights' type
    capture = Capture()  # it may record the part of a step that has neither the rate nor a count of steps in it
    cpu_dtype = torch.float32  # in which a CPU levels large matrices, which is most of the step's work

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.8,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        nesterov: bool = True,
    ) -> None:
        for name, value in {"lr": lr, "weight_decay": weight_decay, "eps": eps}.items():
            if not value >= 0:
                raise ValueError(f"Muon's {name} must be 0 or more, not {value}.")
        if not all(0 <= value < 1 for value in (momentum, *betas)):
            raise ValueError(f"Muon's momentum and betas must be from 0 to below 1, not {momentum} and {betas}.")
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        super().__init__(params, settings | {"nesterov": nesterov, "orthogonal": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        alike: dict[tuple[torch.device, _Averaging], dict[Tensor, dict[str, Any]]] = defaultdict(dict)
        for group in self.param_groups:
            averaging = _Averaging(group["momentum"], group["momentum"] if group["nesterov"] else 1.0, *group["betas"])
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    if weight.grad.is_sparse:
                        raise ValueError("Muon needs dense gradients. Build embeddings with sparse=False.")
                    alike[weight.device, averaging][weight] = group
        for (device, averaging), groups in alike.items():
            casts = torch.amp.is_autocast_available(device.type)
            with torch.autocast(device.type, enabled=False) if casts else nullcontext():
                self._update(groups, averaging)
        return loss

    def _update(self, groups: dict[Tensor, dict[str, Any]], averaging: _Averaging) -> None:
        """All of these weights at once, each with the rate and the decay of its own group."""
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for weight, group in groups.items():
            (matrices if group["orthogonal"] and weight.ndim > 1 else others).append(weight)
        if kept := {weight: 1 - it["lr"] * it["weight_decay"] for weight, it in groups.items() if it["weight_decay"]}:
            torch._foreach_mul_(list(kept), list(kept.values()))
        alone = {weight for weight in matrices if weight.is_cpu and weight.numel() >= _LARGE}
        for weight in alone:
            (momentum,) = self._moments([weight], "momentum_buffer")
            _descend_alone(weight, momentum, averaging, groups[weight]["lr"], self.cpu_dtype)
        matrices = [weight for weight in matrices if weight not in alone]
        momenta = self._moments(matrices, "momentum_buffer")
        means, squares = self._moments(others, "exp_avg"), self._moments(others, "exp_avg_sq")
        moments, inputs = (momenta, means, squares), (_gradients(matrices), _gradients(others), averaging)
        updates, roots = self.capture.run("Muon", partial(_advance, *moments), inputs, reads=moments)
        for lr in {groups[weight]["lr"] for weight in matrices}:
            chosen = [at for at, weight in enumerate(matrices) if groups[weight]["lr"] == lr]
            torch._foreach_add_([matrices[at] for at in chosen], [updates[at] for at in chosen], alpha=-lr)
        if others:
            # The corrections for the moments' start at zero are moved into eps and the rate, which saves a pass.
            floors, rates = [], []
            for weight in others:
                step = self.state[weight]["step"] = int(self.state[weight].get("step", 0)) + 1
                correction = math.sqrt(1 - averaging.beta2**step)
                floors.append(groups[weight]["eps"] * correction)
                rates.append(-groups[weight]["lr"] * correction / (1 - averaging.beta1**step))
            torch._foreach_addcdiv_(others, means, torch._foreach_add(roots, floors), rates)

    def _moments(self, weights: list[Tensor], key: str) -> list[Tensor]:
        """In float32 whatever the weights are: squared gradients vanish in float16."""
        for weight in weights:
            state = self.state[weight]
            state[key] = state[key].float() if key in state else torch.zeros_like(weight, dtype=torch.float32)
        return [self.state[weight][key] for weight in weights]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has rounded the moments to each parameter's dtype.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    if key != "step":
                        self.state[weight][key] = torch.empty_like(weight, dtype=torch.float32).copy_(value)


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad.float() for weight in weights if weight.grad is not None]


def _slabs(rows: int, columns: int) -> int:
    """Equal parts of the rows. A tall matrix stays whole, since its cost depends on its columns."""
    most = rows // _SLAB_ROWS if rows <= columns else 1
    return max((count for count in range(1, most + 1) if rows % count == 0), default=1)


def _live_taps(momentum: Tensor) -> tuple[slice, ...]:
    """The part of the kernels outside which all is zero: on a tiny map, the outer taps only ever meet padding.

    Zero columns stay zero and change no other, so leaving them out only saves work.
    """
    window = [slice(None)] * momentum.ndim
    if momentum.ndim > 2 and not momentum[0, 0].all():
        taps = momentum.movedim(1, -1)
        live = ((taps.amax((0, -1)) != 0) | (taps.amin((0, -1)) != 0)).nonzero()
        if len(live):
            window[2:] = map(slice, live.amin(0).tolist(), (live.amax(0) + 1).tolist())
    return tuple(window)


def _advance(
    momenta: list[Tensor], means: list[Tensor], squares: list[Tensor], inputs: tuple[Any, Any, _Averaging]
) -> tuple[list[Tensor], list[Tensor]]:
    """Takes the gradients into the moments. Returns the matrices' updates, and the roots of the others' squares."""
    of_matrices, of_others, averaging = inputs
    updates, roots = [], []
    if momenta:
        torch._foreach_lerp_(momenta, of_matrices, 1 - averaging.momentum)
        updates = orthogonalized(list(torch._foreach_lerp(of_matrices, momenta, averaging.past)))
    if means:
        torch._foreach_lerp_(means, of_others, 1 - averaging.beta1)
        torch._foreach_mul_(squares, averaging.beta2)
        torch._foreach_addcmul_(squares, of_others, of_others, 1 - averaging.beta2)
        roots = list(torch._foreach_sqrt(squares))
    return updates, roots


def _descend_alone(weight: Tensor, momentum: Tensor, averaging: _Averaging, lr: float, dtype: torch.dtype) -> None:
    """For a large matrix on a CPU, where one at a time stays in the cache, and looking at values costs no wait."""
    (gradient,) = _gradients([weight])
    window = _live_taps(momentum.lerp_(gradient, 1 - averaging.momentum))
    direction = gradient[window].lerp(momentum[window], averaging.past)
    # A dead unit's momentum decays into subnormal numbers, on which a CPU is many times slower.
    torch.hardshrink(direction, _NEGLIGIBLE, out=direction)
    matrices = _as_slabs([direction.to(dtype)], weight.shape)
    update = _levelled(matrices, newton_schulz(_gram(matrices), _NEGLIGIBLE**2), weight.shape)
    weight[window].add_(_shaped_like(direction, update), alpha=-lr)


def orthogonalized(directions: list[Tensor]) -> list[Tensor]:
    """In few operations: matrices of one shape are stacked, and those of several shapes share their rounds."""
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for direction in directions:
        by_shape[direction.shape].append(direction)
    by_side: dict[int, dict[torch.Size, Tensor]] = defaultdict(dict)
    for shape, alike in by_shape.items():
        matrices = _as_slabs(alike, shape)
        # Before any product, since some chips multiply in float16, where a small momentum would vanish.
        matrices = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=_NEGLIGIBLE)
        if matrices.is_cpu:
            torch.hardshrink(matrices, _NEGLIGIBLE, out=matrices)  # as in `_descend_alone`
        # A smaller matrix is padded to share the rounds, which a CPU pays for in arithmetic.
        by_side[max(min(matrices.shape[1:]), _SHARED_ROWS if matrices.is_cpu else _SLAB_ROWS)][shape] = matrices
    updates = {}
    for stacks in by_side.values():
        grams = [_gram(matrices) for matrices in stacks.values()]
        side = max(gram.shape[1] for gram in grams)  # zeros around a smaller one change nothing in it
        padded = [it if it.shape[1] == side else nn.functional.pad(it, [0, side - it.shape[1]] * 2) for it in grams]
        # Only an empty matrix is below this floor, and its factor must not overflow float16 either.
        factors = newton_schulz(torch.cat(padded), floor=1e-4).split([len(gram) for gram in grams])
        for (shape, matrices), factor in zip(stacks.items(), factors, strict=True):
            alike = by_shape[shape]
            for direction, update in zip(alike, _levelled(matrices, factor, shape).chunk(len(alike)), strict=True):
                updates[direction] = _shaped_like(alike[0], update)
    return [updates[direction] for direction in directions]


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) < tensor.stride(-1)


def _as_slabs(alike: list[Tensor], shape: torch.Size) -> Tensor:
    """Slabs x rows x columns. The order of the columns is free, so it is the one that needs no copy."""
    if _has_channels_last(alike[0]):
        alike = [tensor.movedim(1, -1) for tensor in alike]
    rows = torch.cat(alike) if len(alike) > 1 else alike[0]
    return rows.reshape(len(alike) * _slabs(shape[0], shape[1:].numel()), -1, rows[0].numel())


def _shaped_like(direction: Tensor, slabs: Tensor) -> Tensor:
    if _has_channels_last(direction):
        return slabs.view(direction.movedim(1, -1).shape).movedim(-1, 1)
    return slabs.view(direction.shape)


def _gram(matrices: Tensor) -> Tensor:
    """Along the shorter side."""
    wide = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    if not wide.is_cpu or wide.shape[1] < _HALVED_ROWS:
        return wide @ wide.mT
    upper, lower = wide.chunk(2, dim=1)
    left = wide @ upper.mT
    return torch.cat([left, torch.cat([left[:, upper.shape[1] :].mT, lower @ lower.mT], dim=1)], dim=2)


def _levelled(matrices: Tensor, factor: Tensor, shape: torch.Size) -> Tensor:
    """The update for weights of that shape, at a rate of one."""
    side = min(matrices.shape[1:])
    factor = factor[:, :side, :side]
    pair = (factor, matrices) if matrices.shape[1] <= matrices.shape[2] else (matrices, factor.mT)
    size = _UPDATE_SIZE * math.sqrt(max(shape[0], shape[1:].numel()))
    return torch.baddbmm(matrices, *pair, beta=0, alpha=size)


def newton_schulz(gram: Tensor, floor: float) -> Tensor:
    """What to multiply matrices by to level them. The rounds run on their small Gram matrices alone."""
    # The Frobenius norm bounds the eigenvalues. A CPU's matrices are not normalised, so their squares need the range.
    norm = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True, dtype=torch.float64 if gram.is_cpu else None)
    bound = norm.float().clamp(min=floor)
    gram = (gram / bound).to(gram.dtype)
    product = factor = _polynomial(gram)
    for _ in range(_ROUNDS - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return (product / bound.sqrt()).to(gram.dtype)


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = _POLYNOMIAL
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor
