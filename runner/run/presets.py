"""Chooses the settings that a new run has left at `auto`, from conf/presets.yaml and what the data turns out to be."""

import logging
import math
import statistics
from dataclasses import replace
from typing import Any

import yaml

from runner.config.auto import PLAIN
from runner.config.catalog import CONF_DIR, PLAIN_OPTIONS, option_values
from runner.config.groups import GROUPS
from runner.data.batches import Batches
from runner.data.source import Data, DataInfo
from runner.run.assembly import build_components
from runner.run.build import build_task
from runner.run.folder import record_config
from runner.run.rank import Run, hparams_of
from runner.run.request import Request
from runner.sparse.growth.options import GrowthOptions
from runner.training.checkpoint import RunIdentity
from runner.training.components import Components
from runner.training.timeline import steps_per_epoch
from runner.utils.typed import shown
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

LEAST_PLANNED_STEPS = 100  # under time=, so that any strategy can lay itself out. The clock refuses too short a budget
_MOST_EPOCHS = 100
_LEAST_MICRO_BATCH = 8
_MOST_PIXELS = 64 * 224**2  # in a batch that is made larger than the plain one, which must still fit in memory
_FEW_IMAGES = 500  # for each class
_CROPS = {"min_area": "resized", "padding": "padded"}  # the kind of crop that each setting is for
# A rate is found under one batch size, schedule and kind of normalisation, so a user's own keeps the plain ones.
_WITH_A_RATE = {
    key: (PLAIN | PLAIN_OPTIONS)[key] for key in ("optimizer", "scheduler", "batch_size", "freeze_norm_stats", "sparse")
}


def apply_preset(run: Run, info: DataInfo, data: Data | None, source: WeightsFile | None, head_error: float = 0) -> Run:
    """The run with its preset's choices, which also go into its folder, its summary and `data`."""
    if run.config.preset == "none":
        return run
    chosen = _choose(run, info, source, head_error)
    log.info("Chosen: %s", " ".join(f"{key}={shown(value)}" for key, value in chosen.items()))
    values = run.request.values
    for key, value in chosen.items():
        values = _with(values, key, _option(run.request, key, value) if key in GROUPS else value)
    request = run.request.with_values(values)
    config = request.config
    is_small = info.train_samples < _FEW_IMAGES * len(info.classes)
    if config.origin is None and config.dataset.kind in ("folder", "huggingface") and is_small:
        model = "model=resnet18 " * ("model" not in chosen and not hasattr(config.model, "pretrained"))
        log.info("So few images are learnt much better from published weights: add %smodel.pretrained=true.", model)
    if isinstance(data, Batches):
        data.augment = config.dataset.augment
    run.summary["hparams"] = hparams_of(values)
    if run.ranks.is_main:
        record_config(request.folder, values, request.overrides, keeps_first=True)
    return replace(run, request=request, task=build_task(config))


def trial_parts(run: Run, data: Data, source: WeightsFile | None, earlier: RunIdentity | None = None) -> Components:
    """For measuring what the choices depend on. They are built in silence, since the real ones say it all."""
    logging.disable(logging.WARNING)
    try:
        trial = run if earlier else apply_preset(run, data.info, data, source)
        return build_components(trial, data.info, data, source, earlier.base_architecture if earlier else None)
    finally:
        logging.disable(logging.NOTSET)


def _choose(run: Run, info: DataInfo, source: WeightsFile | None, head_error: float) -> dict[str, Any]:
    """By key, as on the command line."""
    config, left_open = run.config, _open_keys(run.request)
    preset = yaml.safe_load((CONF_DIR / "presets.yaml").read_bytes())[config.preset]
    facts: dict[str, float] = {"images": info.train_samples, "pixels": min(info.input_shape[1:], default=0)}
    facts |= {"flops_kept": getattr(config.sparse, "share", 0), "head_error": head_error}
    facts["batchnorms"] = sum(name.endswith("running_var") for name in source.tensors) if source else 0
    batch_size = config.batch_size
    if "batch_size" in left_open:
        batch_size = _fitted_batch(_value(preset["settings"]["batch_size"], facts), run, info)
    if (small := preset.get("small_images")) and not _starts_small(run, info, left_open, small):
        small = None
    epochs: float = config.epochs
    if "epochs" in left_open:
        epochs = max(epochs, min(math.ceil(preset["least_images"] / info.train_samples), _MOST_EPOCHS))
        epochs *= small["longer"] if small else 1
    elif config.steps is not None:
        limits = {"samples": info.train_samples, "world_size": run.ranks.world_size}
        epochs = config.steps / steps_per_epoch(batch_size, **limits, limit=config.limit_train_batches)
    facts["epochs"] = epochs

    wanted = {key: _value(value, facts) for key, value in preset["settings"].items()}
    wanted |= {"epochs": epochs, "batch_size": batch_size}
    warmup = _rounded(preset["warmup_share"] * epochs)
    wanted["scheduler.warmup_epochs"] = int(warmup) if config.scheduler.per_epoch else warmup
    if "relative_lr" in preset and source:
        wanted["optimizer.lr"] = _rounded(_value(preset["relative_lr"], facts) * _size_of_weights(source))
    groups = [group for group in GROUPS if f"{group}.kind" in left_open]
    given = {f"{group}.{key}" for group in groups for key in _given(run.request, group)}
    chosen = {key: wanted[key] for key in wanted.keys() - given if key in left_open or key.partition(".")[0] in groups}
    if small:
        chosen |= small["settings"]
        if "batch_size" in left_open and batch_size < small["batch_size"]:
            early = [min(2 * batch_size, small["batch_size"])] * (len(chosen["sparse.image_sizes"]) - 1)
            chosen["sparse.batch_sizes"] = [*early, batch_size]
    if _has_own_rate(run.request):  # spelt out, so that the line means the same when it is pasted back
        unset = {key.removesuffix(".kind") for key in run.request.left_open} - config.user_classes.keys()
        chosen |= {key: value for key, value in _WITH_A_RATE.items() if key in unset}
    return {"preset": config.preset} | dict(sorted(chosen.items()))


