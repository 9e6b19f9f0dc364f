"""Whether DDP must search every step's graph for parameters that got no gradient."""

from typing import Any

import torch
from torch import Tensor

from runner.training.components import Components
from runner.utils.model_calls import call
from runner.utils.torch_private import tree_leaves


def may_leave_parameters_unused(bench: Components, architecture: dict[str, Any] | None, image_size: int | None) -> bool:
    """The library models take one path for every batch, so one pass tells. A user's own code may not."""
    if bench.config.user_classes.keys() & {"model", "task"}:
        return True
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        model = bench.model_of(architecture).train()
        outputs = bench.task.outputs(call(model, bench.task.example(bench.info, 2, image_size).inputs))
    nodes: list[Any] = [leaf.grad_fn for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
    reached = set(nodes)
    while nodes:
        earlier = {node for node, _ in getattr(nodes.pop(), "next_functions", ())} - reached
        reached |= earlier
        nodes += earlier
    used = {id(node.variable) for node in reached if hasattr(node, "variable")}
    return any(parameter.requires_grad and id(parameter) not in used for parameter in model.parameters())
