"""Takes a smaller model's trained weights as the stage before a run's first."""

import logging

from torch import nn

from runner.errors import UserError, first_line
from runner.sparse.growth.plan import FoundSize, GrowthPlan, Size
from runner.sparse.growth.recognition import recognise
from runner.sparse.stages import ModelState, Tensors
from runner.weights.fit import load_weights

log = logging.getLogger(__name__)


def adopted(plan: GrowthPlan, model: nn.Module, tensors: Tensors, first: Size) -> ModelState:
    """`model` is whole and newly initialised. It gives a new head, if the file needs one."""
    size, tensors = recognise(plan, model, tensors)
    if not (architecture := plan.architecture(size)):
        raise UserError(
            f"The weights are already the size of {plan.model_name}, and a smaller first stage would discard most of "
            "what they have learnt. Train them with sparse=none, resolution, channels or prune. Or give them as "
            "weights= to a larger model, or use resume= to go on with a growth run."
        )
    small = plan.holding(plan.shrink(model.state_dict(), size), size)
    load_weights(small, tensors, replace_head=True)
    weights = dict(small.state_dict())
    _require_room(plan, weights, first)
    _require_that_it_runs(plan, weights, size)
    _say_what_tensors_cannot_show(plan, small, size)
    return ModelState(weights, architecture=architecture)


def _require_room(plan: GrowthPlan, weights: Tensors, first: Size) -> None:
    architecture = plan.architecture(first)
    absent = tuple(f"{name}." for name in architecture.get("absent", ()))
    for name, tensor in weights.items():
        shape = architecture.get("shapes", {}).get(name, tensor.shape)
        if name.startswith(absent) or any(theirs > ours for theirs, ours in zip(tensor.shape, shape, strict=True)):
            raise UserError(
                f"The run's first stage is smaller than the weights, at {name}. The lists in sparse are of the stages "
                "that follow the file: leave them out, or start sparse.widths and sparse.depths higher."
            )


def _require_that_it_runs(plan: GrowthPlan, weights: Tensors, size: FoundSize) -> None:
    try:
        plan.outputs(weights, size)
    except Exception as error:
        cause = first_line(error)
        raise UserError(
            f"The code of {plan.model_name} fails at the size of the weights: {cause}. Choose a model of their family."
        ) from error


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
