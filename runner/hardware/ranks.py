"""The processes of one run, and what they tell each other. On one rank every method is free."""

import contextlib
import functools
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from runner.errors import UserError
from runner.hardware.base import Device
from runner.hardware.launch import EchoedError
from runner.hardware.startup import under_torchrun
from runner.utils.machine import usable_cores

T = TypeVar("T")

_connections = itertools.count()


@dataclass
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # Figures and objects travel between hosts over gloo: that never waits for the device, and has float64.
    _cpu_group: Any = field(default=None, repr=False, compare=False)
    _run_store: Any = field(default=None, repr=False, compare=False)  # this run's part of the store
    _on_same_cores: int = field(default=0, repr=False, compare=False)  # known once connected

    @classmethod
    def from_environment(cls) -> "Ranks":
        """Reads torchrun's variables. Without them there is one rank."""
        if not under_torchrun():
            return cls()
        ranks = cls(
            _number("RANK", 0), _number("WORLD_SIZE", 1), _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1)
        )
        if ranks.rank >= ranks.world_size:
            raise UserError(f"RANK={ranks.rank} must be below WORLD_SIZE={ranks.world_size}. Let torchrun set both.")
        return ranks

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This rank's share of those that it may run on."""
        return max(1, len(usable_cores()) // (self._on_same_cores or self.local_world_size))

    def connect(self, device: Device) -> None:
        if self.world_size == 1:
            return
        if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
            raise UserError(
                f"WORLD_SIZE={self.world_size} is set without MASTER_ADDR and MASTER_PORT. "
                "Start the ranks with torchrun, or unset RANK and WORLD_SIZE."
            )
        # The store outlives a run, so a later job or a restart must not find the addresses of this one.
        prefix = f"runner/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_connections)}"
        self._run_store = dist.PrefixStore(prefix, _store())
        if dist.is_initialized():  # left by a job that failed
            dist.destroy_process_group()
        dist.init_process_group(device.backend, store=self._run_store, rank=self.rank, world_size=self.world_size)
        self._cpu_group = dist.new_group(backend="gloo")
        # srun and numactl may have given each rank cores of its own, which must not be divided again.
        host, cores = socket.gethostname(), usable_cores()
        self._on_same_cores = sum(at == host and bool(theirs & cores) for at, theirs in self.gather((host, cores)))
        device.share_cores(self._on_same_cores, self.local_world_size)

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.world_size == 1:
            return [float(value) for value in values]
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self._cpu_group)
        return totals.tolist()

    def any(self, flag: bool) -> bool:
        return flag if self.world_size == 1 else self.sum([flag])[0] > 0

    def start_any(self, flag: bool) -> Callable[[], bool]:
        """`any`, to be read later. No rank then waits, unless it is that far ahead of another."""
        votes = torch.tensor([float(flag)])
        work = dist.all_reduce(votes, group=self._cpu_group, async_op=True)
        return lambda: bool(work.wait()) and bool(votes)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self._cpu_group)
        return box[0]

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        """Overwrites tensors on the device with rank 0's."""
        if self.world_size == 1:
            return
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.flatten() for tensor in alike])
            dist.broadcast(flat, src=0)
            for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def first_failure(self, error: Exception) -> Exception:
        """Tells the other ranks of this one's error. If another failed first, this is only its echo: returns that."""
        own = (
            str(error) if isinstance(error, UserError) else f"Rank {self.rank} failed: {type(error).__name__}: {error}"
        )
        if self._run_store is not None:
            with contextlib.suppress(RuntimeError):  # the store has gone with its rank
                if (first := self._run_store.compare_set("failure", "", own).decode()) != own:
                    return error if isinstance(error, UserError) else EchoedError(first)
        return error

    def close(self, failed: bool = False) -> None:
        cpu_group, self._cpu_group, self._run_store = self._cpu_group, None, None
        if cpu_group is not None:
            is_all_gloo = dist.get_backend() == "gloo"
            # In torch 2.7 a group that ends its gloo threads keeps the GIL, which they may need, and hangs. A back end
            # that outlives its group ends them without it.
            groups = [cpu_group, dist.group.WORLD] if is_all_gloo else [cpu_group]
            backends = [group._get_backend(torch.device("cpu")) for group in groups if group is not None]
            # A card's back end would wait for the other ranks. Dropping the CPU group's connections wakes them.
            dist.destroy_process_group(cpu_group if failed and not is_all_gloo else None)
            del cpu_group, groups, backends


@functools.cache
def _store() -> dist.Store:
    return next(dist.rendezvous("env://"))[0]


def _number(name: str, default: int) -> int:
    given = os.environ.get(name, str(default))
    if not given.isdecimal():
        raise UserError(f"{name}={given} in the environment is not a whole number. Unset it, or let torchrun set it.")
    return int(given)
