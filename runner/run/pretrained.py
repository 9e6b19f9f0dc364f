"""Puts a pretrained model's preprocessing into a new run's config, where every later use of the run finds it."""

import dataclasses
import logging
from typing import Any

import yaml

from runner.config.catalog import option_files
from runner.config.load import load_config
from runner.config.overrides import key_of
from runner.data.catalog import describe
from runner.data.options import DatasetOptions
from runner.models.published import published_preprocessing
from runner.utils.typed import shown

log = logging.getLogger(__name__)


def with_published_preprocessing(values: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """A key keeps its value if the command names it, or if a recipe or the user's own YAML has changed it."""
    config, named = load_config(values), set(map(key_of, overrides))
    options, usual = config.dataset, dataclasses.asdict(DatasetOptions())
    if file := option_files("dataset").get(options.kind):
        usual |= yaml.safe_load(file.read_bytes())

    def is_free(key: str) -> bool:
        return f"dataset.{key}" not in named and values["dataset"].get(key, usual[key]) == usual[key]

    theirs = published_preprocessing(config.model.kind, config.model.name)
    height, width = theirs.size if is_free("image_size") or options.size is None else options.size
    channels = info.input_shape[0] if (info := describe(options)) else options.channels or 3
    wanted: dict[str, Any] = {"image_size": height if height == width else [height, width]}
    wanted |= {
        "resize": theirs.resize_for(height),
        "interpolation": theirs.interpolation,
        **theirs.scaling_for(channels),
    }
    taken = {key: value for key, value in wanted.items() if is_free(key)}
    log.info("Preparing the images as published: %s", " ".join(f"{key}={shown(taken[key])}" for key in taken))
    return values | {"dataset": values["dataset"] | taken | {"channels": channels}}
