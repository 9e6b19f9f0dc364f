"""The CPU cores that this process may use."""

import math
import os
from pathlib import Path

# Noted before a device is opened: torch_npu may pin this thread to one core, which a fork would inherit.
_CORES_AT_START = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def usable_cores() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0) | _CORES_AT_START


def container_cores() -> int:
    """torch counts the host's cores even in a container that may use few of them, and then runs slowly."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return os.cpu_count() or 1
