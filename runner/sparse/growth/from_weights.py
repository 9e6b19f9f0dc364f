"""Takes a smaller model's trained weights as the stage before a run's first."""

import bisect
import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from torch import nn

from runner.errors import UserError, first_line
from runner.sparse.growth.plan import AnySize, FoundSize, GrowthPlan, Size
from runner.sparse.stages import ModelState, Tensors
from runner.sparse.structure.architecture import STATE_KEY
from runner.sparse.structure.blocks import Block
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.trace import scratch_copy
from runner.weights.fit import differs_in_outputs, head_of, load_weights, under_names_of

log = logging.getLogger(__name__)

Shapes = Mapping[str, Sequence[int]]
_MOST_NUMBERINGS = 10_000
_OTHER_KIND = "To grow in both width and depth, use sparse=compound."


def load_smaller(plan: GrowthPlan, model: nn.Module, name: str, tensors: Tensors, first: Size) -> ModelState:
    """`model` is whole and newly initialised. It gives a new head, if the file needs one."""
    own = model.state_dict()
    tensors = _without_common_prefix(_without_markers(tensors, own), own)
    tensors = under_names_of(model, _renumbered(tensors, model, plan.runs))
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    size = size_of(plan, shapes)
    if fault := _first_difference(plan, model, shapes, size):
        attention = plan.widths.coupling.attention if plan.widths else []
        cure = "Choose a larger model of their family, for the same kind of input."
        if any(each.key_size.free_leaves() for each in attention):
            cure += " If they have fewer attention heads, add sparse.keep_head_size=true."
        raise UserError(f"The weights are no smaller form of {name}: {fault} {cure}")
    if not (architecture := plan.architecture(size)):
        raise UserError(
            f"The weights are already the size of {name}, and a smaller first stage would discard most of "
            "what they have learnt. Train them with sparse=none, resolution, channels or prune. Or give them as "
            "weights= to a larger model, or use resume= to go on with a growth run."
        )
    small = plan.model_at(plan.shrink(own, size), size)
    load_weights(small, tensors, replace_head=True)
    weights = dict(small.state_dict())
    _require_room(weights, _shapes_at(plan, model, first))
    try:
        plan.outputs(weights, size)
    except Exception as error:
        cause = first_line(error)
        raise UserError(
            f"The code of {name} fails at the size of the weights: {cause}. Choose a model of their family."
        ) from error
    _say_what_tensors_cannot_show(plan, small, size)
    return ModelState(weights, architecture=architecture)


def _shapes_at(plan: GrowthPlan, model: nn.Module, size: AnySize) -> Shapes:
    return {name: tensor.shape for name, tensor in scratch_copy(model, plan.architecture(size)).state_dict().items()}


def _require_room(weights: Tensors, room: Shapes) -> None:
    for name, tensor in weights.items():
        if name not in room or any(theirs > ours for theirs, ours in zip(tensor.shape, room[name], strict=True)):
            raise UserError(
                f"The run's first stage is smaller than the weights, at {name}. The lists in sparse are of the stages "
                "that follow the file: leave them out, or start sparse.widths and sparse.depths higher."
            )


def _say_what_tensors_cannot_show(plan: GrowthPlan, small: nn.Module, size: FoundSize) -> None:
    if plan.widths is None or not size.width:
        return
    if any(leaf in size.width for each in plan.widths.coupling.attention for leaf in each.key_size.leaves()):
        log.warning(
            "The weights are taken to have as many attention heads as the model, each narrower. If they have fewer "
            "heads of the same size, as ViT-Tiny has against ViT-Small, add sparse.keep_head_size=true."
        )
    if any(isinstance(module, nn.GroupNorm) and module.num_groups > 1 for module in small.modules()):
        log.warning(
            "The weights are taken to have as many groups in each GroupNorm as the model. If they had others, the "
            "first score will be below their own."
        )


