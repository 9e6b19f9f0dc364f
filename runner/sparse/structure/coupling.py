"""Which channels are coupled: follows each dimension through the operators of a trace.

An operator without a rule here keeps whatever it touches whole, so an unknown one can only cost savings.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from runner.sparse.structure.extents import Extent, concatenation, fixed, product, regroup, tie
from runner.sparse.structure.trace import MATRIX_PRODUCTS, Op, Trace, Value

Dims = list[Extent]

# Element by element, though torch does not tag them all so in every release.
_ELEMENTWISE = re.compile(
    r"_to_copy|clone|detach|alias|copy|lift_fresh|\w+_like|fill|zero|uniform|normal|bernoulli|native_dropout|where"
    r"|masked_fill|add|sub|mul|div|floor|relu|gelu|silu|mish|elu|celu|leaky_relu|hardtanh|hardswish|hardsigmoid"
    r"|softplus|threshold|_prelu_kernel|log_sigmoid_forward"
)


class Attention(NamedTuple):
    scores: Op
    heads: Extent  # times the batch
    key_size: Extent
    value_size: Extent


class Coupling:
    def __init__(
        self, traces: list[Trace], constants: dict[str, str], grow_heads: bool = False, rigid: Collection[Op] = ()
    ) -> None:
        """`constants` are the saved tensors whose values must last, each with the reason.

        With `grow_heads`, attention whose heads cannot change in size changes their number. `rigid` adds to such
        attention, by the products that give its scores, and makes its input's width follow its heads.
        """
        self.saved: dict[str, Dims] = {}  # by state_dict name
        self.groups: dict[str, Extent] = {}  # of convolutions, by weight name
        self.summed: set[Extent] = set()  # the weights' own dimensions that a layer sums over: its inputs
        self.produced: list[tuple[str, Extent]] = []  # each layer's weight and output channels
        self.looked_up: set[Extent] = set()  # the embeddings' own dimensions
        self.pieces: dict[Op, Extent] = {}  # what each split divides by
        self.attention: list[Attention] = []
        self._head_counts: list[Extent] = []  # those that change in place of the heads' size
        self._last_product: Op | None = None
        self._mixed: list[Extent] = []
        self._projections: list[tuple[Extent, Extent]] = []
        self._dims: dict[Value, Dims] = {}
        for trace in traces:
            for op in trace.ops:
                self._follow(op)
            for output in trace.events[-1].values:
                self._keep_whole(self.dims(output), "")
        for name, because in constants.items():
            self._keep_whole(self.saved.get(name, []), because)
        for attention in self.attention if grow_heads else ():
            if attention.scores in rigid or not attention.key_size.free_leaves():
                self._count_heads(attention, is_rigid=attention.scores in rigid)
        self._settle_heads()

    def dims(self, value: Value) -> Dims:
        if value.name is not None:
            return self.saved.setdefault(value.name, [Extent(size) for size in value.shape])
        if value not in self._dims:  # an input, or a tensor that the model holds but does not save
            self._dims[value] = [fixed(size, "it meets a tensor of fixed size") for size in value.shape]
        return self._dims[value]

    def shrinkable(self) -> set[Extent]:
        return {leaf for _, channels in self.produced for leaf in channels.free_leaves()}

    def head_counts(self) -> set[Extent]:
        return {leaf for count in self._head_counts for leaf in count.leaves()}

    def mixed(self) -> set[Extent]:
        """The leaves whose units affect each other with no weight in between, as under LayerNorm."""
        return {leaf for extent in self._mixed for leaf in extent.leaves()}

    def _follow(self, op: Op) -> None:
        rule = next((rule for pattern, rule in _RULES if re.fullmatch(pattern, op.name)), None)
        if rule is None and (op.is_pointwise or _ELEMENTWISE.fullmatch(op.name)):
            rule = Coupling._elementwise
        has_elements = all(0 not in value.shape for value in op.outputs[:1])
        dims = rule(self, op) if rule and op.outputs and has_elements else None
        because = f"the trace cannot follow channels through {op.name}"
        if dims is None:
            for value in op.inputs:
                self._keep_whole(self.dims(value), because)
        for output in op.outputs:
            fits = dims is not None and tuple(dim.size for dim in dims) == output.shape
            self._dims[output] = dims if dims is not None and fits else [fixed(n, because) for n in output.shape]

    def _count_heads(self, attention: Attention, is_rigid: bool) -> None:
        """Query heads that share a key head stay together, unless there is only one such group."""
        if not (counts := attention.heads.free_leaves()):
            return
        self._keep_whole([attention.key_size, attention.value_size, *counts[1:]], "")
        self._head_counts.append(counts[0])
        for inputs, outputs in self._projections if is_rigid else ():
            factors = outputs.factors()
            heads = product(factors[factors.index(counts[0]) :] if counts[0] in factors else [])
            if heads.size == inputs.size:
                tie(inputs, heads)

    def _settle_heads(self) -> None:
        """Attention keeps its heads and narrows each. Its code takes their total width to be its input's."""
        for inputs, outputs in self._projections:
            heads = outputs.factors()[-2:]
            if len(heads) == 2 and product(heads).size == inputs.size and all(part.free_leaves() for part in heads):
                tie(inputs, product(heads))
        for _, channels in self.produced:
            self._keep_whole([factor for factor in channels.factors() if factor.free_leaves()][:-1], "")

    @staticmethod
    def _keep_whole(dims: Dims, because: str) -> None:
        for dim in dims:
            dim.keep_whole(because)

    def _input_dims(self, op: Op) -> Dims:
        return list(self.dims(op.inputs[0]))

    def _broadcast(self, operands: list[Dims], shape: tuple[int, ...]) -> Dims:
        result = []
        for back in range(len(shape), 0, -1):
            meeting = [dims[-back] for dims in operands if len(dims) >= back and dims[-back].size != 1]
            for dim in meeting[1:]:
                tie(meeting[0], dim)
            result.append(meeting[0] if meeting else Extent(shape[-back]))
        return result

    def _elementwise(self, op: Op) -> Dims:
        return self._broadcast([self.dims(value) for value in op.inputs], op.outputs[0].shape)

    def _created(self, op: Op) -> Dims:
        """Its size is usually read from another tensor; the trial run finds out where it is not."""
        return [Extent(size) for size in op.outputs[0].shape]

    def _reshape(self, op: Op) -> Dims | None:
        is_strided = op.name == "as_strided" and op.inputs[0].shape != op.outputs[0].shape
        return None if is_strided or "dtype" in op.arguments else regroup(self._input_dims(op), op.outputs[0].shape)

    def _permute(self, op: Op) -> Dims:
        dims = self._input_dims(op)
        if op.name == "permute":
            return [dims[index] for index in op.arguments["dims"]]
        if len(dims) > 1:
            one, other = op.arguments.get("dim0", 0), op.arguments.get("dim1", 1)
            dims[one], dims[other] = dims[other], dims[one]
        return dims

    def _repeat(self, op: Op) -> Dims:
        dims, repeats = self._input_dims(op), op.arguments["repeats"]
        dims = [fixed(1)] * (len(repeats) - len(dims)) + dims
        return [product([fixed(count), dim]) for count, dim in zip(repeats, dims, strict=True)]

    def _rearranged(self, op: Op, axes: list[int]) -> Dims:
        """The operator treats positions along `axes` differently, and leaves the other dimensions alone."""
        dims, because = self._input_dims(op), f"{op.name} depends on the position of its channels"
        for axis in axes:
            dims[axis].keep_whole(because)
            dims[axis] = fixed(op.outputs[0].shape[axis], because)
        return dims

    def _spatial(self, op: Op) -> Dims:
        found = re.search(r"(\d)d", op.name)
        return self._rearranged(op, list(range(-int(found[1]) if found else -2, 0)))

    def _pad(self, op: Op) -> Dims:
        return self._rearranged(op, [-1 - index // 2 for index, amount in enumerate(op.arguments["pad"]) if amount])

    def _slice(self, op: Op) -> Dims:
        return self._rearranged(op, [op.arguments["dim"]] * (op.inputs[0].shape != op.outputs[0].shape))

    def _roll(self, op: Op) -> Dims | None:
        return self._rearranged(op, op.arguments["dims"]) if op.arguments["dims"] else None

    def _select(self, op: Op) -> Dims:
        dims = self._input_dims(op)
        dims.pop(op.arguments["dim"]).keep_whole("single channels of it are picked out")
        return dims

    def _split(self, op: Op) -> Dims | None:
        if len({output.shape for output in op.outputs}) > 1:
            return None
        dims, axis = self._input_dims(op), op.arguments["dim"]
        pieces, dims[axis] = regroup([dims[axis]], [len(op.outputs), op.outputs[0].shape[axis]])
        pieces.keep_whole("it is split into single channels")
        self.pieces[op] = pieces
        return dims

    def _join(self, op: Op) -> Dims:
        operands = [list(self.dims(value)) for value in op.inputs if 0 not in value.shape]
        shape = list(op.outputs[0].shape)
        axis = op.arguments["dim"] % len(shape)
        joined = concatenation([dims.pop(axis) for dims in operands]) if op.name == "cat" else fixed(shape[axis])
        del shape[axis]
        others = self._broadcast(operands, tuple(shape))
        return [*others[:axis], joined, *others[axis:]]

    def _lookup(self, op: Op) -> Dims | None:
        indices = op.arguments["indices"]
        if len(op.inputs) != 2 or (isinstance(indices, list) and len(indices) != 1):
            return None
        rows, *rest = self._input_dims(op)
        rows.keep_whole("single channels of it are picked out")
        if op.name == "embedding" and op.inputs[0].made_of:
            self.produced.append((op.inputs[0].made_of[0], rest[0]))
            self.looked_up.add(rest[0])
        return [*self.dims(op.inputs[1]), *rest]

    def _reduce(self, op: Op) -> Dims | None:
        dims, axes = self._input_dims(op), op.arguments.get("dim")
        if not dims or len(op.inputs) > 1:
            return self._elementwise(op)
        axes = {axis % len(dims) for axis in ([axes] if isinstance(axes, int) else axes or range(len(dims)))}
        self._mixed += [dims[axis] for axis in axes]
        if "softmax" in op.name:
            return dims
        if op.arguments.get("keepdim"):
            return [fixed(1) if axis in axes else dim for axis, dim in enumerate(dims)]
        return [dim for axis, dim in enumerate(dims) if axis not in axes]

    def _channel_norm(self, op: Op) -> Dims:
        dims = self._input_dims(op)
        for value in op.inputs[1:]:
            tie(dims[1], self.dims(value)[0])
        if "group" in op.arguments:
            groups, members = regroup([dims[1]], [op.arguments["group"], dims[1].size // op.arguments["group"]])
            groups.keep_whole("GroupNorm has a group for each of its channels")
            self._mixed.append(members)
        return dims

    def _layer_norm(self, op: Op) -> Dims:
        dims = self._elementwise(op)
        self._mixed += dims[-len(op.arguments["normalized_shape"]) :]
        return dims

    def _convolution(self, op: Op) -> Dims | None:
        weight, count = op.arguments["weight"], op.arguments["groups"]
        batch, channels, *spatial = self._input_dims(op)
        outputs, inputs, *kernel = self.dims(weight)
        if op.arguments["transposed"]:
            if count > 1:
                return None
            outputs, inputs = inputs, outputs
        self._keep_whole([*spatial, *kernel], "a convolution slides along it")
        groups = Extent(count)
        if count > 1:
            groups, members = regroup([outputs], [count, outputs.size // count])
            # Either fewer groups or narrower ones, whichever has more to give.
            self._keep_whole([groups] if count < inputs.size else [members, inputs], "")
        tie(channels, product([groups, inputs]))
        if op.arguments["bias"] is not None:
            tie(outputs, self.dims(op.arguments["bias"])[0])
        if weight.made_of:
            self.groups[weight.made_of[0]] = groups
        self._note_layer(weight, inputs, outputs)
        return [batch, outputs, *(fixed(size, "it meets the image's size") for size in op.outputs[0].shape[2:])]

    def _matrix_product(self, op: Op) -> Dims:
        *bias, left, right = op.inputs
        (*left_batch, rows, inner), (*right_batch, other_inner, columns) = self.dims(left), self.dims(right)
        tie(inner, other_inner)
        if right.made_of:
            self._note_layer(right, other_inner, columns)
            self._projections.append((other_inner, columns))
        else:
            self._note_layer(left, inner, rows)
        if not left.made_of and not right.made_of:
            scores, self._last_product = self._last_product, op
            if scores is not None and scores.outputs[0].shape == left.shape:
                *heads, _, key_size = self.dims(scores.inputs[-2])
                self.attention.append(Attention(scores, product(heads), key_size, columns))
                self._last_product = None
        operands = [[*left_batch, rows, columns], [*right_batch, rows, columns], *map(self.dims, bias)]
        return self._broadcast(operands, op.outputs[0].shape)

    def _note_layer(self, weight: Value, inputs: Extent, outputs: Extent) -> None:
        if weight.made_of:
            self.summed.add(inputs)
            self.produced.append((weight.made_of[0], outputs))
        else:
            self._mixed.append(inputs)


_RULES: list[tuple[str, Callable[[Coupling, Op], Dims | None]]] = [
    ("convolution", Coupling._convolution),
    ("|".join(MATRIX_PRODUCTS), Coupling._matrix_product),
    (r"\w*(batch|group)_norm\w*", Coupling._channel_norm),
    (r"\w*(layer|rms)_norm", Coupling._layer_norm),
    ("view|_unsafe_view|_reshape_alias|squeeze|unsqueeze|as_strided", Coupling._reshape),
    ("permute|transpose|t", Coupling._permute),
    ("expand", Coupling._elementwise),
    ("repeat", Coupling._repeat),
    (r"\w*(pool|upsample|ion_pad)\w*", Coupling._spatial),
    ("constant_pad_nd", Coupling._pad),
    ("slice", Coupling._slice),
    ("roll|flip", Coupling._roll),
    ("select|unbind", Coupling._select),
    ("split|split_with_sizes|unsafe_split", Coupling._split),
    ("cat|stack", Coupling._join),
    ("index|embedding", Coupling._lookup),
    (r"mean|sum|amax|amin|max|min|var|std|var_mean|std_mean|linalg_vector_norm|\w*softmax", Coupling._reduce),
    ("(new_)?(empty|zeros|ones|full)|randn?", Coupling._created),
]
