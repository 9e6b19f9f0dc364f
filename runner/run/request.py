"""From a composed config to a `Request`: what a job asks of its ranks. torch is imported only to read a file."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import saved
from runner.config.catalog import AUTO, option_values
from runner.config.load import load_config, with_absolute_paths
from runner.config.overrides import key_of
from runner.config.saved import Values
from runner.config.schema import Config
from runner.data.options import AugmentOptions
from runner.errors import UserError
from runner.run.folder import find_checkpoint, recorded_config
from runner.utils.files import has_same_content
from runner.utils.typed import shown
from runner.weights import LATEST
from runner.weights.metadata import with_paths_of
from runner.weights.migration import upgraded

log = logging.getLogger(__name__)

_BUDGET = ("epochs", "steps", "time")
# Of a resume's other settings, only these hold where nothing is left to train: the rest never shaped the result.
_PLACEMENT = ("device", "workers", "dataset.root", "dataset.name", "config_dir", "logger")


@dataclass(frozen=True)
class Request:
    config: Config
    values: Values  # the config as plain values, for checkpoints
    overrides: list[str]
    folder: Path
    checkpoint: Path | None = None  # to resume from
    is_complete: bool = False  # it is the end of the run that the folder holds
    has_stalled: bool = False  # it has spent early stopping's patience
    is_compared: bool = False  # with a sweep's other jobs, so that its score helps to choose
    is_searched: bool = False  # its score also steers the sweep
    draws_pictures: bool = True
    left_open: frozenset[str] = frozenset()  # the keys that a preset may choose
    began: float = 0.0  # on the monotonic clock

    def with_values(self, values: Values) -> "Request":
        return replace(self, config=load_config(values), values=values)

    @property
    def named(self) -> set[str]:
        """The keys that the command gives."""
        return set(map(key_of, self.overrides))


def new_request(values: Values, overrides: list[str], folder: Path, left_open: frozenset[str] = frozenset()) -> Request:
    named = set(map(key_of, overrides))
    if {"epochs", "steps"} & named == {"epochs"}:
        values["steps"] = None  # the command line's budget wins over a recipe's
    if {"epochs", "steps"} & named and "time" not in named:
        values["time"] = None
    keeps_images, names_data = False, bool(named & {"dataset", "recipe"})
    if values["weights"] is not None and (inherited := _from_weights(values, overrides)) is not None:
        values = inherited
        if not names_data and values["dataset"].get("augment", {}).get("min_area") == AugmentOptions.min_area:
            left_open |= {"dataset.augment.min_area"} - named  # crops that suit only a long run from scratch
        keeps_images = values["mode"] not in ("train", "plan") or not names_data
    elif values["model"].get("pretrained") and values["mode"] in ("predict", "export") and not names_data:
        # The head has ImageNet's classes, and the images will be a user's own photos.
        given = {key: value for key, value in values["dataset"].items() if f"dataset.{key}" in named}
        values["dataset"] = option_values("dataset", "imagenet") | {"pixels": "seen"} | given
    config = load_config(values)
    if config.is_pretrained and not keeps_images:
        values = _with_published_preprocessing(values, config, named)
    values = with_absolute_paths(saved.with_defaults(values), config)
    if values["preset"] == AUTO:
        values["preset"], left_open = _preset_for(config, named), left_open | {"preset"}
    left_open -= {"model.kind"} if config.weights else set()
    return Request(load_config(values), values, overrides, folder, left_open=left_open)


def _preset_for(config: Config, named: set[str]) -> str:
    # A recipe is a whole protocol, and so is another tool's run. The presets know only our tasks and strategies.
    is_spelt_out = "recipe" in named or config.start_epoch
    if config.mode not in ("train", "plan") or is_spelt_out or config.user_classes.keys() & {"task", "sparse"}:
        return "none"
    if config.origin is None or config.sparse.kind in ("width", "depth", "compound"):  # new units start from scratch
        return "scratch"
    return "finetune" if config.sparse.kind in ("none", "resolution") else "recovery"


def _from_weights(values: Values, overrides: list[str]) -> Values | None:
    """With the model and data of the run that wrote `weights=`. None for another tool's file."""
    path = Path(values["weights"]).expanduser()
    if not path.exists():
        raise UserError(f"weights={path} does not exist. Give a checkpoint, a weights file or a run's folder.")
    from runner.weights.read import read_weights

    stored, recorded = read_weights(path, or_graph=values["mode"] in ("eval", "predict")), {}
    # The file stands without a record beside it.
    with suppress(OSError, AttributeError, TypeError, ValueError, yaml.YAMLError, OmegaConfBaseException):
        recorded = recorded_config(path if path.is_dir() else path.parent)
    if stored.graph:
        return _for_graph(stored, recorded, values, overrides)
    if stored.config is None:
        return None
    return saved.values_for_weights(with_paths_of(stored.config, recorded), stored.data, values, overrides)


