"""What a trained model takes and gives, for the modes that must work without its training data."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, cast

from runner.data.catalog import describe, stored_description
from runner.data.decoding import LEVELS
from runner.data.folders.imagenet import imagenet_ids
from runner.data.options import DatasetOptions
from runner.data.source import DataInfo
from runner.data.unlabelled import Preprocessing
from runner.run.models import starting_weights
from runner.run.rank import Run
from runner.run.request import Request
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

_SETTINGS = ("image_size", "resize", "crop_mode", "interpolation", "mean", "std", "pixels", "white_level")
# These come as arrays, upright and in 8 bits, so a file must first be made so.
_WITHOUT_FILES = ("sample", "mnist", "fashion_mnist", "cifar10", "cifar100", "synthetic")
_FULL_16_BITS = 65535


@dataclass(frozen=True)
class InputSpec:
    source: WeightsFile  # with what the command has changed or added in its `config`, `data` and `image_size`
    info: DataInfo
    preprocessing: Preprocessing | None  # None: the inputs are no images, or nothing says how they were prepared


def input_spec(run: Run) -> InputSpec:
    """From the file's own record, or else the config, and from the disk only if neither tells."""
    request, dataset, named = run.request, run.config.dataset, run.request.named
    source = cast(WeightsFile, starting_weights(run.config))
    own_class = (source.config or {}).get("dataset", {}).get("_target_")
    if "input_shape" not in (source.data or {}):
        info = _named_data(run, source)
        if own_class and not {"dataset", "recipe"} & named:
            return InputSpec(source, info, None)  # the config holds the default dataset, not these weights'
        names = {} if source.classes else {"classes": list(info.classes)}
        data = (source.data or {}) | stored_description(info, dataset) | names
        source = replace(source, data=data, config=source.config or request.values)
    source = _as_commanded(source, request, [key for key in _SETTINGS if f"dataset.{key}" in named])
    data = source.data or {}
    shape = tuple(data["input_shape"])
    info = DataInfo(shape, source.classes or tuple(data.get("classes", ())), 0, 0, sample=data.get("sample"))
    if not shape:
        return InputSpec(source, info, None)
    if own_class:
        log.warning(
            "These weights were trained on %s, a dataset class of your own. Images are taken to be scaled to 0..1 and "
            "normalised with mean %s and std %s. Whatever else that class does to them is not known.",
            *(own_class, data["mean"], data["std"]),
        )
    pixels = "seen" if dataset.kind in _WITHOUT_FILES and not own_class else dataset.pixels
    levels = {key: data[key] for key in LEVELS if key in data}
    levels["white_level"] = dataset.white_level or data.get("white_level") or _FULL_16_BITS
    reading: tuple[Any, ...] = pixels, levels if pixels == "seen" else {}, source.image_size, dataset.reader_version
    sizing = {key: data[key] for key in ("resize", "crop_mode", "interpolation") if key in data}
    options = DatasetOptions("custom", mean=tuple(data["mean"]), std=tuple(data["std"]), **sizing)
    return InputSpec(source, info, Preprocessing(shape, options, *reading))


def _named_data(run: Run, source: WeightsFile) -> DataInfo:
    dataset = run.config.dataset
    if (info := describe(dataset)) is None:
        with closing(run.open_data("score", source)) as data:
            return data.info
    is_imagenet = dataset.kind == "imagenet" and len(info.classes) == len(imagenet_ids())
    return replace(info, classes=imagenet_ids()) if is_imagenet else info


def _as_commanded(source: WeightsFile, request: Request, keys: list[str]) -> WeightsFile:
    """With the command's values for those of the dataset's keys."""
    dataset, data, config = request.config.dataset, dict(source.data or {}), source.config or {}
    if not (keys and data["input_shape"]):
        return source
    channels, height, _ = data["input_shape"]
    if "image_size" in keys and dataset.size:
        source, height = replace(source, image_size=None), dataset.size[0]
        data["input_shape"] = [channels, *dataset.size]
    if {"image_size", "resize"} & set(keys):
        dataset.check_resize(height)
        data["resize"], keys = dataset.resize_for(height), [*keys, "resize"]
    for key in keys:
        if key in ("mean", "std"):
            data[key] = dataset.by_channel(key, channels)
        elif key in ("crop_mode", "interpolation", "white_level"):
            data[key] = getattr(dataset, key)
    if (section := config.get("dataset", {})).get("kind") == dataset.kind:
        config = config | {"dataset": section | {key: request.values["dataset"].get(key) for key in keys}}
    return replace(source, data=data, config=config)
