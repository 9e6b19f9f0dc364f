"""Finds the weights that scale what a product sums over, where the product has no weight of its own to adjust.

Attention multiplies queries by keys, and a tied head reads by the embedding's table. Duplicated channels would count
twice there, unless the layer or norm before the product gives each its share.
"""

import re
from dataclasses import dataclass, field

from runner.sparse.structure.coupling import Coupling
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.trace import MATRIX_PRODUCTS, Op, Trace, Value

# Linear, and never across channels that can be resized.
_PASSING = re.compile(r"t|transpose|permute|(_unsafe_)?view|(un)?squeeze|expand|clone|_to_copy|alias|detach|slice|mean")
_PICKING = re.compile(r"select|unbind|(unsafe_)?split(_with_sizes)?")
_SCALING = re.compile("|".join(["mul", "convolution", *MATRIX_PRODUCTS, r"\w*(layer|rms)_norm"]))


@dataclass(frozen=True)
class Term:
    """A saved tensor that the channels are in proportion to."""

    name: str
    pieces: tuple[tuple[Extent, int], ...]  # the part of it that is meant, as the query's third of a fused layer
    offset: float = 0.0  # the model adds this to it first


@dataclass
class Gain:
    product: int  # its place among the trace's matrix products
    channels: Extent
    terms: list[Term] = field(default_factory=list)


def find_gains(coupling: Coupling, trace: Trace) -> list[Gain]:
    gains = []
    for place, op in enumerate(trace.matrix_products):
        left, right = op.inputs[-2:]
        channels = coupling.dims(right)[-2]
        if channels.free_leaves() and not left.made_of and (not right.made_of or channels in coupling.looked_up):
            sides = (_terms(side, coupling, trace.readers) for side in (left, right) if not side.made_of)
            if terms := next(filter(None, sides), None):
                gains.append(Gain(place, channels, terms))
    return gains


def constant_factors(trace: Trace) -> list[float]:
    """For each matrix product, what the model multiplies it by. In attention, that may depend on the heads' size."""
    factors = []
    for op in trace.matrix_products:
        total = float(op.arguments.get("alpha", 1))
        for value in op.inputs[-2:]:
            while value.producer is not None and (factor := _factor(value.producer)) is not None:
                total, value = total * factor, value.producer.inputs[0]
        while len(after := trace.readers[op.outputs[0]]) == 1 and (factor := _factor(after[0])) is not None:
            total, op = total * factor, after[0]
        factors.append(total)
    return factors


def _terms(value: Value, coupling: Coupling, readers: dict[Value, list[Op]]) -> list[Term]:
    """Empty if `value` is not in proportion to any, or if scaling them would reach something else too."""
    pieces: list[tuple[Extent, int]] = []
    operands: list[Value] = []
    is_picked = False
    while (op := value.producer) is not None and (is_picked or len(readers[value]) == 1):
        own, features = ([each for each in op.inputs if bool(each.made_of) == wanted] for wanted in (True, False))
        operands += own
        is_picked = bool(_PICKING.fullmatch(op.name))
        if is_picked:
            pieces.append(_piece(value, coupling))
        elif own and _SCALING.fullmatch(op.name):
            terms = [_stored(operand, pieces, coupling) for operand in operands]
            return [term for term in terms if term] if all(terms) else []
        elif _factor(op) is None and not (op.name == "add" and own):
            break
        value = features[0]
    return []


def _stored(value: Value, pieces: list[tuple[Extent, int]], coupling: Coupling) -> Term | None:
    pieces, offset = list(pieces), 0.0
    while (op := value.producer) is not None:
        if _PICKING.fullmatch(op.name):
            pieces.append(_piece(value, coupling))
        elif op.name == "add" and isinstance(op.arguments["other"], int | float):
            offset += op.arguments["other"]
        elif not _PASSING.fullmatch(op.name):
            return None
        value = op.inputs[0]
    return Term(value.name, tuple(pieces), offset) if value.name else None


def _piece(value: Value, coupling: Coupling) -> tuple[Extent, int]:
    op = value.producer
    assert op is not None
    among = coupling.pieces.get(op) or coupling.dims(op.inputs[0])[op.arguments["dim"]]
    return among.resolved(), op.arguments["index"] % among.size if op.name == "select" else op.outputs.index(value)


def _factor(op: Op) -> float | None:
    """What the operator multiplies by, if it does nothing else to the values."""
    if op.name not in ("mul", "div"):
        return 1.0 if _PASSING.fullmatch(op.name) else None
    other = op.arguments["other"]
    if isinstance(other, Value) and other.producer is not None and other.producer.name == "full":
        other = other.producer.arguments["fill_value"]
    if not isinstance(other, int | float) or not other:
        return None
    return other if op.name == "mul" else 1 / other
