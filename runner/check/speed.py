"""Times ResNet-50's growth stages, and a plain script, at one type and layout.

`mode=plan` works its way up through smaller batches and waits for each step. Here one batch size is used throughout,
because a card tunes its kernels for each, and steps are queued as in training.
"""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from runner.check.catalog import GROWTH
from runner.check.outcome import CheckError, Figures, NotApplicableError, Passed
from runner.check.plain import plain_step
from runner.check.session import Hardware, Session
from runner.check.stage import components, live_stage, random_batch
from runner.errors import UserError
from runner.sparse.stages import Strategy
from runner.utils.machine import limits_as_messages

# Batch and image size. Each is about four times the work of the one before.
SIZES = ((2, 32), (8, 32), (8, 64), (8, 128), (16, 224), (64, 224), (128, 224))
_LONGEST_STEP_SECONDS = 0.5
_STEP_IN_PROBES = 80  # ResNet-50 has 35 times the probe's FLOPs, and runs them about half as efficiently
_ROUND_SECONDS = 0.3
_ROUNDS = 3
_STAGES = ("quarter", "half", "full")
_RESNET50 = ("model=resnet50", "dataset.num_classes=1000", "dataset.train_samples=1000", "sparse=width", GROWTH)


def check_speed(session: Session, type_name: str, layout: str) -> Passed:
    session.require_type(type_name)
    if layout not in session.hardware.layouts:
        raise NotApplicableError(f"this device has no {layout}")
    if type_name not in _timed_types(session.hardware):
        raise NotApplicableError(
            "amp=auto takes half precision" if type_name == "float32" else f"{type_name} is emulated"
        )
    batch_size, side = _fitting_size(session)
    while True:
        batch_size = min(batch_size, session.batch_cap or batch_size)
        try:
            with limits_as_messages():
                figures = _measure(session, type_name, layout, batch_size, side)
            break
        except UserError as error:
            if not _is_out_of_memory(error):
                raise
            if batch_size <= 2:
                raise CheckError("Memory ran out even for two images. See whether another process holds it.") from error
            session.batch_cap = batch_size // 2
        gc.collect()
    rate = batch_size / figures["stages"][-1]["step_seconds"]
    return f"{rate:,.1f} images/s at {side} pixels, in batches of {batch_size}", figures


def _is_out_of_memory(error: UserError) -> bool:
    return str(error).startswith("Out of memory")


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
            session.tell()
            return min(times)

        def is_brief(size: tuple[int, int]) -> bool:
            limit = _LONGEST_STEP_SECONDS / _STEP_IN_PROBES
            with suppress(UserError), limits_as_messages():  # memory has run out
                return all(probe_seconds(*size, name) < limit for name in _timed_types(session.hardware))
            return False

        return max(itertools.takewhile(is_brief, SIZES), default=SIZES[0])


def _measure(session: Session, type_name: str, layout: str, batch_size: int, side: int) -> Figures:
    is_last = layout == "channels_last"
    precision = "amp=O0" if type_name == "float32" else f"amp.dtype={type_name}"
    sizes = f"batch_size={batch_size}", f"dataset.image_size={side}"
    with session.open_run(*_RESNET50, *sizes, precision, f"device.channels_last={is_last}") as run:
        parts = components(run)
        batch, timed = (
            random_batch(parts, batch_size, is_last),
            partial(_step_seconds, session, parts.device.synchronize),
        )
        # The largest come first, so that memory runs out early if it does.
        plain = timed(plain_step(parts.device, getattr(torch, type_name), is_last, batch))
        stages: list[Figures] = []
        for name, stage in reversed(
            list(zip(_STAGES, parts.plan(parts.facts({"epochs": 3, "steps": None})), strict=True))
        ):
            live = live_stage(replace(parts, strategy=Strategy()), stage)
            with closing(live.engine):
                seconds = timed(partial(live.train_step, batch, 0.0, 1))
            stages.insert(0, {"width": name, "step_flops": live.cost.train_flops * batch_size, "step_seconds": seconds})
    figures = {"dtype": type_name, "layout": layout, "batch_size": batch_size, "image_size": side}
    return figures | {"stages": stages, "plain_step_seconds": plain}


def _step_seconds(session: Session, synchronize: Callable[[], None], step: Callable[[], Tensor]) -> float:
    def run(steps: int) -> float:
        session.tell()
        start = time.perf_counter()
        losses = [step() for _ in range(steps)]
        synchronize()
        seconds = (time.perf_counter() - start) / steps
        if not math.isfinite(losses[-1].item()):
            raise CheckError("The loss of ResNet-50 is not finite.")
        return seconds

    run(1)  # chooses kernels and makes the optimizer's buffers
    if (seconds := run(1)) > _ROUNDS * _ROUND_SECONDS:
        return seconds
    steps = math.ceil(_ROUND_SECONDS / seconds)
    return statistics.median(run(steps) for _ in range(_ROUNDS))
