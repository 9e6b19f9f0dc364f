"""What must be settled before torch is first imported. It is kept in the environment, so workers inherit it."""

import os
from collections.abc import Iterable

_NPU_MAY_FOLLOW = "RUNNER_NPU_MAY_FOLLOW"
# DDP would have every rank advise against `find_unused_parameters`, which the engine sets on purpose.
RANK_DEFAULTS = {"TORCH_CPP_LOG_LEVEL": "ERROR"}


def prepare_process(device_kinds: Iterable[str]) -> None:
    """Takes every device name that this command may use, such as both of `-m device=cpu,npu`."""
    # Otherwise torch imports torch_npu itself, and one installed without CANN breaks `import torch` for good.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    if under_torchrun():
        for name, value in RANK_DEFAULTS.items():
            os.environ.setdefault(name, value)
    kinds = set(device_kinds)
    if len(kinds) > 1 and kinds & {"npu", "auto"}:
        os.environ[_NPU_MAY_FOLLOW] = "1"
    else:
        os.environ.pop(_NPU_MAY_FOLLOW, None)


def under_torchrun() -> bool:
    """Whether a launcher, torchrun or our own, has made this process a rank."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_rank() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def npu_may_follow() -> bool:
    """Whether a later job of this process may use the NPU, which must be loaded before any backward pass."""
    return _NPU_MAY_FOLLOW in os.environ
