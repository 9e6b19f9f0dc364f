"""Single operators, forward and backward, against float64 on the CPU. A fault here names the operator."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from runner.check.outcome import CheckError, Passed
from runner.check.session import Session

# Of a result's norm. TF32 rounds as float16 does.
_TOLERANCE = {"float32": 0.005, "float16": 0.01, "bfloat16": 0.04}
_IMAGES = (4, 16, 12, 12)
_MAP = 12 * 12


def _batch_norm(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(images, torch.zeros_like(bias), torch.ones_like(bias), weight, bias, training=True)


def _cross_entropy(logits: Tensor) -> Tensor:
    return functional.cross_entropy(logits, torch.arange(len(logits)).to(logits.device), reduction="none")


# Each with the shapes of its arguments.
_OPERATORS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "3x3 convolution": (partial(functional.conv2d, padding=1), [_IMAGES, (32, 16, 3, 3), (32,)]),
    "7x7 convolution": (partial(functional.conv2d, stride=2, padding=3), [(4, 3, 12, 12), (16, 3, 7, 7)]),
    "1x1 convolution": (partial(functional.conv2d, stride=2), [_IMAGES, (32, 16, 1, 1)]),
    "depthwise convolution": (partial(functional.conv2d, padding=1, groups=16), [_IMAGES, (16, 1, 3, 3)]),
    "batch_norm": (_batch_norm, [_IMAGES, (16,), (16,)]),
    "relu": (functional.relu, [_IMAGES]),
    "max_pool2d": (partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1), [_IMAGES]),
    "average pooling": (partial(functional.adaptive_avg_pool2d, output_size=1), [_IMAGES]),
    "linear": (functional.linear, [(16, 64), (32, 64), (32,)]),
    "matmul": (torch.matmul, [(4, 16, 32), (4, 32, 16)]),
    "cross_entropy": (_cross_entropy, [(16, 32)]),
}


def check_kernels(session: Session, type_name: str) -> Passed:
    session.require_type(type_name)
    errors: dict[str, float] = {}
    limit = _TOLERANCE[type_name]
    with session.open_run() as run:
        for layout in session.hardware.layouts:
            place = partial(_placed, run.device.torch_device, getattr(torch, type_name), layout)
            for name, (operator, shapes) in _OPERATORS.items():
                session.tell()
                try:
                    errors |= {f"{part} of {name} ({layout})": it for part, it in _errors(operator, shapes, place)}
                except RuntimeError as cause:
                    raise RuntimeError(f"{name} ({layout}): {cause}") from cause
    wrong = {name: error for name, error in errors.items() if not error <= limit}
    if wrong:
        name, error = next(iter(wrong.items()))
        how = f"off by {error:.1%}, where {limit:.1%} is allowed" if error < torch.inf else "not finite"
        raise CheckError(f"The {name} is {how}. {len(wrong)} of {len(errors)} results are wrong.", {"errors": wrong})
    worst = max(errors.values())
    return f"{len(_OPERATORS)} operators within {worst:.2%}", {"error": worst, "tolerance": limit}


def _errors(
    operator: Callable[..., Tensor], shapes: list[tuple[int, ...]], place: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, float]]:
    generator = torch.Generator().manual_seed(0)
    arguments = [_values(shape, generator) for shape in shapes]
    exact = [argument.double().requires_grad_() for argument in arguments]
    placed = [place(argument).requires_grad_() for argument in arguments]
    expected, actual = operator(*exact), operator(*placed)
    gradient = _values(expected.shape, generator)
    expected.backward(gradient.double())
    actual.backward(place(gradient))
    pairs = {"output": (actual, expected)}
    for part, ours, theirs in zip(("input", "weight", "bias"), placed, exact, strict=False):
        assert ours.grad is not None and theirs.grad is not None
        pairs[f"{part} gradient"] = ours.grad, theirs.grad
    for part, (ours, theirs) in pairs.items():
        yield part, float((ours.detach().cpu().double() - theirs.detach()).norm() / theirs.detach().norm())


def _values(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Every type holds them exactly, and none repeats within a feature map, so that pooling meets no tie."""
    count = torch.Size(shape).numel()
    ranks = torch.cat([torch.randperm(256, generator=generator)[:_MAP] for _ in range(count // _MAP + 1)])
    return (ranks[:count].reshape(shape) - 127.5) / 128


def _placed(device: torch.device, dtype: torch.dtype, layout: str, tensor: Tensor) -> Tensor:
    tensor = tensor.to(dtype).to(device, copy=True)
    is_last = layout == "channels_last" and tensor.dim() == 4
    return tensor.contiguous(memory_format=torch.channels_last) if is_last else tensor
