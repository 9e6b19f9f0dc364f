"""A run's config as an export holds it: without anything that names a place on the user's machine."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from runner.config.record import recorded_config

# The runner makes its own paths absolute. One may also follow a scheme, as in file:///data or local-dir:/models.
_ABSOLUTE = re.compile(r"(^|:)(~|[/\\])")
_IDENTITY = ("_target_", "kind")


def without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Each path is None. The tracker goes too, whose settings name the user's servers and accounts."""
    return _cleared(config) | ({"logger": {"kind": "none"}} if "logger" in config else {})


def _cleared(value: Any, is_users: bool = False) -> Any:
    """Any text among the arguments of a user's class may be a path, and none of them is ever read from a file."""
    if isinstance(value, Mapping):
        is_users = is_users or "_target_" in value
        return {key: _cleared(item, is_users and key not in _IDENTITY) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleared(item, is_users) for item in value]
    return (
        None if isinstance(value, Path) or (isinstance(value, str) and (is_users or _ABSOLUTE.search(value))) else value
    )


def with_local_data(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """While an export lies in the folder that it was written to, that folder's record says where its data is."""
    try:
        recorded = recorded_config(folder)
        ours, theirs = config["dataset"], recorded["dataset"]
        if recorded["mode"] != "export" or "_target_" in ours or ours["kind"] != theirs["kind"]:
            return config
        cleared = [key for key, value in ours.items() if value is None and _ABSOLUTE.search(str(theirs.get(key)))]
    except (OSError, AttributeError, LookupError, TypeError, ValueError, yaml.YAMLError, OmegaConfBaseException):
        return config  # the file stands without a record
    return config | {"dataset": ours | {key: theirs[key] for key in cleared}}