def _for_graph(stored: Any, recorded: Values, values: Values, overrides: list[str]) -> Values:
    """An ONNX file is its own model, in its own precision."""
    named = set(map(key_of, overrides))
    for group, option in (("device", "cpu"), ("amp", "O0")):
        if group in named and values[group].get("kind") not in (option, "auto"):
            raise UserError(f"onnxruntime runs weights={values['weights']} as it is, on the CPU. Leave {group}= out.")
        values = values | {group: values[group] | {"kind": option}}
    config = stored.config and with_paths_of(stored.config, recorded)
    if config is None and recorded.get("mode") == "export":  # a file with no record, in the folder that it came in
        config = upgraded({"format_version": 2, "config": recorded})["config"]
    if config is not None:
        return saved.values_for_weights(config | {"model": values["model"]}, stored.data, values, overrides)
    return values | {"dataset": values["dataset"] | saved.preprocessing(stored.data, named)} if stored.data else values


def _with_published_preprocessing(values: Values, config: Config, named: set[str]) -> Values:
    """A key keeps its value if the command names it, or if a recipe or the user's own YAML has changed it."""
    from runner.data.catalog import describe
    from runner.models.published import published_preprocessing

    options, usual = config.dataset, option_values("dataset", config.dataset.kind)

    def is_free(key: str) -> bool:
        return f"dataset.{key}" not in named and values["dataset"].get(key, usual[key]) == usual[key]

    theirs = published_preprocessing(config.model.kind, config.model.name)
    height, width = theirs.size if is_free("image_size") or options.size is None else options.size
    channels = info.input_shape[0] if (info := describe(options)) else options.channels or 3
    wanted: dict[str, Any] = {
        "image_size": height if height == width else [height, width],
        "resize": theirs.resize_for(height),
        "crop_mode": theirs.crop_mode,
        "interpolation": theirs.interpolation,
        **theirs.scaling_for(channels),
    }
    taken = {key: value for key, value in wanted.items() if is_free(key)}
    log.info("Preparing the images as published: %s", " ".join(f"{key}={shown(taken[key])}" for key in taken))
    return values | {"dataset": values["dataset"] | taken | {"channels": channels}}


def resume_request(composed: Values, overrides: list[str], folder: Path) -> Request:
    if composed["mode"] != "train":
        raise UserError(f"resume= continues training. For mode={composed['mode']}, give the run as weights= instead.")
    checkpoint = find_checkpoint(composed["resume"])
    from runner.training.checkpoint import read_checkpoint

    earlier, state = read_checkpoint(checkpoint)
    before, progress, stages = saved.with_defaults(earlier.config), state.progress, earlier.stages
    values = saved.resumed_values(before, earlier.overrides, composed, overrides)
    # A checkpoint alone never chooses code to run: the run's own YAML, or the command line, must name it too.
    if unvouched := set(saved.targets(values)) - set(saved.targets([recorded_config(checkpoint.parent), composed])):
        raise UserError(
            f"This checkpoint uses the class {min(unvouched)}. Keep it in its run folder, or name the class on the "
            "command line with --config-dir."
        )
    config = load_config(values, resumed=True)
    values = with_absolute_paths(values, config)
    saved.check_changes(before, values, config)
    changed = dict(saved.differences(before, values))

    if same_budget := not changed.keys() & _BUDGET:
        is_over = (progress.stage + 1, progress.stage_step) == (len(stages), stages[-1].steps)
    elif config.time is not None:
        is_over = False
    else:
        is_over = config.epochs == progress.epoch if config.steps is None else config.steps == progress.step
    patiences = config.early_stopping.patience, before["early_stopping"]["patience"]
    has_stalled = progress.stage + 1 == len(stages) and all(map(progress.has_stalled, patiences))
    has_stalled = has_stalled and "objective" not in changed  # a new one starts the count again

    given = [it for it in overrides if any(f"{key}.".startswith(f"{key_of(it)}.") for key in changed)]
    if (is_over or has_stalled) and not progress.tally.batches:
        given = [it for it in given if key_of(it) in _BUDGET or key_of(it).startswith(_PLACEMENT)]
        values = saved.resumed_values(before, earlier.overrides, values, given)
    saved.announce_changes(before, values)
    is_complete = (has_stalled or (is_over and same_budget)) and has_same_content(checkpoint, folder / LATEST)
    all_given = _combined(earlier.overrides, given, before)
    return Request(load_config(values, resumed=True), values, all_given, folder, checkpoint, is_complete, has_stalled)


def _combined(first: list[str], later: list[str], config: Values) -> list[str]:
    """One command with the run's present settings. A resume has put ++ before keys that it could not yet know."""
    known = OmegaConf.create(config)
    later = [it.lstrip("+") if OmegaConf.select(known, key_of(it), default=...) is not ... else it for it in later]
    return [*(it for it in first if key_of(it) not in map(key_of, later)), *later]
