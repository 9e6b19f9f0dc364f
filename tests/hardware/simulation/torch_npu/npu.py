"""`torch.npu`: the names that the runner calls, and those that torch asks of a back end."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from .chip import chip
from .graphs import NPUGraph, graph  # noqa: F401
from .kernels import note_wait

config = SimpleNamespace(allow_internal_format=True)
conv, matmul = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=False)
utils = SimpleNamespace(is_support_inf_nan=lambda: not chip.is_old)


class GradScaler:
    """torch's own divides in float64, which the chip lacks."""

    factor = 2.0**16

    def scale(self, loss):
        return loss * self.factor

    def step(self, optimizer):
        gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        torch._foreach_div_(gradients, self.factor)
        self.overflowed = not all(gradient.isfinite().all() for gradient in gradients)
        if not self.overflowed:
            optimizer.step()

    def update(self):
        self.factor /= 2 if self.overflowed else 1


amp = SimpleNamespace(GradScaler=GradScaler)


def get_npu_overflow_flag():
    if not chip.is_old:
        raise RuntimeError("only chips before 910B have an overflow flag")
    return chip.overflowed


def clear_npu_overflow_flag():
    chip.overflowed = False


def is_available():
    return chip.cards > 0


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return chip.cards


def current_device():
    return chip.current


def set_device(device):
    chip.current = torch.device(device).index


def get_device_name(device_name=None):
    return "simulated Ascend910" if chip.is_old else "simulated Ascend910B"


def set_compile_mode(jit_compile=False):
    chip.jit_compile = jit_compile


def is_bf16_supported():
    return not chip.is_old


def get_amp_supported_dtype():
    return [torch.float16] if chip.is_old else [torch.float16, torch.bfloat16]


def manual_seed(seed):
    chip.generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device="npu"):
    return chip.generator.get_state()


def set_rng_state(new_state, device="npu"):
    chip.generator.set_state(new_state)


def max_memory_allocated(device=None):
    return 1


def init():
    if chip.start_error:
        raise RuntimeError(chip.start_error)


def get_device_properties(device_name=None):
    return SimpleNamespace(total_memory=chip.memory)


class Stream:
    def wait_stream(self, stream):
        """Work is never queued."""


current_stream, stream = Stream, nullcontext


def synchronize(device=None):
    note_wait(chip.syncs, "synchronize")


def reset_peak_memory_stats(device=None):
    """Memory is not counted."""


def empty_cache():
    """Nothing is cached."""
