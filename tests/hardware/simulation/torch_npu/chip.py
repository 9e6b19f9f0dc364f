"""The simulated chip's state. Tests set and read it."""

from dataclasses import dataclass, field

import torch


@dataclass
class Chip:
    cards: int = 2
    is_old: bool = False  # before 910B: no bfloat16, and an overflow saturates and sets a flag
    overflowed: bool = False
    current: int = 0
    jit_compile: bool = True
    like_cuda: bool = False  # it then has channels_last
    start_error: str | None = None
    memory: int = 2**30
    # By operator, such as "aten::relu": what runs in its place. It is given the operator and its arguments, on the CPU.
    faults: dict = field(default_factory=dict)
    # Each time that the host would wait for the card's queue to drain: what waited, and the line that caused it.
    syncs: list = field(default_factory=list)
    blocking_copies: list = field(default_factory=list)
    recording: object = None  # the graph that is being recorded
    replays: int = 0
    generator: torch.Generator = field(default_factory=torch.Generator)


chip = Chip()
