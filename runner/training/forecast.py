"""What later stages will need on this device, in time and in memory, from a few steps on random inputs."""

import itertools
import logging
import math
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import torch

from runner.data.source import Batch, Data, Feed
from runner.reporting.tables import format_table
from runner.sparse.stages import ModelState, Stage, Strategy
from runner.training.components import Components
from runner.training.cost import Cost
from runner.training.live import LiveStage
from runner.training.state import Progress, RunState
from runner.training.timeline import Span
from runner.utils.model_calls import each_tensor
from runner.utils.units import duration

log = logging.getLogger(__name__)

_FIRST_PROBE = 4
_LONGEST_PROBE_SECONDS = 0.8
_SECONDS_PER_PROBE = 0.25
_LOADED_BATCHES = 3
_SAVED_A_SECOND = 2e7  # parameters, with their optimizer's state


@dataclass(frozen=True)
class Forecast:
    span: Span
    cost: Cost
    image_size: int | None
    samples: int
    step_seconds: float
    timed_batch: int  # below the stage's batch size where the step time is extrapolated
    load_seconds: float | None  # for a batch, where the data is at hand

    @property
    def seconds(self) -> float:
        """Workers load the next batch during a step, so the slower of the two sets the pace."""
        return max(self.step_seconds, self.load_seconds or 0) * self.samples / self.span.stage.batch_size

    @property
    def flops(self) -> float:
        return self.cost.train_flops * self.samples

    def figures(self) -> dict[str, str | float | None]:
        return {
            "name": self.span.stage.name,
            "epochs": self.span.epochs,
            "params": self.cost.params,
            "train_flops": self.flops,
            "step_seconds": self.step_seconds,
            "load_seconds": self.load_seconds,
            "train_seconds": self.seconds,
        }


def forecast(parts: Components, spans: list[Span], data: Data | None = None) -> list[Forecast]:
    timings: dict[str, tuple[float, int, float | None]] = {}
    forecasts = []
    for span in spans:
        stage, cost = span.stage, parts.cost(span.stage.architecture, span.stage)
        shape = repr((stage.architecture, stage.image_size, stage.batch_size))
        if shape not in timings:
            live = _spare_stage(parts, stage)
            with closing(live.engine):
                timings[shape] = (
                    *_time_step(parts, live, stage),
                    _time_loading(parts, data, live.feed) if data else None,
                )
        samples = span.samples(parts.info.train_samples)
        forecasts.append(Forecast(span, cost, parts.image_size(stage), samples, *timings[shape]))
    return forecasts


@dataclass(frozen=True)
class Pace:
    """Of the plain model."""

    step_seconds: float
    step_flops: float
    epoch_end_seconds: float  # validation and the checkpoint
    result_seconds: float = 0.0  # scoring the result on the test split


def measure_pace(parts: Components, data: Data) -> Pace:
    """Quickly, and without compiling: a run with a budget on the clock then measures its own steps."""
    parts, stage = parts.spare(Strategy(), compile=False), Stage("dense", 1, parts.config.batch_size)
    live, times = _spare_stage(parts, stage), []
    with closing(live.engine), closing(data.eval_batches(live.eval_feed, "val", _LOADED_BATCHES)) as batches:
        step_seconds, _ = _time_step(parts, live, stage)
        with live.engine.evaluating() as forward:
            start = time.perf_counter()
            for batch in batches:
                forward(batch.inputs)
                parts.device.synchronize()
                times.append((time.perf_counter() - start) / batch.global_size)
                start = time.perf_counter()
    most = (parts.config.limit_val_batches or math.inf) * live.eval_feed.batch_size
    val, test = (min(times, default=0) * min(it, most) for it in (parts.info.val_samples, parts.info.test_samples))
    epoch_end = val * (1 + (live.ema is not None)) + live.cost.params / _SAVED_A_SECOND
    return parts.ranks.broadcast(Pace(step_seconds, live.cost.train_flops * stage.batch_size, epoch_end, test))


def forecast_table(stages: list[Forecast], dense: Forecast) -> str:
    def row(name: str, item: Forecast) -> list[str]:
        batch_size = item.span.stage.batch_size
        step = f"{'~' * (item.timed_batch < batch_size)}{1000 * item.step_seconds:,.1f} ms"
        sizes = (item.span.epochs, item.image_size, batch_size, item.cost.params)
        return [
            name,
            *(f"{size:,}" if size else "-" for size in sizes),
            f"{item.flops:.3g}",
            step,
            "-" if item.load_seconds is None else f"{1000 * item.load_seconds:,.1f} ms",
            duration(item.seconds),
        ]

    seconds, flops = sum(item.seconds for item in stages), sum(item.flops for item in stages)
    epochs = sum(item.span.epochs for item in stages)
    rows = [row(f"{index} {item.span.stage.name}", item) for index, item in enumerate(stages)]
    rows += [["total", f"{epochs:,}", "", "", "", f"{flops:.3g}", "", "", duration(seconds)], row("dense run", dense)]
    left_out = "Data loading and validation come" if dense.load_seconds is None else "Validation comes"
    lines = [
        format_table(["stage", "epochs", "image", "batch", "parameters", "FLOPs", "step", "loading", "time"], rows),
        f"This schedule takes {seconds / dense.seconds:.0%} of the dense run's time and "
        f"{flops / max(dense.flops, 1):.0%} of its FLOPs: as long as {dense.span.epochs * seconds / dense.seconds:.1f} "
        f"dense epochs. {left_out} on top.",
    ]
    if slow := [str(index) for index, item in enumerate(stages) if (item.load_seconds or 0) > item.step_seconds]:
        lines.append(f"In stage {', '.join(slow)} the loader is the slower, and sets the pace.")
    if any(item.timed_batch < item.span.stage.batch_size for item in (*stages, dense)):
        lines.append("~ extrapolated from smaller batches, since a whole one is slow here.")
    return "\n".join(lines)


