"""Muon: momentum with its singular values levelled for weight matrices, and AdamW for the other parameters."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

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

_LAYERS = (nn.Linear, Convolution)


def muon_factory(options: MuonOptions, model: nn.Module) -> OptimizerFactory:
    """Splits each of the runner's groups into its two parts. The plain `model` has the names of every stage."""
    chosen = orthogonal_names(model)

    def part(group: dict[str, Any], orthogonal: bool) -> dict[str, Any]:
        named = zip(group["param_names"], group["params"], strict=True)
        members = {name: weight for name, weight in named if (name in chosen) == orthogonal}
        return group | {"params": list(members.values()), "param_names": list(members), "orthogonal": orthogonal}

    def build(groups: list[dict[str, Any]]) -> Optimizer:
        parts = [each for group in groups for each in (part(group, True), part(group, False)) if each["params"]]
        beta1, beta2 = options.betas
        return Muon(
            parts, options.lr, options.momentum, options.weight_decay, (beta1, beta2), options.eps, options.nesterov
        )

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


class Muon(Optimizer):
    """Vectors, and all of a group with `orthogonal=False`, get AdamW with `betas` and `eps`.

    A matrix, or a filter bank flattened to one row a filter, gets momentum with its singular values moved
    close to 0.2 * sqrt(its longer side). Weight decay is decoupled in both parts.
    """

    keeps_fp32_state = True  # whatever the weights' type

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
        for group in self.param_groups:
            # The foreach kernels want one device and one dtype.
            alike: dict[tuple[bool, torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    if weight.grad.is_sparse:
                        raise ValueError("Muon needs dense gradients. Build embeddings with sparse=False.")
                    alike[group["orthogonal"] and weight.ndim > 1, weight.device, weight.dtype].append(weight)
            for (orthogonal, device, _), weights in alike.items():
                if group["weight_decay"]:
                    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                casts = torch.amp.is_autocast_available(device.type)
                with torch.autocast(device.type, enabled=False) if casts else nullcontext():
                    (self._muon if orthogonal else self._adamw)(weights, group)
        return loss

    def _muon(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradients, momenta = _gradients(weights), self._moments(weights, "momentum_buffer")
        # A sum, as SGD keeps, would overflow float16 sooner than this average; the scale is divided out anyway.
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        past = group["momentum"] if group["nesterov"] else 1.0
        batches: dict[torch.Size, list[int]] = defaultdict(list)
        for index, weight in enumerate(weights):
            batches[weight.shape].append(index)
        for shape, indices in batches.items():
            rows, columns = shape[0], shape[1:].numel()
            rate = group["lr"] * _UPDATE_SIZE * math.sqrt(max(rows, columns))
            descend = partial(_descend, past=past, rate=rate, slabs=_slabs(rows, columns))
            if weights[0].device.type == "cpu":
                # One at a time stays in the cache, and looking at values costs no wait here.
                for index in indices:
                    window = _live_taps(momenta[index])
                    descend(*([tensors[index][window]] for tensors in (weights, gradients, momenta)))
            else:
                descend(*([tensors[index] for index in indices] for tensors in (weights, gradients, momenta)))

    def _adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        (beta1, beta2), gradients = group["betas"], _gradients(weights)
        means, squares = self._moments(weights, "exp_avg"), self._moments(weights, "exp_avg_sq")
        steps = []
        for weight in weights:
            # Kept on the host, so that reading it waits for nothing.
            steps.append(float(self.state[weight].get("step", 0)) + 1)
            self.state[weight]["step"] = torch.tensor(steps[-1], dtype=torch.float32, device="cpu")
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_div_(roots, [math.sqrt(1 - beta2**step) for step in steps])
        torch._foreach_add_(roots, group["eps"])
        torch._foreach_addcdiv_(weights, means, roots, [-group["lr"] / (1 - beta1**step) for step in steps])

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


def _descend(
    weights: list[Tensor], gradients: list[Tensor], momenta: list[Tensor], *, past: float, rate: float, slabs: int
) -> None:
    """One step for weights of one shape. `past` is the momentum's share of the direction, beside the gradient."""
    ahead = list(torch._foreach_lerp(gradients, momenta, past))
    # The order of the columns is free, so take the one that needs no copy.
    if weights[0].stride(1) < weights[0].stride(-1):
        weights, ahead = ([tensor.movedim(1, -1) for tensor in tensors] for tensors in (weights, ahead))
    stacked = torch.stack(ahead) if len(ahead) > 1 else ahead[0][None]
    updates = newton_schulz(stacked.reshape(len(ahead) * slabs, -1, stacked.shape[2:].numel())).reshape(stacked.shape)
    torch._foreach_add_(weights, updates.unbind(), alpha=-rate)


def newton_schulz(matrices: Tensor) -> Tensor:
    """Newton-Schulz rounds, run on the small Gram matrix so that only two products have the full size."""
    if matrices.shape[1] > matrices.shape[2]:
        return newton_schulz(matrices.mT).mT
    if matrices.device.type == "cpu":
        # A dead unit's momentum decays into subnormal numbers, on which a CPU is many times slower.
        matrices = nn.functional.hardshrink(matrices, _NEGLIGIBLE)
    gram = matrices @ matrices.mT
    # The Frobenius norm bounds the eigenvalues. Dividing by the largest entry first keeps its squares in range.
    largest = gram.diagonal(dim1=1, dim2=2).amax(1)[:, None, None].clamp(min=_NEGLIGIBLE**2)
    bound = largest * torch.linalg.matrix_norm(gram / largest, keepdim=True).clamp(min=1)
    gram /= bound
    factor = _polynomial(gram)
    product = factor * bound.rsqrt()
    for _ in range(_ROUNDS - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ matrices


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = _POLYNOMIAL
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor
