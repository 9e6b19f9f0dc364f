"""The checks that take single training steps outside any run: an overflow, a replay, and ResNet-50's speed."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial

import torch
import torchvision
from torch import GradScaler, Tensor

from runner.check.catalog import GROWTH
from runner.check.session import CheckError, Figures, Hardware, Passed, Session, SkipError
from runner.data.catalog import describe
from runner.data.source import Batch
from runner.errors import UserError
from runner.hardware.devices import Device, NpuDevice
from runner.run.assembly import build_components
from runner.run.rank import Run
from runner.sparse.stages import ModelState, Stage, Strategy
from runner.training.components import Components
from runner.training.live import LiveStage
from runner.training.state import RunState
from runner.utils.machine import limits_as_messages

# Batch and image size. Each is about four times the work of the one before.
SIZES = ((2, 32), (8, 32), (8, 64), (8, 128), (16, 224), (64, 224), (128, 224))
_LONGEST_STEP_SECONDS = 0.5
_STEP_IN_PROBES = 80  # ResNet-50 has 35 times the probe's FLOPs, and runs them about half as efficiently
_ROUND_SECONDS = 0.3
_ROUNDS = 3
_MOST_TRIALS = 30  # a dynamic loss scale may skip the first steps
_STAGES = ("quarter", "half", "full")
_RESNET50 = ("model=resnet50", "dataset.num_classes=1000", "dataset.train_samples=1000", "sparse=width", GROWTH)


def check_overflow(session: Session) -> Passed:
    """The dynamic loss scale, which the compared runs leave out because it skips their first steps."""
    session.require_type("float16")
    with session.open_run("amp=O1", "amp.dtype=float16", "batch_size=8") as run:
        parts = components(run)
        engine = _live_stage(parts, Stage("overflow", 2, run.config.batch_size)).engine
        batch = _random_batch(parts, engine.channels_last)

        def parameters() -> Tensor:
            weights = engine.weights()
            return torch.cat([weights[name].flatten() for name in engine.parameters])

        def step_moves(loss_factor: float) -> bool:
            before = parameters()
            engine.backward(run.task.loss(engine.forward(batch.inputs), batch) * loss_factor)
            engine.step(1.0)
            return not torch.equal(before, parameters())

        with closing(engine):
            scale = engine.loss_scale
            if step_moves(1e6) or (engine.skipped_steps, engine.loss_scale) != (1, scale / 2):
                raise CheckError("An overflow in float16 went unnoticed, which ruins a run. Use amp=O0 or bfloat16.")
            if not step_moves(1e-3) or engine.skipped_steps != 1:
                raise CheckError("A float16 step that did not overflow changed no weights. Use amp=O0 or bfloat16.")
    return "an overflow skips its step, and the next one trains", {}


def check_capture(session: Session) -> Passed:
    """A stage compares its first replays with the ordinary step, and under capture=true stops if they differ."""
    if not session.hardware.can_replay:
        raise SkipError("this device cannot replay steps")
    batch_size, seconds = _fitting_size(session)[0], {}
    small = "model=resnet20", "dataset.image_size=32", "dataset.train_samples=1000", "optimizer=muon"
    with session.open_run(*small, f"batch_size={batch_size}") as run:
        for capture in (False, True):
            parts = components(run).spare(Strategy(), capture=capture)
            live = _live_stage(parts, Stage("capture", 1, batch_size))
            with closing(live.engine):
                for _ in range(_MOST_TRIALS):
                    step = partial(live.train_step, _random_batch(parts, live.engine.channels_last), 0.0, 1)
                    if (error := live.engine.capture.error) is not None or not capture:
                        break
                    step()
                seconds[capture] = _step_seconds(session, run.device, step)
    if error is None:
        raise CheckError("Every step overflowed, so no replay could be compared with one.")
    figures = {"replay_error": error, "step_seconds": seconds[False], "replayed_step_seconds": seconds[True]}
    return f"replays agree within {error:.1g}, and are {seconds[False] / seconds[True]:.1f} times as fast", figures


def check_speed(session: Session, type_name: str, layout: str) -> Passed:
    """Unlike `mode=plan`, it keeps to one batch size, since a card tunes its kernels for each."""
    session.require_type(type_name)
    if layout not in session.hardware.layouts:
        raise SkipError(f"this device has no {layout}")
    if type_name not in _timed_types(session.hardware):
        raise SkipError("amp=auto takes half precision" if type_name == "float32" else f"{type_name} is emulated")
    batch_size, side = _fitting_size(session)
    while batch_size >= 2:
        try:
            with limits_as_messages():
                return _measure(session, type_name, layout, batch_size, side)
        except UserError as error:
            if not str(error).startswith("Out of memory"):
                raise
        gc.collect()
        batch_size //= 2
    raise CheckError("Memory ran out even for two images. See whether another process holds it.")


def _timed_types(hardware: Hardware) -> list[str]:
    """With float32 where amp=auto takes it. Whether half precision pays on MPS is for this check to find."""
    return hardware.fast_types or ["float32", *hardware.half_types * (hardware.kind == "mps")]


@cache
def _fitting_size(session: Session) -> tuple[int, int]:
    """The largest at which a step should be brief in every type, judged by one of ResNet-50's convolutions."""
    with session.open_run() as run:
        device = run.device

        def probe_seconds(batch_size: int, side: int, type_name: str) -> float:
            shapes = (batch_size, 64, side // 4, side // 4), (64, 64, 3, 3)
            tensors = [torch.randn(it).to(device.torch_device, getattr(torch, type_name)) for it in shapes]
            images, weight = (tensor.requires_grad_() for tensor in tensors)
            times = []
            for _ in range(4):
                start = time.perf_counter()
                output = torch.nn.functional.conv2d(images, weight, padding=1)
                output.backward(output.detach())
                device.synchronize()
                times.append(time.perf_counter() - start)
            session.send()
            return min(times)

        def is_brief(size: tuple[int, int]) -> bool:
            limit = _LONGEST_STEP_SECONDS / _STEP_IN_PROBES
            with suppress(UserError), limits_as_messages():  # memory has run out
                return all(probe_seconds(*size, name) < limit for name in _timed_types(session.hardware))
            return False

        return max(itertools.takewhile(is_brief, SIZES), default=SIZES[0])


def _measure(session: Session, type_name: str, layout: str, batch_size: int, side: int) -> Passed:
    is_last = layout == "channels_last"
    precision = "amp=O0" if type_name == "float32" else f"amp.dtype={type_name}"
    sizes = f"batch_size={batch_size}", f"dataset.image_size={side}"
    with session.open_run(*_RESNET50, *sizes, precision, f"device.channels_last={is_last}") as run:
        parts, timed = components(run), partial(_step_seconds, session, run.device)
        batch = _random_batch(parts, is_last)
        # The largest come first, so that memory runs out early if it does.
        plain = timed(plain_step(run.device, getattr(torch, type_name), is_last, batch))
        stages: list[Figures] = []
        for name, stage in reversed(list(zip(_STAGES, parts.plan(parts.facts()), strict=True))):
            live = _live_stage(replace(parts, strategy=Strategy()), stage)
            with closing(live.engine):
                seconds = timed(partial(live.train_step, batch, 0.0, 1))
            stages.insert(0, {"width": name, "step_flops": live.cost.train_flops * batch_size, "step_seconds": seconds})
    message = f"{batch_size / stages[-1]['step_seconds']:,.1f} images/s at {side} pixels, in batches of {batch_size}"
    figures = {"dtype": type_name, "layout": layout, "batch_size": batch_size, "image_size": side}
    return message, figures | {"stages": stages, "plain_step_seconds": plain}


def _step_seconds(session: Session, device: Device, step: Callable[[], Tensor]) -> float:
    """Steps are queued without waiting for each, as in training."""

    def run(steps: int) -> float:
        session.send()
        start = time.perf_counter()
        losses = [step() for _ in range(steps)]
        device.synchronize()
        seconds = (time.perf_counter() - start) / steps
        if not math.isfinite(losses[-1].item()):
            raise CheckError("The loss is not finite.")
        return seconds

    run(1)  # chooses kernels and makes the optimizer's buffers
    if (seconds := run(1)) > _ROUNDS * _ROUND_SECONDS:
        return seconds
    steps = math.ceil(_ROUND_SECONDS / seconds)
    return statistics.median(run(steps) for _ in range(_ROUNDS))


def plain_step(device: Device, dtype: torch.dtype, channels_last: bool, batch: Batch) -> Callable[[], Tensor]:
    """A well-tuned PyTorch script's step. The open `device` gives it the runner's cudnn.benchmark, TF32 and threads."""
    place = device.torch_device
    model = torchvision.models.resnet50().to(place)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    fused = device.has_fused_optimizers or None
    optimizer = torch.optim.SGD(model.parameters(), 0.0, 0.9, weight_decay=5e-4, fused=fused)
    for parameter in model.parameters():  # the fused kernel leaves them uninitialised if its first step is skipped
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    scaler = GradScaler(place.type, enabled=dtype == torch.float16)
    if dtype == torch.float16 and isinstance(device, NpuDevice):
        scaler = device.api.amp.GradScaler()

    def step() -> Tensor:
        optimizer.zero_grad()
        with nullcontext() if dtype == torch.float32 else torch.autocast(place.type, dtype):
            loss = torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def components(run: Run) -> Components:
    info = describe(run.config.dataset)
    assert info is not None
    return build_components(run, info)


def _live_stage(parts: Components, stage: Stage) -> LiveStage:
    weights = parts.model_of(stage.architecture, blank=False).state_dict()
    live = LiveStage(parts, stage, RunState(ModelState(weights, architecture=stage.architecture)))
    live.engine.train()
    return live


def _random_batch(parts: Components, channels_last: bool) -> Batch:
    size, layout = parts.config.batch_size, torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(size, *parts.info.input_shape).contiguous(memory_format=layout)
    return Batch(images, torch.randint(len(parts.info.classes), (size,)), size).to(parts.device.torch_device)
