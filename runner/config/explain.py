"""Rewrites Hydra's composition errors as a line that names the nearest valid choice."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.errors import MissingConfigException

from runner.config.catalog import option_files
from runner.config.groups import GROUPS
from runner.config.schema import Config
from runner.errors import suggest
from runner.utils.typed import field_types


def explain(error: Exception, config_dir: Path | None) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        options = error.options or list(option_files(group, config_dir))
        # `amp=02` has a zero where the level has a letter.
        return f"There is no {group}={name}. {suggest(re.sub(r'^0?(?=[0-3]$)', 'O', name), options)}"
    if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", text):
        return _unknown_key(unknown[1])
    if ambiguous := re.match(r"(?:Ambiguous value for argument|Sweep parameters) '(.*)'", text):
        return f"{ambiguous[1]} gives several values. Add -m to sweep over them, or write a list in brackets."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return " ".join(f"{text.partition('Config search path')[0]} {cause}".split())


def _unknown_key(key: str) -> str:
    owners: dict[str, list[str]] = {}
    for group, table in GROUPS.items():
        for kind in table.options:
            for name in _keys(table.settings(kind), f"{group}."):
                owners.setdefault(name, []).append(kind)
    if key in owners:
        group = key.partition(".")[0]
        return f"{key} does not apply to the {group} chosen. It belongs to {group}={' or '.join(owners[key])}."
    known = [*(name for name in _keys(Config, "") if name != "user_classes"), *owners, "recipe", "search"]
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = f"Did you mean {same_leaf[0]}?" if same_leaf else suggest(key, known)
    return f"There is no setting {key}. {nearest or 'Run with --cfg job to see them all.'}"


def _keys(options: Any, prefix: str) -> Iterator[str]:
    for name, annotation in field_types(options).items():
        if dataclasses.is_dataclass(annotation) and name not in GROUPS:
            yield from _keys(annotation, f"{prefix}{name}.")
        elif name != "kind":
            yield prefix + name
