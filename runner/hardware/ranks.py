"""The processes of one run, and what they tell each other. On one rank every method is free."""

import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from runner.errors import UserError
from runner.hardware.base import Device
from runner.hardware.startup import under_torchrun

T = TypeVar("T")

_connections = itertools.count()


@dataclass
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # Figures and objects travel between hosts over gloo: that never waits for the device, and has float64.
    _hosts: Any = field(default=None, repr=False, compare=False)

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
        store = dist.PrefixStore(prefix, _store())
        dist.init_process_group(device.backend, store=store, rank=self.rank, world_size=self.world_size)
        self._hosts = dist.new_group(backend="gloo")

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.world_size == 1:
            return [float(value) for value in values]
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self._hosts)
        return totals.tolist()

    def any(self, flag: bool) -> bool:
        return flag if self.world_size == 1 else self.sum([flag])[0] > 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self._hosts)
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

    def close(self) -> None:
        if self._hosts is not None:
            self._hosts = None
            dist.destroy_process_group()


@functools.cache
def _store() -> dist.Store:
    return next(dist.rendezvous("env://"))[0]


def _number(name: str, default: int) -> int:
    given = os.environ.get(name, str(default))
    if not given.isdecimal():
        raise UserError(f"{name}={given} in the environment is not a whole number. Unset it, or let torchrun set it.")
    return int(given)
