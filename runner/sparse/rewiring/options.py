"""The settings of `sparse=rigl`."""

from dataclasses import dataclass
from typing import Literal

from runner.errors import UserError
from runner.utils.bounds import PositiveInt, Scale, Share


@dataclass(frozen=True)
class LayerSparsity:
    """A sparsity of their own for the layers whose names match."""

    match: str = ""
    sparsity: Share | None = None

    def __post_init__(self) -> None:
        if not self.match or self.sparsity is None:
            raise UserError("Each of sparse.layers needs a name and a sparsity, as in [{match:head,sparsity:0.5}].")


@dataclass(frozen=True)
class RigLOptions:
    kind: Literal["rigl"] = "rigl"
    sparsity: Share = 0.9
    distribution: Literal["auto", "erk", "uniform", "magnitude"] = "auto"
    layers: tuple[LayerSparsity, ...] = ()
    exclude: tuple[str, ...] = ()
    regrow: Literal["gradient", "random", "none"] = "gradient"
    drop_fraction: Scale = 0.3
    every: PositiveInt | None = None
    until: Scale = 0.75
