"""Opens the device, and finds out what it offers."""

import torch
import torch.distributed as dist

from runner.check.catalog import HALF_TYPES, LAYOUTS
from runner.check.outcome import CheckError, Passed
from runner.check.session import Hardware, Session
from runner.errors import UserError
from runner.hardware import ascend
from runner.hardware.devices import Accelerator, Device


def check_device(session: Session) -> Passed:
    with session.open_run() as run:
        hardware = session.hardware = _survey(run.device)
    session.tell(hardware=vars(hardware))
    check_arithmetic(session)
    if session.asked["device"].get("kind") != "auto":
        return hardware.description, vars(hardware)
    message = f"device=auto chose {hardware.description}"
    try:
        if ascend.is_installed():
            ascend.load_torch_npu()
    except UserError as problem:
        message += f", and no NPU: {problem}"
    return message, vars(hardware)


def check_arithmetic(session: Session) -> Passed:
    with session.open_run() as run:
        total = (2 * torch.arange(8.0).to(run.device.torch_device)).sum().item()
    if total != 56:
        raise CheckError(f"The device opens, but gets {total:g} for a sum that is 56.")
    return "it adds", {}


def _survey(device: Device) -> Hardware:
    place = device.torch_device
    fast = [name for name in HALF_TYPES if device.accelerates(getattr(torch, name))]
    # A GPU before Ampere claims bfloat16, which it emulates, and cuDNN then finds no convolution for it.
    usable = [name for name in HALF_TYPES if device.runs(getattr(torch, name))]
    usable = [name for name in usable if name in fast or name == "float16" or place.type != "cuda"]
    layouts = list(LAYOUTS if device.prefers_channels_last else reversed(LAYOUTS))
    has_backend = dist.is_available() and dist.is_backend_available(device.backend)
    return Hardware(
        kind=device.kind,
        description=device.description,
        cards=device.api.device_count() - place.index if isinstance(device, Accelerator) else 0,
        lacks_backend=None if has_backend else device.backend,
        half_types=sorted(usable, key=lambda name: name not in fast),
        fast_types=fast,
        layouts=["contiguous"] if place.type in ("npu", "mps") else layouts,
    )
