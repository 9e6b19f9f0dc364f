"""Finds a model's runs of repeated blocks: the parts that depth growth may leave out."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from runner.sparse.structure.architecture import AbsentBlock, is_within, tied_names
from runner.sparse.structure.trace import LAYERS, Inputs, Op, Trace, Value, record, scratch_copy

# Behind one of these, a branch that is exactly zero would get no gradient.
_CLOSED_AT_ZERO = ("relu", "hardtanh", "threshold", "clamp", "clamp_min")
_NEARLY_ZERO = 1e-6
_REARRANGING = ("t", "transpose", "permute", "view", "_unsafe_view", "unsqueeze", "expand", "clone", "_to_copy")


@dataclass(frozen=True)
class Block:
    modules: tuple[str, ...]  # several in a flat Sequential, such as a convolution, its norm and its activation
    placeholder: str = "input"  # what is returned in its place while it is absent
    zero_init: dict[str, float] = field(default_factory=dict)  # factors on parameters that close its residual branches

    def ops(self, trace: Trace) -> list[Op]:
        marks = [event.ops_before for event in trace.events if event.module in self.modules]
        return trace.ops[marks[0] : marks[-1]]

    def holds(self, name: str) -> bool:
        return is_within(name, self.modules)

    def counterpart(self, name: str, other: "Block") -> str:
        """The name that a tensor of this block has in another of its run."""
        pairs = zip(self.modules, other.modules, strict=False)
        return next((theirs + name.removeprefix(own) for own, theirs in pairs if name.startswith(f"{own}.")), name)


@dataclass(frozen=True)
class _Call:
    input: Value
    output: Value
    ops: range


def repeated_blocks(model: nn.Module, inputs: Inputs, trace: Trace, keep_stem: bool = True) -> list[list[Block]]:
    """Runs of two or more. A run's first block may change the shape, and is never left out."""
    finder = _BlockFinder(model, trace)
    runs = [run for run in finder.runs("") if not (keep_stem and finder.is_stem(run))]
    if _works_without(runs, model, inputs, trace):
        return runs
    return [run for run in runs if _works_without([run], model, inputs, trace)]


def absent_modules(blocks: list[Block]) -> dict[str, str]:
    return {name: block.placeholder for block in blocks for name in block.modules}


def _works_without(runs: list[list[Block]], model: nn.Module, inputs: Inputs, trace: Trace) -> bool:
    shallow = scratch_copy(model, {"absent": absent_modules([block for run in runs for block in run[1:]])})
    in_eval, in_training = (record(shallow, inputs, training=mode, operators=False) for mode in (False, True))
    shapes = [[value.shape for value in each.events[-1].values] for each in (trace, in_eval)]
    return in_eval.error is None and in_training.error is None and shapes[0] == shapes[1]


