"""What a model costs, found by one forward pass that also proves it fits the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.source import DataInfo
from runner.errors import UserError, first_line
from runner.tasks.base import Task
from runner.utils.model_calls import PASSES_PER_STEP, ModelInputs, call, counting_flops
from runner.utils.patterns import is_frozen
from runner.utils.torch_private import tree_leaves

_PROBE_SAMPLES = 2


@dataclass(frozen=True)
class Cost:
    params: int
    forward_flops: float  # for a sample; a multiply-add counts as two
    train_flops: float


def measure_cost(
    model: nn.Module, task: Task, info: DataInfo, image_size: int | None = None, frozen: Sequence[str] = ()
) -> Cost:
    """Leaves `model` in evaluation mode, with its statistics as they were. With `frozen`, give it one to spare."""
    example = task.example(info, _PROBE_SAMPLES, image_size)
    with counting_flops() as counter:
        returned = _forward(model.eval(), example.inputs, info.shape_at(image_size))
    task.check(task.outputs(returned), example, info)
    params = sum(parameter.numel() for parameter in model.parameters())
    forward = counter.get_total_flops() / _PROBE_SAMPLES
    step = _step_flops(model, example.inputs, frozen) / _PROBE_SAMPLES if frozen else PASSES_PER_STEP * forward
    return Cost(params, forward, step + task.extra_flops)


def _step_flops(model: nn.Module, inputs: ModelInputs, frozen: Sequence[str]) -> int:
    """The backward pass stops at the first layer that trains, and takes no gradient of a frozen weight."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and not is_frozen(name, frozen))
    with counting_flops() as counter:
        outputs = tree_leaves(call(model, inputs))
        torch.autograd.backward([it.sum() for it in outputs if getattr(it, "requires_grad", False)])
    return counter.get_total_flops()


def check_trains_on_one_sample(model: nn.Module, inputs: ModelInputs) -> None:
    """Changes the model's statistics, so give it one to spare."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            call(model.train(), inputs)
    except ValueError as error:
        raise UserError(
            "This model's BatchNorm cannot train on one sample at a time. Raise batch_size to at least twice "
            "accumulate times the number of ranks."
        ) from error


def meets_batch_of_one(info: DataInfo, batch_size: int, ranks: int) -> bool:
    """Whether a rank gets one when the held-out splits are scored."""
    sizes = batch_size, info.val_samples % batch_size, info.test_samples % batch_size
    return any(0 < size < 2 * ranks for size in sizes)


def check_batch_of_one(model: nn.Module, task: Task, info: DataInfo, image_size: int | None = None) -> None:
    """A bare `.squeeze()` in a user's model removes such a batch's own dimension too."""
    two, one = (task.example(info, samples, image_size).inputs for samples in (2, 1))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        if not isinstance(usual := task.outputs(_forward(model.eval(), two, info.shape_at(image_size))), Tensor):
            return
        try:
            lone = task.outputs(call(model, one))
        except (RuntimeError, ValueError, IndexError) as error:
            fault = f"fails ({first_line(error)})"
        else:
            if lone.ndim == usual.ndim:
                return
            fault = f"gives {list(lone.shape)}"
    raise UserError(
        f"The model gives outputs of shape {list(usual.shape)} for a batch of 2, but for a batch of 1 it {fault}. "
        "If it calls .squeeze(), name the dimensions, or use .flatten(1)."
    )


def _forward(model: nn.Module, inputs: ModelInputs, image_shape: tuple[int, ...]) -> Any:
    try:
        return call(model, inputs)
    except (TypeError, RuntimeError, ValueError, AssertionError, IndexError) as error:
        cause = first_line(error)
        if not image_shape:
            given = f"the keyword arguments {', '.join(inputs)}" if isinstance(inputs, dict) else "one tensor"
            raise UserError(f"The model cannot take the dataset's inputs, which come as {given}: {cause}.") from error
        if isinstance(error, TypeError):
            raise UserError(f"The model must take one argument, a batch of images: {cause}.") from error
        raise UserError(
            f"The model cannot take {'x'.join(map(str, image_shape))} images: {cause}. "
            "Set dataset.image_size, and any sparse.image_sizes, to a size that it was built for."
        ) from error
