"""Loss scaling with Apex's rules.

torch's GradScaler has no static mode or cap and refuses float16 gradients, and torch_npu's cannot read its saved
state. One scaler for every device lets a checkpoint move between them.
"""

from typing import Any

import torch
from torch import Tensor

from runner.hardware.base import Device
from runner.hardware.ranks import Ranks

INITIAL_SCALE = 2.0**16
LARGEST_SCALE = 2.0**24
SMALLEST_SCALE = 2.0**-14  # a scale that reached zero could never recover
CLEAN_STEPS_TO_DOUBLE = 2000


class StaticScaler:
    """A fixed scale, which never skips a step."""

    def __init__(self, scale: float, state: dict[str, Any]) -> None:
        self._scale = float(scale)
        self._skipped_steps = int(state.get("skipped_steps", 0))

    def scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scale == 1 else loss * self._scale

    def unscale(self, parameters: list[Tensor]) -> Tensor | None:
        """Divides the gradients by the scale, and returns None because nothing is checked."""
        if self._scale != 1:
            torch._foreach_mul_(_gradients(parameters), 1 / self._scale)
        return None

    def state(self) -> dict[str, Any]:
        return {"dynamic": False, "scale": self._scale, "clean_steps": 0, "skipped_steps": self._skipped_steps}


class DynamicScaler:
    """Its counters live on the device, so that a step needs no host sync."""

    def __init__(self, device: Device, ranks: Ranks, state: dict[str, Any]) -> None:
        self._device, self._ranks = device, ranks
        saved = state if state.get("dynamic") else {}
        where = device.torch_device
        self._scale = torch.tensor(saved.get("scale", INITIAL_SCALE), dtype=torch.float32).to(where)
        self._clean_steps = torch.tensor(saved.get("clean_steps", 0), dtype=torch.int32).to(where)
        self._skipped_steps = torch.tensor(state.get("skipped_steps", 0), dtype=torch.int32).to(where)
        self._must_clear_flag = device.flags_overflow

    def scaled(self, loss: Tensor) -> Tensor:
        if self._must_clear_flag:  # once a step, so that an overflow in an early micro-batch is remembered
            self._device.clear_overflow_flag()
            self._must_clear_flag = False
        return loss * self._scale

    def unscale(self, parameters: list[Tensor]) -> Tensor | None:
        """Divides the gradients by the scale, then adapts it. Returns 1 if the step must be skipped, else 0."""
        overflowed = torch.zeros_like(self._scale)
        flagged = self._device.flags_overflow and self._device.read_overflow_flag()
        inverse = self._scale.reciprocal()
        gradients = _gradients(parameters)
        if full := [gradient for gradient in gradients if gradient.dtype == torch.float32]:
            torch._amp_foreach_non_finite_check_and_unscale_(full, overflowed, inverse)
        for gradient in gradients:
            if gradient.dtype != torch.float32:  # the inverse itself may be too small for float16
                gradient.copy_(gradient.float() * inverse)
                overflowed.masked_fill_(~gradient.isfinite().all(), 1)
        if self._device.flags_overflow:
            # An inf reaches every rank with the gradients, but a flag stays on its own chip.
            overflowed.fill_(float(self._ranks.any(flagged or bool(overflowed))))
            self._must_clear_flag = True
        self._adapt(overflowed > 0)
        return overflowed

    def _adapt(self, overflowed: Tensor) -> None:
        self._skipped_steps += overflowed
        self._clean_steps.add_(1).masked_fill_(overflowed, 0)
        doubles = self._clean_steps >= CLEAN_STEPS_TO_DOUBLE
        self._clean_steps.masked_fill_(doubles, 0)
        factor = torch.ones_like(self._scale).masked_fill_(overflowed, 0.5).masked_fill_(doubles, 2)
        self._scale.mul_(factor).clamp_(SMALLEST_SCALE, LARGEST_SCALE)

    def state(self) -> dict[str, Any]:
        return {
            "dynamic": True,
            "scale": float(self._scale),
            "clean_steps": int(self._clean_steps),
            "skipped_steps": int(self._skipped_steps),
        }


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
