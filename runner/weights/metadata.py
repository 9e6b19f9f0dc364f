"""What an export says of its model and its run, without anything that names a place on the user's machine."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# The runner makes its own paths absolute. One may also follow a scheme, as in file:///data or local-dir:/models.
_ABSOLUTE = re.compile(r"(^|:)(~|[/\\])")
_IDENTITY = ("_target_", "kind")


def new_model_spec(model: Mapping[str, Any], input_shape: Sequence[int] | None, num_classes: int) -> dict[str, Any]:
    """What it takes to build the plain model. A user's class leaves only its name, since its arguments may be paths."""
    section = {"_target_": model["_target_"]} if "_target_" in model else without_paths(model)
    return {"model": section, "input_shape": input_shape and list(input_shape), "num_classes": num_classes}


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
    may_be_path = isinstance(value, str) and (is_users or _ABSOLUTE.search(value))
    return None if may_be_path or isinstance(value, Path) else value


def with_paths_of(config: dict[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """While an export lies in the folder that it was written to, the config `recorded` there says where its data is."""
    ours, theirs = config.get("dataset", {}), recorded.get("dataset", {})
    if recorded.get("mode") != "export" or "_target_" in ours or ours.get("kind") != theirs.get("kind"):
        return config
    cleared = [key for key, value in ours.items() if value is None and _ABSOLUTE.search(str(theirs.get(key)))]
    return config | {"dataset": ours | {key: theirs[key] for key in cleared}}