def _first_difference(plan: GrowthPlan, model: nn.Module, shapes: Shapes, size: FoundSize) -> str | None:
    """Between the file's tensors and the model's at `size`."""
    own, wanted, head = model.state_dict(), _shapes_at(plan, model, size), head_of(model)
    optional = [] if any(name in shapes for name in head) else head
    faults = {
        name: _mismatch(plan, name, shapes[name], shape, own[name].shape) if name in shapes else _missing(plan, name)
        for name, shape in wanted.items()
        if shapes.get(name) != shape
        if name in shapes or not (name in optional or name.endswith("num_batches_tracked"))
    }
    # A layer that fed another would show in that one's inputs too. So these are a classifier, which can be replaced.
    if all(name in shapes and differs_in_outputs(model, name, shapes[name], wanted[name]) for name in faults):
        faults = {}
    faults |= {name: f"the file has {name}, which the model lacks." for name in shapes if name not in wanted}
    return next(iter(faults.values()), None)


def size_of(plan: GrowthPlan, shapes: Shapes) -> FoundSize:
    """The size that comes nearest to having these tensors."""
    depth = {}
    for first, *rest in plan.runs:
        depth[first.modules] = 1 + len(list(itertools.takewhile(lambda block: any(map(block.holds, shapes)), rest)))
    return FoundSize(_channels(plan, shapes) if plan.widths else {}, depth)


def _channels(plan: GrowthPlan, shapes: Shapes) -> dict[Extent, int]:
    """Each set of channels is read from the first dimension in which it is the only one unknown."""
    assert plan.widths is not None
    shrinkable, found = plan.widths.coupling.shrinkable(), dict[Extent, int]()
    clues = [
        (dim, size)
        for name, dims in plan.widths.dims.items()
        if len(shapes.get(name, ())) == len(dims)
        for dim, size in zip(dims, shapes.get(name, ()), strict=True)
    ]
    for takes_several in (False, True):  # sets that only ever occur joined are taken to have shrunk alike
        for dim, size in clues:
            unknown = shrinkable.intersection(dim.leaves()) - found.keys()
            if len(unknown) == 1 or (unknown and takes_several):
                found |= _solved(dim, size, unknown, found)
    return {leaf: size for leaf, size in found.items() if size < leaf.size}


def _solved(dim: Extent, size: int, unknown: set[Extent], known: dict[Extent, int]) -> dict[Extent, int]:
    most = max(leaf.size for leaf in unknown)

    def guess(count: int) -> dict[Extent, int]:
        return {leaf: math.ceil(leaf.size * count / most) for leaf in unknown}

    def total(count: int) -> int:
        sizes = known | guess(count)
        return dim.size_with(lambda leaf: sizes.get(leaf, leaf.size))

    return guess(1 + bisect.bisect_left(range(1, most), size, key=total))


def _mismatch(plan: GrowthPlan, name: str, found: Sequence[int], wanted: Sequence[int], whole: Sequence[int]) -> str:
    text = f"{name} is {list(found)} in the file and {list(whole)} in the model"
    if len(found) != len(whole) or any(theirs > ours for theirs, ours in zip(found, whole, strict=True)):
        return f"{text}."
    if plan.widths is None:
        return f"{text}, and this run grows only in depth. {_OTHER_KIND}"
    axis = next(axis for axis, size in enumerate(found) if size != wanted[axis])
    leaves = list(plan.widths.dims[name][axis].leaves()) if name in plan.widths.dims else []
    if plan.widths.coupling.shrinkable().intersection(leaves):
        return f"{text}, where the file's other layers call for {list(wanted)}."
    reason = next((f": {leaf.whole_because}" for leaf in leaves if leaf.whole_because), "")
    return f"{text}, and its dimension {axis} cannot grow{reason}."


def _missing(plan: GrowthPlan, name: str) -> str:
    if plan.in_depth:
        return f"the file lacks {name}, which is not in a whole block that ends a run of repeated ones."
    return f"the file lacks {name}, and this run grows only in width. {_OTHER_KIND}"