def _starts_small(run: Run, info: DataInfo, left_open: set[str], small: dict[str, Any]) -> bool:
    """Whether the run gets the preset's stages of small images."""
    config, stages = run.config, len(small["settings"]["sparse.image_sizes"])
    pixels = min(info.input_shape[1:], default=0)
    has_photos = config.dataset.augment.crop == "resized" and pixels >= small["least_pixels"]
    has_room = config.steps >= LEAST_PLANNED_STEPS if config.steps else config.epochs >= stages
    is_usual = not (config.origin or config.dataset.train_size or config.task.kind != "classification")
    if not (has_photos and has_room and is_usual):
        return False
    if "sparse.kind" not in left_open:
        has_settings = any(key.startswith("sparse.") for key in run.request.named)
        return config.sparse == GrowthOptions("resolution") and not has_settings
    least_steps = max(LEAST_PLANNED_STEPS, 2 * info.val_samples / config.batch_size)
    takes_any_size = config.model.kind == "convnet" or getattr(config.model, "name", "").startswith("resnet")
    return (
        run.device.kind == "cpu"  # on a card, the host or the loader may set the pace
        and info.train_samples >= small["least_images"]
        and (takes_any_size and "model" not in config.user_classes)
        and (config.time is not None or "epochs" in left_open)  # they gain at equal time, and not at equal epochs
        and (not config.steps or config.steps > least_steps)  # each stage is validated, which a short run cannot afford
        and not config.asks_to_choose  # only the last stage's epochs can be chosen from
    )


def _open_keys(request: Request) -> set[str]:
    config, closed = request.config, list(request.config.user_classes.keys() - {"dataset"})
    if _has_own_rate(request):
        closed += _WITH_A_RATE
    if _given(request, "model"):
        closed.append("model")
    if config.steps is not None or getattr(config.sparse, "epochs_each_stage", None):
        closed.append("epochs")
    closed += [f"dataset.augment.{key}" for key, crop in _CROPS.items() if config.dataset.augment.crop != crop]
    return {key for key in request.left_open if not key.startswith(tuple(closed))}


def _has_own_rate(request: Request) -> bool:
    """Or an optimizer that brings one. Beside a preset that is named, a rate is meant for the preset's optimizer."""
    config, given = request.config, _given(request, "optimizer")
    in_groups = any(group.lr is not None for group in config.optimizer.param_groups)
    has_rate = in_groups or bool(given.keys() & {"kind", "lr"}) or "scheduler" in config.user_classes
    return has_rate and "preset" in request.left_open


def _given(request: Request, group: str) -> dict[str, Any]:
    section = request.values[group]
    return {key: section[key] for key in section if f"{group}.{key}" not in request.left_open}


def _option(request: Request, group: str, name: str) -> dict[str, Any]:
    return option_values(group, name) | _given(request, group)


def _value(entry: Any, facts: dict[str, float]) -> Any:
    if not isinstance(entry, dict):
        return entry
    ((fact, ladder),) = entry.items()
    return _value(ladder[max(start for start in ladder if start <= facts[fact])], facts)


def _fitted_batch(size: int, run: Run, info: DataInfo) -> int:
    config, parts = run.config, run.ranks.world_size * run.config.accumulate
    while size > config.batch_size and size * math.prod(info.input_shape[1:]) > parts * _MOST_PIXELS:
        size //= 2
    return max(size, parts * _LEAST_MICRO_BATCH)


def _size_of_weights(source: WeightsFile) -> float:
    """The root mean square of a typical matrix. Muon's steps are in proportion to its rate, whatever the gradient."""
    matrices = (tensor for tensor in source.tensors.values() if tensor.ndim > 1 and tensor.is_floating_point())
    sizes = [float(tensor.norm() / tensor.count_nonzero().sqrt()) for tensor in matrices]
    return statistics.median([size for size in sizes if math.isfinite(size)] or [1.0])


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _with(section: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    name, _, rest = key.partition(".")
    return section | {name: _with(section[name], rest, value) if rest else value}