def try_largest_stage(parts: Components, stages: list[Stage], data: Data | None = None) -> None:
    """Steps a later stage that needs more memory than the first, so that the run cannot lack it days from now."""

    def need(stage: Stage) -> tuple[float, int]:
        cost = parts.cost(stage.architecture, stage)
        return cost.train_flops * stage.batch_size, cost.params

    # Activations follow the work in a step, and weights their number; the two may peak in different stages.
    peaks = [max(stages, key=need), max(stages, key=lambda stage: need(stage)[::-1])]
    for stage in {need(stage): stage for stage in peaks if need(stage) != need(stages[0])}.values():
        log.info("Trying a step of a later stage (%s), to see that it fits in memory", stage.name)
        live = _spare_stage(parts.spare(Strategy(), compile=False), stage)
        batch = _random_batch(parts, live, stage, min(stage.batch_size, parts.info.train_samples))
        with closing(live.engine):
            if data and live.feed.room:  # asking for a batch puts a dataset that fits on the card, as the stage will
                list(data.train_batches(live.feed, 0, 0, 1))
                list(data.eval_batches(live.feed, "val", 1))
            # The last runs beside the optimizer's state and any recording, which the others make.
            for _ in range(live.engine.capture.warmup_steps + 1):
                live.train_step(batch, 0.0, 1)
            parts.device.synchronize()


def _spare_stage(parts: Components, stage: Stage) -> LiveStage:
    parts = parts.spare(Strategy())
    model = parts.model_of(stage.architecture, blank=False)  # some kernels are quicker on zeros
    before_the_run = RunState(ModelState(model.state_dict(), architecture=stage.architecture), Progress(step=-1))
    live = LiveStage(parts, stage, before_the_run)
    live.engine.train()
    return live


def _time_loading(parts: Components, data: Data, feed: Feed) -> float:
    """Seconds for a whole batch, with nothing else to do. The first batch, which starts the loader, is left out."""

    def epochs() -> Generator[Batch, None, None]:
        for epoch in itertools.count():
            yield from data.train_batches(feed, epoch, 0, data.info.train_samples)

    with closing(epochs()) as batches:
        next(batches)
        start, samples = time.perf_counter(), 0
        while samples < _LOADED_BATCHES * feed.batch_size or time.perf_counter() - start < _SECONDS_PER_PROBE:
            samples += next(batches).global_size
        parts.device.synchronize()
        seconds = time.perf_counter() - start
    return max(parts.ranks.gather(seconds / samples * feed.batch_size))


def _time_step(parts: Components, live: LiveStage, stage: Stage) -> tuple[float, int]:
    """Doubles the batch while steps stay quick, then extends the line through the last two timings."""
    size = min(stage.batch_size, _FIRST_PROBE * parts.ranks.world_size)
    timings = [(size, _time_batch(parts, live, stage, size))]
    while size < stage.batch_size and (len(timings) == 1 or timings[-1][1] < _LONGEST_PROBE_SECONDS / 2):
        fits = timings[-1][1] * stage.batch_size / size < _LONGEST_PROBE_SECONDS
        size = stage.batch_size if fits else min(stage.batch_size, 2 * size)
        timings.append((size, _time_batch(parts, live, stage, size)))
    seconds = timings[-1][1]
    if size < stage.batch_size:
        smaller, quicker = timings[-2]
        # Noise must not make extra samples look free, or dearer than the average so far.
        per_sample = min(max((seconds - quicker) / (size - smaller), seconds / size / 4), seconds / size)
        seconds += per_sample * (stage.batch_size - size)
    return seconds, size


def _random_batch(parts: Components, live: LiveStage, stage: Stage, size: int) -> Batch:
    batch = parts.task.example(parts.info, math.ceil(size / parts.ranks.world_size), parts.image_size(stage))
    inputs = each_tensor(
        lambda tensor: torch.randn_like(tensor) if tensor.is_floating_point() else tensor, batch.inputs
    )
    if parts.info.input_shape and live.engine.channels_last:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    return batch._replace(inputs=inputs, global_size=size).to(parts.device.torch_device)


def _time_batch(parts: Components, live: LiveStage, stage: Stage, size: int) -> float:
    batch = _random_batch(parts, live, stage, size)
    times: list[float] = []
    for _ in range(live.engine.capture.warmup_steps):  # for kernel selection, the optimizer's buffers and recording
        live.train_step(batch, 0.0, 1)
    parts.device.synchronize()
    while parts.ranks.any(sum(times) < _SECONDS_PER_PROBE or not times):
        start = time.perf_counter()
        live.train_step(batch, 0.0, 1)
        parts.device.synchronize()
        times.append(time.perf_counter() - start)
    return parts.ranks.broadcast(sorted(times)[len(times) // 2])