class _BlockFinder:
    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self._model, self._ops = model, trace.ops
        self._parameters = {name for name, _ in model.named_parameters()}
        self._indispensable = [name for name, names in tied_names(model).items() if len(names) > 1]
        self._indispensable += [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        self._calls: dict[str, list[_Call | None]] = {}
        entries = []
        for event in trace.events:
            if event.entering:
                entries.append(event)
                continue
            entry = entries.pop()
            ops = range(entry.ops_before, event.ops_before)
            call = _Call(entry.values[0], event.values[0], ops) if entry.values and len(event.values) == 1 else None
            self._calls.setdefault(event.module, []).append(call)

    def runs(self, path: str) -> Iterator[list[Block]]:
        groups: list[list[tuple[str, ...]]] = []
        for unit in self._units(path):
            if groups and self._continues(groups[-1][-1], unit):
                groups[-1].append(unit)
            else:
                groups.append([unit])
        for first, *rest in groups:
            if rest:
                yield [Block(first), *map(self._block, rest)]
            else:
                yield from self.runs(first[0])

    def is_stem(self, run: list[Block]) -> bool:
        """Whether these are the plain convolutions that open a residual network."""
        first, last = self._call(run[0].modules), self._call(run[-1].modules)
        assert first is not None and last is not None
        layers = [op.name for op in self._ops[: first.ops.stop] if _is_layer(op)]
        return (
            layers == ["convolution"]
            and not any(block.zero_init for block in run)
            and any(_joins_branches(op) for op in self._ops[last.ops.stop :])
        )

    def _units(self, path: str) -> list[tuple[str, ...]]:
        """The children. In a Sequential, a bare layer takes the norms and activations after it along."""
        parent = self._model.get_submodule(path)
        units: list[tuple[str, ...]] = []
        after_layer = False
        for key, child in parent.named_children():
            if isinstance(child, AbsentBlock):  # an earlier cut removed it, and the run goes on behind it
                continue
            name = f"{path}.{key}" if path else key
            call = self._call((name,))
            if after_layer and not _has_weights(child) and call and call.input.shape == call.output.shape:
                units[-1] += (name,)
            else:
                units.append((name,))
                after_layer = isinstance(parent, nn.Sequential) and _has_weights(child) and not any(child.children())
        return units

    def _continues(self, previous: tuple[str, ...], unit: tuple[str, ...]) -> bool:
        before, call = self._call(previous), self._call(unit)
        return (
            before is not None
            and call is not None
            and self._kind(previous) == self._kind(unit)
            and _has_weights(self._model.get_submodule(unit[0]))
            and before.output.shape == call.input.shape == call.output.shape
            and _derives(call.input, before.output)  # parallel branches are not a run
            and not any(is_within(name, unit) for name in self._indispensable)
        )

    def _kind(self, unit: tuple[str, ...]) -> list[object]:
        modules = [self._model.get_submodule(name) for name in unit]
        inner = [child for module in modules if type(module) is nn.Sequential for child in module]
        # One conv-norm-activation class often serves as both the 1x1 and the depthwise layer of a block.
        opening = next(iter(modules[0]), None) if isinstance(modules[0], nn.Sequential) else modules[0]
        return [getattr(opening, "kernel_size", None), *(type(module) for module in (*modules, *inner))]

    def _call(self, unit: tuple[str, ...]) -> _Call | None:
        first, last = (self._calls.get(name, []) for name in (unit[0], unit[-1]))
        if len(first) != 1 or len(last) != 1 or first[0] is None or last[0] is None:
            return None
        return _Call(first[0].input, last[0].output, range(first[0].ops.start, last[0].ops.stop))

    def _block(self, unit: tuple[str, ...]) -> Block:
        call = self._call(unit)
        assert call is not None
        own = self._ops[call.ops.start : call.ops.stop]
        zero_init = {name: factor for op in own for name, factor in self._zero_init(op, call.input, unit).items()}
        if not zero_init:
            for op in self._ops[call.ops.stop :]:
                if op.name == "add" and (zero_init := self._zero_init(op, call.input, unit)):
                    return Block(unit, "zeros", zero_init)  # the parent adds the skip connection
        return Block(unit, "input", zero_init)

    def _zero_init(self, op: Op, entry: Value, unit: tuple[str, ...]) -> dict[str, float]:
        """If `op` adds a branch to the stream that entered the block: the parameters that end the branch."""
        if op.name != "add" or len(op.inputs) != 2:
            return {}
        # Under pre-normalisation the block's own input is the normalised stream.
        streams = [entry, *(entry.producer.inputs[:1] if entry.producer and "norm" in entry.producer.name else [])]
        branches = [value for value in op.inputs if not any(_derives(value, stream) for stream in streams)]
        return self._branch_ends(branches[0], streams, unit) if len(branches) == 1 else {}

    def _branch_ends(self, branch: Value, streams: list[Value], unit: tuple[str, ...]) -> dict[str, float]:
        step = branch.producer
        if step and _joins_branches(step):  # side by side, as attention and the MLP are in GPT-NeoX
            own = [value for value in step.inputs if not any(_derives(value, stream) for stream in streams)]
            return {name: end for value in own for name, end in self._branch_ends(value, streams, unit).items()}
        found: list[str] = []
        factor = 0.0
        while step is not None:
            factor = _NEARLY_ZERO if step.name in _CLOSED_AT_ZERO else factor
            names = [name for value in step.inputs for name in value.made_of if name in self._parameters]
            found += names
            if any(value.made_of and not _is_stored(value) for value in step.inputs):
                return dict.fromkeys(found, 1.0)  # normalising a weight of zeros would give NaN
            features = [value for value in step.inputs if not value.made_of]
            if (names and step.name != "add") or not features:
                break
            step = max(features, key=lambda value: sum(value.shape)).producer  # past a gate, to what it gates
        return dict.fromkeys(found, factor) if all(is_within(name, unit) for name in found) else {}


def _derives(value: Value, source: Value) -> bool:
    """Whether `value` comes from `source` with no layer in between."""
    waiting, seen = [value], set()
    while waiting:
        if (value := waiting.pop()) is source:
            return True
        op = value.producer
        if op is not None and op not in seen and not _is_layer(op):
            seen.add(op)
            waiting += op.inputs
    return False


def _is_stored(value: Value) -> bool:
    """Whether it is a saved tensor, at most rearranged or cast."""
    while value.producer is not None and value.producer.name in _REARRANGING:
        value = value.producer.inputs[0]
    return value.producer is None


def _joins_branches(op: Op) -> bool:
    features = [value for value in op.inputs if not value.made_of and value.producer is not None]
    return op.name == "add" and len(features) == 2 and features[0].shape == features[1].shape


def _is_layer(op: Op) -> bool:
    return op.name in LAYERS


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())
