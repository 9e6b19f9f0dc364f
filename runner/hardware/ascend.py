"""Imports torch_npu, and turns each way in which that fails into a message with its cure."""

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType

import torch

from runner.errors import UserError, first_line

_CANN_SIGNS = ("libhccl", "libascend", "libacl", "libge_", "libgraph", "set_env.sh", "cann ")


def is_installed() -> bool:
    return "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is not None


def load_torch_npu() -> ModuleType:
    """torch_npu, with at least one card behind it."""
    if not is_installed():
        raise UserError(
            "device=npu needs the torch_npu package, which is not installed. "
            "Install CANN, then the torch, torchvision and torch-npu that its release takes, and only then '.[npu]'; "
            "docs/precision-and-devices.md has the steps."
        )
    if problem := import_problem():
        raise UserError(problem)
    module = sys.modules["torch_npu"]
    if not module.npu.is_available():
        raise UserError(
            "torch_npu loaded but sees no NPU. Check that `npu-smi info` lists a card, that "
            "ASCEND_RT_VISIBLE_DEVICES does not hide it, and that a container was given /dev/davinci*."
        )
    return module


def start_failure(error: RuntimeError) -> UserError:
    """torch_npu loaded, and CANN then failed to start the card."""
    cause = first_line(error)
    if "500001" in str(error):  # CANN's compiler, which is written in Python, did not come up
        cure = (
            "Run `source /usr/local/Ascend/cann/set_env.sh` and keep the PYTHONPATH that it sets, and install the "
            "Python packages that CANN lists, with the NumPy that it takes (1.26 for most releases)."
        )
    else:
        cure = "Check with `npu-smi info` that the card is healthy and free, and that the driver suits this CANN."
    return UserError(f"CANN could not start the NPU ({cause}). {cure} Its own log is in ~/ascend/log.")


def has_kernel(build: Callable[[list[torch.Tensor]], torch.optim.Optimizer], device: torch.device) -> bool:
    """For a fused optimizer. That depends on torch_npu, CANN, the chip and the settings, so it takes a step to tell."""
    weights = [torch.linspace(1, 2, 8).to(place) for place in (device, "cpu")]
    optimizers = [build([weight]) for weight in weights]
    # Without a kernel, torch_npu would quietly take each step on the CPU. So does its Adam, on the 910B.
    name = type(optimizers[0]).__name__.lower()
    if name == "adam" or not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::_fused_{name}_", "PrivateUse1"):
        return False
    try:
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = weight.square()
            optimizer.step()
        return torch.allclose(weights[0].cpu(), weights[1])
    except RuntimeError:
        return False


@functools.cache  # a second attempt would trip over the half-imported package and hide the cause
def import_problem() -> str | None:
    """Imports torch_npu. Returns None, or why it cannot be used."""
    ours, theirs = _release(torch.__version__), _release(_installed_version() or torch.__version__)
    mismatch = (
        f"torch_npu {theirs} is built for torch {theirs}, and torch {ours} is installed. "
        f"Run `pip install torch=={theirs} torchvision` for their CPU builds; docs/precision-and-devices.md has "
        "the steps."
    )
    if ours.split(".")[:2] != theirs.split(".")[:2]:
        return mismatch
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # torch_npu raises a bare Exception for some of these
        cause = first_line(error)
        if any(sign in str(error).lower() for sign in _CANN_SIGNS):
            return (
                f"torch_npu cannot find CANN ({cause}). Install the CANN toolkit and run "
                "`source /usr/local/Ascend/cann/set_env.sh` in this shell (older releases: ascend-toolkit/set_env.sh)."
            )
        if "Two accelerators" in cause:
            return f"torch_npu cannot load where torch sees a GPU. Install the CPU build of torch {theirs}."
        if ours != theirs:
            return f"torch_npu failed to load ({cause}). {mismatch}"
        return f"torch_npu failed to load ({cause}). Reinstall it, with the CANN release that it names."
    return None


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("torch_npu")
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> str:
    """2.9.0 for 2.9.0.post1 and for 2.9.0+cpu."""
    return ".".join(version.partition("+")[0].split(".")[:3])
