"""The accelerators, and the choice among them."""

import contextlib
import importlib
import logging
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from runner.errors import UserError
from runner.hardware import ascend, startup
from runner.hardware.base import Device
from runner.hardware.options import DeviceOptions

log = logging.getLogger(__name__)


class Accelerator(Device):
    """A device whose module, `torch.<kind>`, mirrors `torch.cuda`."""

    @property
    def api(self) -> Any:
        return getattr(torch, self.kind)

    def _first_index(self) -> int:
        return self.options.index or 0

    def _claim(self, local_rank: int, local_world_size: int) -> torch.device:
        first, count = self._first_index(), self.api.device_count()
        last = first + max(local_world_size - 1, local_rank)
        if last >= count:
            wanted = f"{self.kind}:{first}" + (f" to {self.kind}:{last}" if last > first else "")
            raise UserError(
                f"This run needs {wanted}, and the machine has {count}, numbered from 0. "
                f"Lower devices or device.index{' (or DEVICE_ID)' if self.kind == 'npu' else ''}."
            )
        device = torch.device(self.kind, first + local_rank)
        self.api.set_device(device)
        self.api.init()  # the allocator's statistics do not exist before this
        self.api.reset_peak_memory_stats()
        return device

    @property
    def description(self) -> str:
        return f"{self.torch_device} ({self.api.get_device_name(self.torch_device.index)})"

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.api.manual_seed(seed)

    def rng_state(self) -> dict[str, Any]:
        return {**super().rng_state(), self.kind: self.api.get_rng_state().cpu()}

    def set_rng_state(self, state: dict[str, Any]) -> None:
        super().set_rng_state(state)
        if self.kind in state:
            self.api.set_rng_state(state[self.kind])

    def synchronize(self) -> None:
        self.api.synchronize()

    def peak_memory(self) -> int | None:
        return int(self.api.max_memory_allocated())

    def close(self) -> None:
        super().close()
        with contextlib.suppress(RuntimeError):  # a card that has failed would hide its first error with this one
            self.api.empty_cache()


class Card(Accelerator):
    """An accelerator with memory of its own, which is fed through streams."""

    can_replay = True
    graph_class: str  # in `torch.<kind>`

    def __init__(self, options: DeviceOptions | None = None, **placement: int) -> None:
        super().__init__(options, **placement)
        # Two, since a stream reuses the memory that it has freed, and an upload waits for no other stream.
        self._copy_stream, self._recording_stream = self.api.Stream(), self.api.Stream()
        for owner, name in self._tf32_switches() if self.options.tf32 is not None else ():
            try:
                self._undo.callback(setattr, owner, name, getattr(owner, name))
            except RuntimeError as error:  # torch refuses this switch once its newer one, fp32_precision, is in use
                self.close()
                raise UserError("Your code has already chosen torch's fp32 precision. Add device.tf32=null.") from error
            setattr(owner, name, self.options.tf32)

    def _tf32_switches(self) -> list[tuple[Any, str]]:
        """For convolutions, and for matrix products."""
        raise NotImplementedError

    @property
    def description(self) -> str:
        return super().description + {None: "", True: ", TF32 allowed", False: ", no TF32"}[self.options.tf32]

    def upload(self, tensor: Tensor) -> Tensor:
        """The host runs ahead of the card, so on a stream of its own the copy overlaps the step before."""
        if not tensor.is_cpu or tensor.layout != torch.strided:  # only such a tensor can be pinned
            return super().upload(tensor)
        computing = self.api.current_stream()
        with self.api.stream(self._copy_stream):
            placed = tensor.pin_memory().to(self.torch_device, non_blocking=True)
        computing.wait_stream(self._copy_stream)
        placed.record_stream(computing)  # or its memory could go to the next copy while a kernel still reads it
        return placed

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Work cannot be recorded on the default stream, and must be warmed up on the one that records it."""
        computing = self.api.current_stream()
        self._recording_stream.wait_stream(computing)
        try:
            with self.api.stream(self._recording_stream):
                yield
        finally:
            computing.wait_stream(self._recording_stream)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Callable[[], None]]:
        """Records the block's kernels instead of running them. Yields what launches them afterwards."""
        graph = getattr(self.api, self.graph_class)()
        with self.api.graph(graph, stream=self._recording_stream, capture_error_mode="thread_local"):
            yield graph.replay

    @property
    def room_for_data(self) -> int:
        return int(self.options.data_share * self.api.get_device_properties(self.torch_device.index).total_memory)


