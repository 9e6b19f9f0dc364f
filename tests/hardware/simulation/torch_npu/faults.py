"""Ways in which the chip misbehaves. SIMULATED_NPU_FAULTS names them, with commas between."""

import os
import signal
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from .chip import chip


def _transposed_gradient(op, *args):
    inputs, weight, bias = op(*args)
    return inputs, weight.mT.contiguous() if weight.dtype == torch.bfloat16 else weight, bias


def _nan_in_float16(op, *args):
    result = op(*args)
    return result.fill_(torch.nan) if result.dtype == torch.float16 else result


def _blind_to_overflow(op, gradients, found, inverse):
    return op(gradients, torch.zeros_like(found), inverse)


def _on_image_rows(fault):
    """Only the padded crop of a dataset on the card gathers those."""

    def gather(op, tensor, dim, *args, **kwargs):
        return fault(op) if (tensor.dtype, dim) == (torch.uint8, 1) else op(tensor, dim, *args, **kwargs)

    return gather


def _missing(op):
    raise RuntimeError(f"{op} failed, error code is 561103; see {Path.home() / 'ascend/log'}")


def _in_tf32(op, *args, **kwargs):
    def cut(tensor):
        return (tensor.view(torch.int32) & -(2**13)).view(torch.float32) if tensor.dtype == torch.float32 else tensor

    return op(*tree_map_only(torch.Tensor, cut, args), **kwargs)


FAULTS = {
    "wrong_bfloat16_gradient": {"convolution_backward": _transposed_gradient},
    "nan_in_float16": {"linear": _nan_in_float16},
    "blind_to_overflow": {"_amp_foreach_non_finite_check_and_unscale_": _blind_to_overflow},
    "raises_in_crop": {"gather": _on_image_rows(_missing)},
    "killed_in_baddbmm": {"baddbmm": lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)},
    "hangs_in_crop": {"gather": _on_image_rows(lambda op: time.sleep(3600))},
    # No fault: a healthy card multiplies with 10 bits.
    "tf32": dict.fromkeys(("convolution", "convolution_backward", "linear", "matmul", "bmm", "baddbmm"), _in_tf32),
}


def install():
    for name in filter(None, os.environ.get("SIMULATED_NPU_FAULTS", "").split(",")):
        chip.faults |= {f"aten::{operator}": fault for operator, fault in FAULTS[name].items()}
