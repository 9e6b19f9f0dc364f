"""Trained models from files: for `runner.load_model`, for `weights=` and for a teacher."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.config.groups import GROUPS
from runner.config.load import group_options
from runner.config.schema import Config
from runner.errors import UserError
from runner.models.blank import BlankWeights
from runner.models.published import for_grey_images, published_weights
from runner.run.build import build_built_in, model_arguments
from runner.sparse.structure.architecture import apply_architecture
from runner.weights import pt2_file
from runner.weights.export import FILE_NAMES
from runner.weights.fit import load_weights
from runner.weights.metadata import new_model_spec
from runner.weights.read import WeightsFile, read_weights

_PASS_IT = "Build the model at its full size, and pass it in: load_model(path, model=MODEL)."


def load_model(path: str | os.PathLike[str], *, model: nn.Module | None = None, ema: bool = False) -> nn.Module:
    """The model of a run folder, a checkpoint or an export, in evaluation mode, as growth or pruning left it.

    A built-in model comes in fp32 on the CPU. A file never chooses code to run, so for any other class pass an instance
    at full size as `model`: it is resized in place, filled and returned. `ema` takes the weights' moving average.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise UserError(f"model= takes an instance of torch.nn.Module, not {model!r}. {_PASS_IT}")
    path = Path(path).expanduser()
    source = _read(path)
    if ema:
        if source.ema is None:
            raise UserError(f"{path} has no moving average. Leave ema= out, or give a run that had ema.decay set.")
        source = replace(source, tensors=source.ema)
    return load_into(_model_named_by(path, source) if model is None else model, source)


def load_into(model: nn.Module, source: WeightsFile) -> nn.Module:
    """Gives a plain model the file's shape and weights."""
    apply_architecture(model, source.architecture)
    load_weights(model, source.tensors, replace_head=False)
    return model.eval()


def blank_model(section: Mapping[str, Any], input_shape: Sequence[int], num_classes: int) -> nn.Module:
    """The built-in model that a stored `model` section describes."""
    with torch.random.fork_rng(devices=[]), BlankWeights():
        model = build_built_in("model", group_options("model", section), **model_arguments(input_shape, num_classes))
    return model.to("cpu", torch.float32)


def starting_weights(config: Config) -> WeightsFile | None:
    """Those of `weights=`, or else the published ones that `model.pretrained` asks for."""
    if config.weights is None:
        if not config.is_pretrained:
            return None
        shape = config.dataset.channels or 3, *(config.dataset.size or ())
        return WeightsFile(published_weights(config.model.kind, config.model.name, shape))
    source = read_weights(Path(config.weights), or_graph=config.mode in ("eval", "predict"))
    if source.config is None and config.is_pretrained and config.dataset.channels == 1:
        return replace(source, tensors=for_grey_images(source.tensors))
    return source


def _read(path: Path) -> WeightsFile:
    exported = [path / name for name in FILE_NAMES.values() if (path / name).is_file()]
    if exported and all(file.suffix != ".safetensors" for file in exported):
        path = max(exported, key=lambda file: file.suffix == ".pt2")
    return pt2_file.read_without_code(path) if path.suffix == ".pt2" else read_weights(path)


def _model_named_by(path: Path, source: WeightsFile) -> nn.Module:
    try:
        if (spec := source.model_spec) is None and source.config is not None:  # an export has its own
            shape = (source.data or {}).get("input_shape")
            spec = new_model_spec(source.config["model"], shape, len(source.classes or ()))
        if spec is None:
            raise UserError(f"{path} does not say which model its weights belong to. {_PASS_IT}")
        section, shape, classes = dict(spec["model"]), spec["input_shape"], spec["num_classes"]
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: its record of the model cannot be read. {_PASS_IT}") from error
    if "_target_" in section:
        raise UserError(
            f"{path} is of the class {section['_target_']}, and a file may not choose code to run. {_PASS_IT}"
        )
    if (kind := str(section.get("kind"))) not in GROUPS["model"].options:
        raise UserError(f"{path} is of model={kind}, which this runner does not have. Upgrade runner.")
    if shape is None:
        raise UserError(f"{path} does not record the shape of its inputs. {_PASS_IT}")
    return blank_model(section, shape, classes)
