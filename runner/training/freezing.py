"""`freeze`: the parts of a model that stay as they are."""

import itertools
import logging
from collections.abc import Sequence

from torch import nn

from runner.errors import UserError
from runner.sparse.stages import Stage, Tensors
from runner.training.components import Components
from runner.utils.patterns import is_frozen, require_matches
from runner.utils.torch_private import RunningNorm

log = logging.getLogger(__name__)


def check_patterns(model: nn.Module, patterns: Sequence[str]) -> None:
    require_matches("freeze", (it.removeprefix("!") for it in patterns), list(model.state_dict()), "parameter")
    if patterns and all(it.startswith("!") for it in patterns):
        raise UserError("""freeze has only exceptions. To train those alone, write 'freeze=["*","!NAME"]'.""")
    if patterns:
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        frozen = sum(size for name, size in sizes.items() if is_frozen(name, patterns))
        log.info("Frozen: %s of the full model's %s parameters", f"{frozen:,}", f"{sum(sizes.values()):,}")


def freeze(model: nn.Module, patterns: Sequence[str], all_stats: bool) -> list[str]:
    """Takes the matching parameters out of training. Returns the norms whose statistics must stand still too."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_frozen(name, patterns):
            parameter.requires_grad_(False)
    norms = ((name, module) for name, module in model.named_modules() if isinstance(module, RunningNorm))
    keys = {name: dict(norm.named_parameters(name)) or [f"{name}.running_mean"] for name, norm in norms}
    return [name for name in keys if all_stats or all(is_frozen(key, patterns) for key in keys[name])]


def refuse_frozen_head(untrained: Sequence[str], patterns: Sequence[str]) -> None:
    if frozen := [name for name in untrained if is_frozen(name, patterns)]:
        raise UserError(
            f"freeze covers {frozen[0]}, which is new for this dataset's classes and would never learn them. "
            f'End the list with "!{frozen[0].rpartition(".")[0]}".'
        )


def refuse_frozen_growth(parts: Components, stages: list[Stage], start: Tensors | None = None) -> None:
    """`start` is the weights that the first of `stages` is made from."""
    if not (patterns := parts.config.frozen):
        return
    course = (parts.model_of(stage.architecture).state_dict() for stage in stages if not stage.is_sketch)
    for before, after in itertools.pairwise(itertools.chain([start] if start else [], course)):
        for name, tensor in after.items():
            if is_frozen(name, patterns) and (name not in before or tensor.numel() > before[name].numel()):
                raise UserError(
                    f"freeze covers {name}, which this run grows: its new part would never learn. Take it out of "
                    "freeze, or train without growth."
                )
