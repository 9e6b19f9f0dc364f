"""Combines the config stored in a checkpoint with what the command line says now."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.config.catalog import kept_defaults, kind_defaults
from runner.config.groups import GROUPS
from runner.config.overrides import key_of
from runner.config.schema import Config
from runner.errors import UserError
from runner.utils.typed import default_values, filled, is_resumable, shown

log = logging.getLogger(__name__)
Values = dict[str, Any]

_SAME_STATE = ({"sgd", "npu_fused_sgd"}, {"adam", "npu_fused_adam"})
_TABLES = ("train_labels", "val_labels")
_IDENTITY = ("kind", "name", "_target_")


def with_defaults(values: Values) -> Values:
    """With every setting spelt out, so that a stored config never depends on a later release's defaults."""
    defaults = default_values(Config)
    for group, table in GROUPS.items():
        if "_target_" in (section := values[group]):
            defaults[group] = kept_defaults(group)
        elif section.get("kind") in table.options:
            defaults[group] = kind_defaults(group, section["kind"])
    return filled(values, defaults)


def resumed_values(saved: Values, saved_overrides: list[str], composed: Values, overrides: list[str]) -> Values:
    """The config of a resumed run. Raises UserError for a change that the checkpoint cannot take."""
    if any(key_of(override) == "recipe" and override not in saved_overrides for override in overrides):
        raise UserError("A resumed run keeps its recipe. Leave recipe= out, or start a new run with weights=.")
    values = _overlay(saved, composed, [override for override in overrides if key_of(override) != "resume"])
    for key in _TABLES:
        if f"dataset.{key}" not in map(key_of, overrides) and (table := _table_under_root(key, saved, values)):
            values["dataset"][key] = table
    values["config_dir"] = composed.get("config_dir") or saved.get("config_dir")
    if (values["time"] is None) != (saved["time"] is None):
        raise UserError("A resumed run keeps its kind of budget. Leave time= out, or start a new run with weights=.")
    if saved["time"] is not None and (values["epochs"], values["steps"]) != (saved["epochs"], saved["steps"]):
        raise UserError(f"This run's budget is time={saved['time']}, so epochs and steps have no effect. Change time.")
    if values["epochs"] != saved["epochs"] and values["steps"] is not None:
        raise UserError(f"This run's budget is steps={values['steps']}, so epochs has no effect. Change steps.")
    return values


def check_changes(saved: Values, values: Values, config: Config) -> None:
    """Refuses the differences that a resumed run cannot take."""
    for key, (old, new) in differences(saved, values):
        allowed = is_resumable(config, key)
        if key in ("optimizer.kind", "optimizer._target_"):
            allowed = {old, new} in _SAME_STATE
        if not allowed:
            name = key.removesuffix(".kind")
            raise UserError(
                f"This run has {name}={shown(old)} and cannot resume with {name}={shown(new)}. "
                "Leave that out, or start a new run from its weights with weights=FOLDER."
            )


def announce_changes(saved: Values, values: Values) -> None:
    for key, (old, new) in differences(saved, values):
        log.info("Resuming with %s=%s (it was %s)", key.removesuffix(".kind"), shown(new), shown(old))


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each key whose value differs, with both values; a group's identity comes before its other keys."""
    for key in sorted(old.keys() | new.keys(), key=lambda name: (name not in _IDENTITY, name != "model", name)):
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from differences(before, after, f"{prefix}{key}.")
        elif before != after and prefix + key != "resume":
            yield prefix + key, (before, after)


def values_for_weights(saved: Values, data: Values | None, composed: Values, overrides: list[str]) -> Values:
    """`composed`, with the model, data and task of the run that wrote the weights unless the command names others."""
    named = {key_of(override) for override in overrides}
    if "recipe" in named:
        return composed
    if saved["task"].get("kind") in GROUPS["task"].options and "_target_" not in saved["task"]:
        # A teacher and class weights were that run's help, and are no part of the model.
        saved = saved | {"task": kind_defaults("task", "classification")}
    inherited = _overlay(saved, composed, overrides)
    scoring = composed["mode"] in ("eval", "export", "predict")
    for key in _TABLES:
        if f"dataset.{key}" not in named and inherited["dataset"].get(key) and inherited["dataset"].get("root"):
            # Its rows would mislabel other images of the same names.
            inherited["dataset"][key] = _table_under_root(key, saved, inherited)
    if not scoring and named & {"dataset.root", "dataset.name"} and "dataset.reader_version" not in named:
        inherited["dataset"].pop("reader_version", None)  # a new run on other images reads them as any other does
    if "dataset.image_size" in named and "dataset.resize" not in named and inherited["dataset"].get("resize"):
        inherited["dataset"]["resize"] = _resize_at(inherited["dataset"]["image_size"], saved)
    values = dict(composed)
    for group in ("model", "dataset", "task"):
        if group in named and not scoring:
            continue
        if "_target_" in inherited[group] and inherited[group]["_target_"] != composed[group].get("_target_"):
            # Following it would let a weights file choose code to run.
            if group == "dataset" and composed["mode"] in ("export", "predict"):
                continue
            raise UserError(
                f"These weights come from a run with its own {group} class, {inherited[group]['_target_']}. "
                f"Name it on the command line: --config-dir FOLDER {group}=NAME."
            )
        values[group] = _without_new_targets(inherited[group], composed[group])
        if group not in named and values[group] != composed[group]:
            log.info("Using the %s of the run that wrote the weights: %s", group, label(values[group]))
    if scoring and "seed" not in named:
        values["seed"] = saved["seed"]  # it draws the validation split of data that the weights do not know
    kinds = [values["dataset"].get("kind"), saved["dataset"].get("kind")]
    if scoring and data and kinds[0] != kinds[1] and not targets([values["dataset"], saved["dataset"]]):
        values["dataset"] = values["dataset"] | preprocessing(data, named)
    return values


