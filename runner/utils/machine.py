"""The machine's limits: its cores, its memory and its disk."""

import errno
import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.errors import UserError

_DISK_CURES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room on the disk"),
    **dict.fromkeys((errno.EROFS, errno.EACCES), "Make it writable"),
}
# torch has no one type for it: the CPU's allocator and some back ends raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


@contextmanager
def limits_as_messages(folder: Path | None = None) -> Iterator[None]:
    """`folder` is named where the error names no file."""

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard writes in a thread, and raises the same error again in ours.
        if getattr(failure.exc_value, "errno", None) not in _DISK_CURES:
            previous(failure)

    previous, threading.excepthook = threading.excepthook, on_thread_error
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_CURES:
            raise
        place = os.fsdecode(error.filename or folder or "the output folder")
        raise UserError(
            f"Cannot use {place}: {error.strerror}. {_DISK_CURES[error.errno]}, or choose another hydra.run.dir "
            "(for a sweep, hydra.sweep.dir). Any checkpoint that was saved is intact."
        ) from error
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        cure = "Raise accumulate, which keeps the result, or lower batch_size or the model's size."
        if re.match("CUDA|NPU", str(error)):
            cure += " device.data_share=0 frees any memory that the dataset takes on the card."
        raise UserError(f"Out of memory. {cure}") from error
    finally:
        threading.excepthook = previous


def physical_memory() -> float:
    """In bytes; infinite where the system does not say."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")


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
