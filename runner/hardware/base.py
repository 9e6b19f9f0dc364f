"""The interface that every device offers. By itself it is the CPU."""

import contextlib
import ctypes
import os
import platform
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.hardware.options import DeviceOptions
from runner.utils.machine import container_cores

# Parameters of glibc's allocator, for mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_DEFAULTS = {_M_TRIM_THRESHOLD: 128 * 1024, _M_MMAP_MAX: 65_536}
_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class Device:
    """Where a rank computes. Opening one changes process-wide settings, which `close` puts back."""

    kind = "cpu"
    backend = "gloo"  # of torch.distributed
    has_fused_optimizers = True  # all of torch's own, `fused=True`, and they skip an overflowed step themselves
    can_replay = False  # it records kernels as a graph
    has_replayed = False  # recorded steps have been seen to work on real hardware of this kind, so `auto` records
    flags_overflow = False  # an overflow sets a hardware flag instead of producing inf
    multiplies_integers = True  # many tensors of them at once, which is the quickest way to apply masks
    mixes_batchnorm_types = True  # BatchNorm takes half-precision inputs beside fp32 weights

    def __init__(self, options: DeviceOptions | None = None, *, local_rank: int = 0, local_world_size: int = 1) -> None:
        self.options = options or DeviceOptions()
        self.torch_device = self._claim(local_rank, local_world_size)
        self._undo = contextlib.ExitStack()
        self._all_threads = torch.get_num_threads()
        self.share_cores(local_world_size, local_world_size)
        if self.torch_device.type == "cpu":
            _keep_freed_memory(True)
            self._undo.callback(_return_freed_memory)
            self._undo.callback(_keep_freed_memory, False)
        if self.options.deterministic and not torch.are_deterministic_algorithms_enabled():
            self._undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)

    def _claim(self, local_rank: int, local_world_size: int) -> torch.device:
        """Checks that this rank's device exists, makes it current and resets its peak memory."""
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        return torch.device("cpu")

    def share_cores(self, on_same_cores: int, on_machine: int) -> None:
        """Sets torch's threads, given how many ranks run on this one's cores, and in its container."""
        share = max(1, min(self._all_threads // on_same_cores, container_cores() // on_machine))
        threads = self.options.threads or (self._all_threads if "OMP_NUM_THREADS" in os.environ else share)
        if threads != torch.get_num_threads():
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)

    @property
    def description(self) -> str:
        threads = torch.get_num_threads()
        return f"cpu ({platform.machine()}, {threads} thread{'s' if threads > 1 else ''})"

    def runs(self, dtype: torch.dtype) -> bool:
        """Whether the device computes in this half-precision type at all."""
        return True

    def accelerates(self, dtype: torch.dtype) -> bool:
        """Whether it has instructions for the type, so that it is faster than fp32."""
        if dtype == torch.bfloat16:
            return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return torch.cpu._is_amx_fp16_supported()

    def fuses(self, build: Callable[[list[Tensor]], torch.optim.Optimizer]) -> bool:
        """Whether there is a kernel for this optimizer of torch's, which `build` makes with `fused=True`."""
        return self.has_fused_optimizers

    @property
    def prefers_channels_last(self) -> bool:
        return True

    def wants_channels_last(self, model: nn.Module) -> bool:
        if self.options.channels_last != "auto":
            return self.options.channels_last
        kinds = {type(module) for module in model.modules()}
        has_convolutions = any(issubclass(kind, nn.Conv2d) for kind in kinds)
        return self.prefers_channels_last and has_convolutions and not any(map(_calls_view, kinds))

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)

    def rng_state(self) -> dict[str, Any]:
        """CPU tensors and plain values only, so that a checkpoint holding it loads with `weights_only`."""
        name, keys, *rest = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": (name, np.asarray(keys).tolist(), *rest),
            "cpu": torch.get_rng_state(),
        }

    def set_rng_state(self, state: dict[str, Any]) -> None:
        version, keys, spare = state["python"]
        random.setstate((version, tuple(keys), spare))
        np.random.set_state(tuple(state["numpy"]))
        torch.set_rng_state(state["cpu"])

    def upload(self, tensor: Tensor) -> Tensor:
        """A CPU tensor on the device, without waiting for queued work where the device allows that."""
        return tensor.to(self.torch_device)

    @property
    def room_for_data(self) -> int:
        """Bytes of a dataset that may stay on the device. None can where its memory is the host's."""
        return 0

    def synchronize(self) -> None:
        """Waits for queued work, so that a clock read next is true."""

    def peak_memory(self) -> int | None:
        """Bytes, since the device was opened."""
        with contextlib.suppress(OSError):
            if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
                return int(found[1]) * 1024
        return None

    def clear_overflow_flag(self) -> None:
        """Called only where `flags_overflow` is true."""

    def read_overflow_flag(self) -> bool:
        return False

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    def close(self) -> None:
        self._undo.close()


def _calls_view(kind: type) -> bool:
    """`x.view(len(x), -1)` raises on a channels_last tensor, and many hand-written models flatten that way."""
    own_classes = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    methods = (member for base in own_classes for member in vars(base).values() if hasattr(member, "__code__"))
    return any("view" in method.__code__.co_names for method in methods)


def _keep_freed_memory(keep: bool) -> None:
    """glibc hands each large tensor back to the kernel, so every step would fault its activations in again.

    A user's own allocator settings, in the environment, come first.
    """
    if _GLIBC and not {"MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys():
        for parameter, value in (_KEEPING if keep else _DEFAULTS).items():
            _GLIBC.mallopt(parameter, value)


def _return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