def _resize_at(size: Any, saved: Values) -> Any:
    """The stored `resize` keeps its proportion if it is a publisher's, or if it could not stay as it is."""
    resize, sizes = saved["dataset"].get("resize"), (saved["dataset"].get("image_size"), size)
    old, new = (it[0] if it and isinstance(it, list | tuple) else it for it in sizes)
    if resize and old and isinstance(new, int) and (saved["model"].get("pretrained") or resize < new):
        return resize * new // old
    return resize


def _table_under_root(key: str, saved: Values, values: Values) -> str | None:
    """The stored run's label file if the root is the same, or else the file in its place under the new root."""
    table, old, new = saved["dataset"].get(key), saved["dataset"].get("root"), values["dataset"].get("root")
    if not (table and old and new):
        return None
    if (root := Path(str(new)).expanduser().resolve()) == Path(old).resolve():
        return str(table)
    if key == "val_labels" and root.is_relative_to(Path(old).resolve()) and "val" in root.name.lower():
        return str(table)  # the root is the validation folder itself
    moved = (root / os.path.relpath(table, old)).resolve()
    return str(moved) if moved.is_file() and moved != Path(table).resolve() else None


def preprocessing(data: Values, named: set[str]) -> Values:
    """Other images must reach the model as its own did, whatever is usual for their dataset."""
    channels, height, width = data["input_shape"]
    side = height if height == width else [height, width]
    own = {"channels": channels, "image_size": side} | {key: data[key] for key in ("interpolation", "mean", "std")}
    own["crop_mode"] = data.get("crop_mode", "center")
    if "dataset.image_size" not in named:
        own["resize"] = data["resize"]
    kept = {key: value for key, value in own.items() if f"dataset.{key}" not in named}
    log.info("Preparing the images as the model's own: %s", " ".join(f"{key}={shown(kept[key])}" for key in kept))
    return kept


def label(section: Mapping[str, Any]) -> str:
    """A group's option in a word."""
    return str(section.get("_target_") or section.get("name") or section.get("kind"))


def targets(values: Any) -> list[str]:
    """Every `_target_` in a config, at any depth."""
    if isinstance(values, Mapping):
        return ([str(values["_target_"])] if "_target_" in values else []) + targets(list(values.values()))
    return [target for item in values for target in targets(item)] if isinstance(values, list | tuple) else []


def _without_new_targets(inherited: Values, composed: Values) -> Values:
    # A user's class takes its arguments from the user's YAML, never from the file.
    return composed if targets(inherited) else inherited


def _overlay(saved: Values, composed: Values, overrides: list[str]) -> Values:
    """`saved` with each key that the command line names set to its composed value."""
    values = copy.deepcopy(saved)
    keys = [key_of(override) for override in overrides]
    for group in GROUPS:
        if group in keys and any(composed[group].get(key) != saved[group].get(key) for key in _IDENTITY):
            same_keys = group in ("optimizer", "scheduler")
            shared = {key: value for key, value in saved[group].items() if same_keys and key in composed[group]}
            identity = {key: composed[group][key] for key in _IDENTITY if key in composed[group]}
            values[group] = copy.deepcopy(composed[group]) | shared | identity
    for key in keys:
        *parents, leaf = key.split(".")
        if key in GROUPS or (parents or [leaf])[0] not in composed:
            continue
        source, destination = composed, values
        for parent in parents:
            source, destination = source[parent], destination.setdefault(parent, {})
        if leaf in source:
            destination[leaf] = source[leaf]
    return values