class CudaDevice(Card):
    kind = "cuda"
    backend = "nccl"
    graph_class = "CUDAGraph"

    def __init__(self, options: DeviceOptions | None = None, **placement: int) -> None:
        if not torch.cuda.is_available():
            if torch.backends.cuda.is_built():
                raise UserError("device=cuda sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
            raise UserError(f"device=cuda needs a CUDA build of torch, and {torch.__version__} is not one.")
        if options and options.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        super().__init__(options, **placement)
        self._undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not self.options.deterministic

    def _tf32_switches(self) -> list[tuple[Any, str]]:
        return [(torch.backends.cudnn, "allow_tf32"), (torch.backends.cuda.matmul, "allow_tf32")]

    def runs(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 or torch.cuda.is_bf16_supported()

    def accelerates(self, dtype: torch.dtype) -> bool:
        # Tensor cores came with Volta (7), and took bfloat16 from Ampere (8).
        return torch.cuda.get_device_capability()[0] >= (8 if dtype == torch.bfloat16 else 7)

    @property
    def prefers_channels_last(self) -> bool:
        return self.accelerates(torch.float16)

    def versions(self) -> dict[str, str]:
        return {**super().versions(), "cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}


class NpuDevice(Card):
    kind = "npu"
    backend = "hccl"
    graph_class = "NPUGraph"
    has_fused_optimizers = multiplies_integers = False

    def __init__(self, options: DeviceOptions | None = None, **placement: int) -> None:
        self._torch_npu = ascend.load_torch_npu()
        if options and options.channels_last is True:
            raise UserError("An NPU has no channels_last layout. Leave device.channels_last at auto.")
        try:
            super().__init__(options, **placement)
            # Prebuilt kernels, so that a new stage's shapes compile nothing; and plain layouts, because the
            # private ones break writes through slices.
            self.api.set_compile_mode(jit_compile=False)
            self.api.config.allow_internal_format = False
            self.flags_overflow = not self.api.utils.is_support_inf_nan()
            self.can_replay = not self.flags_overflow  # the host clears that flag in mid-step
        except RuntimeError as error:
            raise ascend.start_failure(error) from error
        if self.options.transfer_to_npu:
            importlib.import_module("torch_npu.contrib.transfer_to_npu")

    def _tf32_switches(self) -> list[tuple[Any, str]]:
        return [(self.api.conv, "allow_hf32"), (self.api.matmul, "allow_hf32")]  # Ascend's counterpart

    def _first_index(self) -> int:
        if self.options.index is not None:
            return self.options.index
        given = os.environ.get("DEVICE_ID", "").strip() or "0"
        if not given.isdecimal():
            raise UserError(f"DEVICE_ID={given} is not a card's number. Set it to one, such as 0, or unset it.")
        return int(given)

    def runs(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 or self.api.is_bf16_supported()

    def accelerates(self, dtype: torch.dtype) -> bool:
        return self.runs(dtype)

    def fuses(self, build: Callable[[list[Tensor]], torch.optim.Optimizer]) -> bool:
        return self.has_fused_optimizers or (not self.flags_overflow and ascend.has_kernel(build, self.torch_device))

    @property
    def prefers_channels_last(self) -> bool:
        return False

    def clear_overflow_flag(self) -> None:
        self.api.clear_npu_overflow_flag()

    def read_overflow_flag(self) -> bool:
        return self.api.get_npu_overflow_flag()

    def versions(self) -> dict[str, str]:
        return {**super().versions(), "torch_npu": str(self._torch_npu.__version__)}


class MpsDevice(Accelerator):
    kind = "mps"
    has_fused_optimizers = multiplies_integers = False
    mixes_batchnorm_types = torch.__version__ >= "2.12"  # before that, Metal aborts the process

    def _claim(self, local_rank: int, local_world_size: int) -> torch.device:
        if not torch.backends.mps.is_available():
            raise UserError("device=mps needs a Mac with Apple silicon and a torch built for it. Try device=cpu.")
        if local_world_size > 1:
            raise UserError("device=mps is a single device. Use devices=1, or device=cpu.")
        return torch.device("mps", 0)

    @property
    def description(self) -> str:
        return f"mps ({platform.machine()})"

    def runs(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 or torch.backends.mps.is_macos_or_newer(14, 0)

    def accelerates(self, dtype: torch.dtype) -> bool:
        return False

    @property
    def prefers_channels_last(self) -> bool:
        return False

    def peak_memory(self) -> int | None:
        return None


_BY_KIND: dict[str, type[Device]] = {"cpu": Device, "cuda": CudaDevice, "npu": NpuDevice, "mps": MpsDevice}


def open_device(options: DeviceOptions, *, local_rank: int = 0, local_world_size: int = 1) -> Device:
    if startup.npu_may_follow() and ascend.is_installed():
        ascend.import_problem()  # the job that needs the NPU reports a failure
    kind = _best_kind(options) if options.kind == "auto" else options.kind
    if kind == "cpu" and options.index:
        raise UserError(f"device.index={options.index} chooses a card, and this machine has none. Remove it.")
    return _BY_KIND[kind](options, local_rank=local_rank, local_world_size=local_world_size)


def _best_kind(options: DeviceOptions) -> str:
    if options.transfer_to_npu:
        return "npu"
    # The NPU comes first because, once transfer_to_npu is on, CUDA claims to be available too.
    if ascend.is_installed():
        try:
            ascend.load_torch_npu()
        except UserError as problem:
            log.warning("device=auto is not using an NPU: %s", problem)
        else:
            return "npu"
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"
