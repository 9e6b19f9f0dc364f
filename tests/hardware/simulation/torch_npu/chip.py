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
    generator: torch.Generator = field(default_factory=torch.Generator)


chip = Chip()
