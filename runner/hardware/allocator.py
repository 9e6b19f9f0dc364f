"""Keeps freed CPU memory for the next step.

glibc hands each large tensor back to the kernel when it is freed, so every step would fault all its activations in
again, page by page. Where the C library is another one, nothing here has any effect.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_DEFAULTS = {_M_TRIM_THRESHOLD: 128 * 1024, _M_MMAP_MAX: 65_536}
_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(keep: bool) -> None:
    """A user's own allocator settings, in the environment, come first."""
    if _GLIBC and not {"MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys():
        for parameter, value in (_KEEPING if keep else _DEFAULTS).items():
            _GLIBC.mallopt(parameter, value)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
