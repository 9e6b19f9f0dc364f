"""What a model costs, found by one forward pass that also proves it fits the data."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from runner.errors import UserError
from runner.hardware.outputs import logits_of

_PASSES_PER_STEP = 3  # the forward pass, and a backward pass of twice its cost
_PROBE_SAMPLES = 2


@dataclass(frozen=True)
class Cost:
    params: int
    train_flops: float  # per sample; a multiply-add counts as two


def measure_cost(model: nn.Module, input_shape: tuple[int, int, int], classes: int) -> Cost:
    """Leaves `model` in evaluation mode, with its statistics as they were."""
    counter = FlopCounterMode(display=False)
    # The counter sees attention only in its plain form, and only with gradients on.
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        logits = _forward(model.eval(), _PROBE_SAMPLES, input_shape)
    if tuple(logits.shape) != (_PROBE_SAMPLES, classes):
        raise UserError(
            f"The model gives outputs of shape {tuple(logits.shape[1:])} for each image, but the dataset has "
            f"{classes} classes. Let its constructor take `num_classes`, which the runner fills in."
        )
    params = sum(parameter.numel() for parameter in model.parameters())
    return Cost(params, _PASSES_PER_STEP * counter.get_total_flops() / _PROBE_SAMPLES)


def check_trains_on_one_sample(model: nn.Module, input_shape: tuple[int, int, int]) -> None:
    """Changes the model's statistics, so give it one to spare."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model.train()(torch.zeros(1, *input_shape))
    except ValueError as error:
        raise UserError(
            "This model's BatchNorm cannot train on one sample at a time. Raise batch_size to at least twice "
            "accumulate times the number of ranks."
        ) from error


def _forward(model: nn.Module, samples: int, input_shape: tuple[int, int, int]) -> torch.Tensor:
    try:
        output = model(torch.zeros(samples, *input_shape))
    except TypeError as error:
        raise UserError(f"The model must take one argument, a batch of images: {error}.") from error
    except (RuntimeError, ValueError, AssertionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"The model cannot take {'x'.join(map(str, input_shape))} images: {cause}. "
            "Set dataset.image_size, and any sparse.image_sizes, to a size that it was built for."
        ) from error
    return logits_of(output)