def _without_markers(tensors: Tensors, own: Tensors) -> Tensors:
    """A wrapper adds its state to a stage's file, and an empty tensor for an absent block."""
    empty = tuple(name for name, tensor in own.items() if not tensor.numel())
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name.rpartition(".")[2] != STATE_KEY and (tensor.numel() or name.endswith(empty))
    }


def _without_common_prefix(tensors: Tensors, own: Tensors) -> Tensors:
    """Until they are renumbered, names cannot be matched one by one."""
    children = {name.partition(".")[0] for name in own}
    while len(firsts := {name.rpartition(".")[0].partition(".")[0] for name in tensors}) == 1:
        if firsts <= {"", *children}:
            break
        tensors = {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
    return tensors


def _renumbered(tensors: Tensors, model: nn.Module, runs: list[list[Block]]) -> Tensors:
    """In a Sequential with fewer blocks, whatever follows them has a lower number than in the model."""
    by_parent: dict[str, list[list[Block]]] = {}
    for run in runs:
        path, dot, key = run[0].modules[0].rpartition(".")
        if key.isdigit():
            by_parent.setdefault(path + dot, []).append(run)
    for prefix in sorted(by_parent, key=len):
        children = {key: child.state_dict() for key, child in model.get_submodule(prefix[:-1]).named_children()}
        inside = {name: name.removeprefix(prefix).partition(".") for name in tensors if name.startswith(prefix)}
        theirs: dict[str, set[str]] = {}
        for key, _, rest in inside.values():
            theirs.setdefault(key, set()).add(rest)
        numberings = _numberings(list(children), by_parent[prefix], theirs)
        renamings = (
            {name: f"{prefix}{keys[key]}.{rest}" for name, (key, _, rest) in inside.items()}
            for keys in itertools.islice(numberings, _MOST_NUMBERINGS)
            if _agree(keys, theirs, children)
        )
        names = min(renamings, key=partial(_shape_distance, tensors, model.state_dict()), default={})
        tensors = {names.get(name, name): tensor for name, tensor in tensors.items()}
    return tensors


def _shape_distance(tensors: Tensors, own: Tensors, names: dict[str, str]) -> tuple[int, int]:
    """Between numberings that fit by name: how many dimensions are too large, and how many ratios there are."""
    pairs = (zip(tensors[theirs].shape, own[ours].shape, strict=False) for theirs, ours in names.items())
    ratios = [theirs / ours for pair in pairs for theirs, ours in pair]
    return sum(ratio > 1 for ratio in ratios), len(set(ratios))


def _numberings(keys: list[str], runs: list[list[Block]], theirs: Collection[str]) -> Iterator[dict[str, str]]:
    """For each choice of blocks to leave out: the model's key for each of the file's, with gaps and without."""
    # A cut may have removed a block from the middle of a run. The later ones then move up.
    moved: dict[str, str] = {}
    for run in runs:
        own = [[name.rpartition(".")[2] for name in block.modules] for block in run]
        present_first = sorted(own, key=lambda block: not any(key in theirs for key in block))
        moved |= dict(zip(itertools.chain(*own), itertools.chain(*present_first), strict=True))
    for counts in itertools.product(*(range(len(run), 0, -1) for run in runs)):
        blocks = (block for run, count in zip(runs, counts, strict=True) for block in run[count:])
        absent = {name.rpartition(".")[2] for block in blocks for name in block.modules}
        kept = [key for key in keys if key not in absent]
        yield {moved.get(key, key): key for key in kept}
        yield {str(number): key for number, key in enumerate(kept)}


def _agree(keys: dict[str, str], theirs: dict[str, set[str]], children: Mapping[str, Collection[str]]) -> bool:
    """A child may have fewer tensors in the file, as when it holds blocks of its own."""
    filled = {key for key, own in keys.items() if children[own]}
    return filled == theirs.keys() and all(names <= set(children[keys[key]]) for key, names in theirs.items())
