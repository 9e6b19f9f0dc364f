"""What it takes to build a file's plain model: the `model` group, the images' shape and the number of classes."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.weights.portable import without_paths
from runner.weights.read import WeightsFile


def new_blueprint(model: Mapping[str, Any], input_shape: Sequence[int] | None, num_classes: int) -> dict[str, Any]:
    """Plain values. A user's class leaves only its name, since its arguments may be paths."""
    section = {"_target_": model["_target_"]} if "_target_" in model else without_paths(model)
    return {"model": section, "input_shape": input_shape and list(input_shape), "num_classes": num_classes}


def blueprint_of(source: WeightsFile) -> dict[str, Any] | None:
    """An export's own, or else what the run's config says. None for another tool's file."""
    if source.blueprint is not None or source.config is None:
        return source.blueprint
    return new_blueprint(source.config["model"], (source.data or {}).get("input_shape"), len(source.classes or ()))
