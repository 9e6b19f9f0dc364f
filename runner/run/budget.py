"""`time=`: a first length for a run that states none, and the overrides that repeat a finished one by steps."""

import time
from dataclasses import replace
from typing import Any

from runner.config.schema import Config
from runner.data.source import Data
from runner.run.presets import LEAST_PLANNED_STEPS, trial_parts
from runner.run.rank import Run
from runner.sparse.growth.options import GrowthOptions
from runner.training.checkpoint import RunIdentity
from runner.training.forecast import Pace, measure_pace
from runner.training.timeline import Span
from runner.utils.typed import shown
from runner.weights.read import WeightsFile

_IN_EPOCHS = (
    *("scheduler.warmup_epochs", "scheduler.step_size", "scheduler.milestones", "ema.warmup_epochs"),
    *("dataset.augment.ramp_epochs", "sparse.start_epoch", "sparse.end_epoch"),
)


def with_pace(run: Run, data: Data, source: WeightsFile | None, earlier: RunIdentity | None) -> tuple[Run, Pace]:
    """Times the plain model. A new run that states no length is planned for the steps that its time then allows."""
    parts = trial_parts(run, data, source, earlier)
    request, config, pace = run.request, parts.config, measure_pace(parts, data)
    if "epochs" not in request.left_open or config.steps or getattr(config.sparse, "epochs_each_stage", None):
        return run, pace
    left = (config.seconds or 0) - (time.monotonic() - request.began)
    step_seconds = pace.step_seconds + pace.epoch_end_seconds / parts.facts().steps_per_epoch(config.batch_size)
    steps = run.ranks.broadcast(max(int(left / step_seconds), LEAST_PLANNED_STEPS))
    return replace(run, request=request.with_values(request.values | {"steps": steps})), pace


def repeating_overrides(config: Config, spans: list[Span]) -> list[str]:
    """To add to the run's command."""
    steps, stretch = [span.stage.steps for span in spans], spans[0].stretch
    is_in_rounds = any(span.stage.restarts_schedule for span in spans)
    settings: dict[str, Any] = {"time": None, "steps": sum(steps) // (len(steps) if is_in_rounds else 1)}
    for key in _IN_EPOCHS:
        value: Any = config
        for name in key.split("."):
            value = getattr(value, name, None)
        if value:
            settings[key] = (
                [_scaled(it, stretch) for it in value] if isinstance(value, tuple) else _scaled(value, stretch)
            )
    if hasattr(config.sparse, "full_share") and len(steps) > 1:
        settings |= _growth_schedule(config, spans)
    augment = config.dataset.augment
    if config.preset != "none" and augment.crop != "none":  # a preset chooses them by the run's length
        key = "min_area" if augment.crop == "resized" else "padding"
        settings[f"dataset.augment.{key}"] = getattr(augment, key)
    return [f"{key}={shown(value)}" for key, value in settings.items()]


def _growth_schedule(config: Config, spans: list[Span]) -> dict[str, Any]:
    options, steps = config.sparse, [span.stage.steps for span in spans]
    settings: dict[str, Any] = {"sparse.full_share": round(steps[-1] / sum(steps), 4)}
    # A preset may have chosen these, and would not for a given number of steps.
    rest = replace(options, image_sizes=None, batch_sizes=None, full_share=GrowthOptions.full_share)
    if options.image_shares and rest == GrowthOptions("resolution"):
        settings |= {"sparse": options.kind, "sparse.image_sizes": options.image_sizes}
        settings["sparse.batch_sizes"] = options.batch_sizes
    if options.rewarm:
        settings["sparse.rewarm_epochs"] = _scaled(options.rewarm_epochs, spans[-1].stretch)
    if options.epochs_each_stage:
        early = [span.stage.steps / span.steps_per_epoch for span in spans[:-1]]
        # A share is exact for two stages, and can be less than an epoch. What followed from the list is spelt out.
        settings["sparse.epochs_each_stage"] = [*map(round, early), -1] if len(early) > 1 and min(early) >= 1 else None
        settings["sparse.batch_sizes"] = [span.stage.batch_size for span in spans]
        settings |= {"scheduler.follows": config.scheduler.follows, "sparse.width_multiple": options.multiples[0]}
    return settings


def _scaled(epochs: float, stretch: float) -> float:
    return float(f"{epochs * stretch:.4g}")
