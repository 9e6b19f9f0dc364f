"""Keeps DistributedDataParallel in step with a growing model, and refuses the parallel wrappers that cannot be."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.errors import UserError
from runner.sparse.growth.in_place import add_gradient

_CURE = "Use DistributedDataParallel, or python -m runner devices=N."


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and DistributedDataParallel."""
    while True:
        if isinstance(model, DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in dict(model.named_children()):
            model = model.get_submodule("_orig_mod")
        else:
            return model


def refuse_unfollowable(model: nn.Module) -> None:
    if isinstance(model, nn.DataParallel):
        raise UserError(f"DataParallel copies the model in each pass, so it cannot follow growth. {_CURE}")
    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    # FSDP marks the modules that it wraps, and DeepSpeed the parameters that it partitions.
    is_marked = _has(model.modules(), "_is_fsdp_managed_module")
    if is_marked or any(home.startswith("torch.distributed.fsdp") for home in homes):
        raise sharding_error("FSDP")
    if any(home.startswith("deepspeed.runtime") for home in homes) or _has(model.parameters(), "ds_id", "_hp_mapping"):
        raise sharding_error("DeepSpeed")
    if "apex.parallel.distributed" in homes:
        raise UserError(
            "Apex's DistributedDataParallel hooks the parameters once, so it cannot follow growth. Use torch's."
        )


def sharding_error(library: str) -> UserError:
    return UserError(f"{library} divides the parameters among ranks once, so it cannot follow growth. {_CURE}")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass is under way."""
    return DistributedDataParallel._get_active_ddp_module()


def check_ddp(ddp: DistributedDataParallel | None) -> None:
    if ddp is not None and (ddp.mixed_precision is not None or ddp._delay_all_reduce_params):
        raise UserError(
            "DistributedDataParallel's mixed_precision and delay_all_reduce_named_params hold on to the parameters, "
            "so they cannot follow growth. Leave them out; torch.autocast works."
        )
    if is_distributed() and str(torch._dynamo.config.optimize_ddp).startswith("python_reducer"):
        raise UserError("The Python reducer hooks the parameters once, so it cannot follow growth. Unset optimize_ddp.")


def take_first_ranks(ddp: DistributedDataParallel, tensors: Iterable[Tensor]) -> None:
    """In place. Each rank drew its own new blocks, perhaps from its own seed."""
    for tensor in tensors:
        shared = tensor.to(ddp.device).contiguous()
        torch.distributed.broadcast(shared, torch.distributed.get_global_rank(ddp.process_group, 0), ddp.process_group)
        tensor.copy_(shared)


def add_after_reduction(group: Any, parameter: Tensor, gradient: Tensor) -> None:
    """In a backward pass, for a gradient that the reducer has not seen. It would overwrite one that was added now."""

    def add() -> None:
        torch.distributed.all_reduce(gradient.div_(group.size()), group=group)
        add_gradient(parameter, gradient)

    # Queued from the queue, so that it follows the reducer's own last call.
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(add))


def rebuild(ddp: DistributedDataParallel) -> None:
    """Gives it a reducer over the present parameters, in the middle of its forward pass."""
    ddp._remove_autograd_hooks()
    ddp._module_parameters = [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
    # Unpickling builds only the reducer. The constructor would also reset the hooks, the options and `no_sync`.
    ddp.__setstate__(dict(vars(ddp)))
    ddp._has_rebuilt_buckets = ddp._static_graph_delay_allreduce_enqueued = False
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()


def _has(items: Iterable[object], *marks: str) -> bool:
    return any(mark in vars(item) for item in items for mark in marks)
