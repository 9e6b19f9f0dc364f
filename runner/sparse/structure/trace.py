"""Records what a real forward pass does, operator by operator.

Watching the dispatcher works for any model that runs. torch.fx stops at control flow and at shape arithmetic,
torch.export fixes the very sizes that are to change, and Torch-Pruning's graph does not follow reshapes.
"""

import copy
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.errors import UserError, first_line
from runner.sparse.structure.architecture import apply_architecture, saved_tensors
from runner.utils.torch_private import TorchDispatchMode, tree_leaves, tree_map_only

MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
LAYERS = ("convolution", *MATRIX_PRODUCTS)
Wait = Callable[[], object] | None


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, function, (self.args, self.kwargs)))


@dataclass(eq=False)
class Value:
    """A tensor at one moment: an in-place operator makes a new value."""

    shape: tuple[int, ...]
    producer: "Op | None" = None
    name: str | None = None  # in the state_dict
    made_of: tuple[str, ...] = ()  # the saved tensors it is computed from, if it depends on nothing else


@dataclass(eq=False)
class Op:
    name: str  # without the underscore of an in-place variant
    arguments: dict[str, Any]  # by their names in the operator's schema
    inputs: list[Value]
    is_pointwise: bool
    outputs: list[Value] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class Event:
    """A module being entered with `values`, or left with them."""

    module: str
    entering: bool
    values: list[Value]
    ops_before: int


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    error: Exception | None = None

    @property
    def matrix_products(self) -> list[Op]:
        return [op for op in self.ops if op.name in MATRIX_PRODUCTS]

    @cached_property
    def readers(self) -> dict[Value, list[Op]]:
        readers = defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                readers[value].append(op)
        return readers


def scratch_copy(model: nn.Module, architecture: dict[str, Any] | None = None) -> nn.Module:
    """A copy to run freely, in that shape. It shares the parameters, which a forward pass leaves alone."""
    copied = copy_of(model, list(model.parameters()))
    apply_architecture(copied, architecture or {})
    return copied


def copy_of(model: nn.Module, shared: list[Any], replaced: dict[int, Any] | None = None) -> nn.Module:
    """`replaced` gives what the copy holds in an object's place, by that object's id."""
    # deepcopy refuses tensors that are part of a graph, such as an activation that a model has kept.
    held = (leaf for module in model.modules() for leaf in tree_leaves(vars(module)) if isinstance(leaf, Tensor))
    detached = {id(tensor): tensor.detach() for tensor in held if not tensor.is_leaf}
    return copy.deepcopy(model, detached | {id(item): item for item in shared} | (replaced or {}))


def record_both_modes(model: nn.Module, inputs: Inputs) -> list[Trace]:
    """In evaluation mode and in training mode. Raises UserError where the model fails."""
    traces = [record(model, inputs, training=training) for training in (False, True)]
    for mode, trace in zip(("evaluation", "training"), traces, strict=True):
        if trace.error is not None:
            cause = first_line(trace.error)
            raise UserError(f"The model fails on its input in {mode} mode, at full size: {cause}.") from trace.error
        if not trace.events[-1].values:
            raise UserError(
                "The model's output holds no tensor. Return tensors, alone or in a tuple, dict or dataclass."
            )
    return traces


def record(
    model: nn.Module,
    inputs: Inputs,
    *,
    training: bool,
    operators: bool = True,
    wait: Wait = None,
) -> Trace:
    """Changes `model`'s mode and statistics. A forward pass that raises ends the trace, with its error.

    On a card, an operator's time counts only with a `wait` for its end.
    """
    recorder = _Recorder(model, wait)
    with ExitStack() as stack:
        stack.enter_context(_plain_kernels(next(model.parameters()).device))
        for name, module in model.train(training).named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(recorder.enter, name), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(partial(recorder.leave, name)))
        inputs = inputs.map(Tensor.clone)
        if operators:
            stack.enter_context(recorder)
        try:
            model(*inputs.args, **inputs.kwargs)
        except Exception as error:
            recorder.trace.error = error
    return recorder.trace


def outputs_of(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Puts `model` in evaluation mode, and gives the real numbers that it returns."""
    inputs = inputs.map(Tensor.clone)
    with _plain_kernels(next(model.parameters()).device):
        outputs = model.eval()(*inputs.args, **inputs.kwargs)
    return [tensor for tensor in _tensors_in(outputs) if tensor.is_floating_point()]


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors_in([getattr(leaf, item.name) for item in fields(leaf)])


@contextmanager
def _plain_kernels(device: torch.device) -> Iterator[None]:
    """No fused attention and no cached casts, which hide what they read; and no effect on the run's randomness."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        cards = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(cards, device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        torch.set_autocast_cache_enabled(False)
        torch.default_generator.manual_seed(0)
        random.seed(0)
        yield


# MPS and the NPU have kernels of their own for these. The rules know the parts that the CPU makes of them.
_KEPT_WHOLE_ON_CARDS = (torch.ops.aten.linear.default, torch.ops.aten.matmul.default)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, wait: Wait) -> None:
        super().__init__()
        self.trace, self._wait = Trace(), wait
        # Each tensor is kept, so that no other can take its id.
        self._known: dict[int, tuple[Tensor, Value]] = {}
        for name, tensor in saved_tensors(model):
            self._known.setdefault(id(tensor), (tensor, Value(tuple(tensor.shape), name=name, made_of=(name,))))

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.trace.events.append(Event(name, True, self._values((args, kwargs)), len(self.trace.ops)))

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self.trace.events.append(Event(name, False, self._values(output), len(self.trace.ops)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KEPT_WHOLE_ON_CARDS:
            with self:
                return func.decompose(*args, **(kwargs or {}))
        schema = func._schema.arguments
        given = {item.name: item.default_value for item in schema}
        given |= dict(zip((item.name for item in schema), args, strict=False)) | (kwargs or {})
        name = func.overloadpacket.__name__.rstrip("_")
        arguments = tree_map_only(Tensor, self._value, given)
        op = Op(name, arguments, self._values(given), torch.Tag.pointwise in func.tags)
        start = perf_counter()
        result = func(*args, **(kwargs or {}))
        if self._wait:
            self._wait()
        op.seconds = perf_counter() - start
        made_of = tuple(dict.fromkeys(source for value in op.inputs for source in value.made_of))
        if not all(value.made_of or not value.shape for value in op.inputs):
            made_of = ()
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                op.outputs.append(Value(tuple(tensor.shape), op, made_of=made_of))
                self._known[id(tensor)] = tensor, op.outputs[-1]
        self.trace.ops.append(op)
        return result

    def _value(self, tensor: Tensor) -> Value:
        known = self._known.get(id(tensor))
        if known is None or known[1].shape != tensor.shape:
            known = self._known[id(tensor)] = tensor, Value(tuple(tensor.shape))
        return known[1]

    def _values(self, tree: Any) -> list[Value]:
        return list(map(self._value, _tensors_in(tree)))
