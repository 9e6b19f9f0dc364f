"""The device itself: whether it opens, computes single operators rightly, and receives the batches that it is sent."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from runner.check.catalog import HALF_TYPES, LAYOUTS
from runner.check.session import ON_CPU, CheckError, Hardware, Passed, Session, SkipError
from runner.data.source import Feed
from runner.errors import UserError
from runner.hardware import ascend
from runner.hardware.devices import Accelerator, Device

_KERNEL_TOLERANCE = {"float32": 0.005, "float16": 0.01, "bfloat16": 0.04}  # of the norm. TF32 rounds as float16 does
_INPUT_TOLERANCE = 1e-4  # one grey level is 0.016
_RESIZED_TOLERANCE = 0.04  # a card rounds otherwise, once along each axis
_AUGMENTATIONS = {"resized": "crop=resized flip=true", "workers": "crop=resized erasing=0.5 mixup=1 cutmix=1"}
_IMAGES = (4, 16, 12, 12)
_MAP = 12 * 12


def check_device(session: Session) -> Passed:
    with session.open_run() as run:
        hardware = session.hardware = _survey(run.device)
        total = (2 * torch.arange(8.0).to(run.device.torch_device)).sum().item()
    if total != 56:
        raise CheckError(f"The device opens, but gets {total:g} for a sum that is 56.")
    message = hardware.description
    if session.asked["device"].get("kind") == "auto":
        message = f"device=auto chose {message}"
        try:
            if ascend.is_installed():
                ascend.load_torch_npu()
        except UserError as problem:
            message += f", and no NPU: {problem}"
    return message, hardware._asdict()


def _survey(device: Device) -> Hardware:
    place = device.torch_device
    fast = [name for name in HALF_TYPES if device.accelerates(getattr(torch, name))]
    # A GPU before Ampere claims bfloat16, which it emulates, and cuDNN then finds no convolution for it.
    usable = [name for name in HALF_TYPES if device.runs(getattr(torch, name))]
    usable = [name for name in usable if name in fast or name == "float16" or place.type != "cuda"]
    layouts = list(LAYOUTS if device.prefers_channels_last else reversed(LAYOUTS))
    has_backend = dist.is_available() and dist.is_backend_available(device.backend)
    return Hardware(
        kind=device.kind,
        description=device.description,
        cards=device.api.device_count() - place.index if isinstance(device, Accelerator) else 0,
        lacks_backend=None if has_backend else device.backend,
        half_types=sorted(usable, key=lambda name: name not in fast),
        fast_types=fast,
        layouts=["contiguous"] if place.type in ("npu", "mps") else layouts,
        can_replay=device.can_replay,
    )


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
    """Forward and backward, against float64 on the CPU. A fault here names the operator."""
    session.require_type(type_name)
    errors: dict[str, float] = {}
    limit = _KERNEL_TOLERANCE[type_name]
    with session.open_run() as run:
        for layout in session.hardware.layouts:
            place = partial(_placed, run.device.torch_device, getattr(torch, type_name), layout)
            for name, (operator, shapes) in _OPERATORS.items():
                session.send()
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
    pairs = [(actual, expected), *((ours.grad, theirs.grad) for ours, theirs in zip(placed, exact, strict=True))]
    parts = ("output", "input gradient", "weight gradient", "bias gradient")
    for part, (ours, theirs) in zip(parts, pairs, strict=False):
        assert ours is not None and theirs is not None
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


def check_input(session: Session, path: str) -> Passed:
    """One of the ways by which batches reach the device, against the same batches made on the CPU."""
    is_resident = path in ("resident", "resized")
    if is_resident and session.hardware.kind in ("cpu", "mps"):
        raise SkipError("only a card holds a dataset")
    changes = _AUGMENTATIONS.get(path, "crop=padded flip=true")
    augmentation = [f"dataset.augment.{change}" for change in changes.split()]
    choice = f"device.data_share={0.1 if is_resident else 0}", f"workers={2 if path == 'workers' else 0}"
    actual = _batches(session, session.hardware.layouts[0], *augmentation, *choice)
    expected = _batches(session, "contiguous", *augmentation, *ON_CPU)
    figures = {}
    for part, ours, theirs in zip(("images", "labels"), actual, expected, strict=True):
        error = figures[f"{part}_error"] = float((ours - theirs).abs().max())
        if not error <= (_RESIZED_TOLERANCE if path == "resized" else _INPUT_TOLERANCE):
            message = f"The {part} that reach the device differ from the CPU's by up to {error:.3g}."
            cure = " device.data_share=0 keeps the dataset off the card." if is_resident else ""
            raise CheckError(message + cure, figures)
    return "the CPU's batches", figures


def _batches(session: Session, layout: str, *settings: str) -> tuple[Tensor, Tensor]:
    """All are queued before any is read back, as in training, so that a copy which lands late shows."""
    with session.open_run(*settings) as run, closing(run.open_data("train", None)) as data:
        device, is_last = run.device, layout == "channels_last"
        feed = Feed(16, device.torch_device, channels_last=is_last, upload=device.upload, room=device.room_for_data)
        batches = [batch for epoch in (0, 1) for batch in data.train_batches(feed, epoch, 0, data.info.train_samples)]
        batches += data.eval_batches(feed, "val", None)
        return _on_host([batch.inputs for batch in batches]), _on_host([batch.targets for batch in batches])


def _on_host(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.cpu().float().flatten() for tensor in tensors])
