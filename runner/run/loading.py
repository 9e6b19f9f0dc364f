"""`runner.load_model`: a trained model for the caller's own program."""

import os
from pathlib import Path

import torch
from torch import nn

from runner.config.groups import GROUPS
from runner.errors import UserError
from runner.models.arguments import data_arguments
from runner.models.blank import BlankWeights
from runner.sparse.structure.architecture import apply_architecture
from runner.utils.typed import checked
from runner.utils.user_classes import accepted
from runner.weights import pt2_file
from runner.weights.export import FILE_NAMES
from runner.weights.fit import load_weights
from runner.weights.model_spec import blueprint_of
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
    if (tensors := source.ema if ema else source.tensors) is None:
        raise UserError(f"{path} has no moving average. Leave ema= out, or give a run that had ema.decay set.")
    if model is None:
        model = _plain_model(path, source)
    apply_architecture(model, source.architecture)
    load_weights(model, tensors, replace_head=False)
    return model.eval()


def _read(path: Path) -> WeightsFile:
    exported = [path / name for name in FILE_NAMES.values() if (path / name).is_file()]
    if exported and all(file.suffix != ".safetensors" for file in exported):
        path = max(exported, key=lambda file: file.suffix == ".pt2")
    return pt2_file.read_without_code(path) if path.suffix == ".pt2" else read_weights(path)


def _plain_model(path: Path, source: WeightsFile) -> nn.Module:
    group = GROUPS["model"]
    try:
        if (blueprint := blueprint_of(source)) is None:
            raise UserError(f"{path} does not say which model its weights belong to. {_PASS_IT}")
        section, shape, classes = dict(blueprint["model"]), blueprint["input_shape"], blueprint["num_classes"]
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: its record of the model cannot be read. {_PASS_IT}") from error
    if "_target_" in section:
        raise UserError(
            f"{path} is of the class {section['_target_']}, and a file may not choose code to run. {_PASS_IT}"
        )
    if (kind := str(section.get("kind"))) not in group.options:
        raise UserError(f"{path} is of model={kind}, which this runner does not have. Upgrade runner.")
    if shape is None:
        raise UserError(f"{path} does not record the shape of its inputs. {_PASS_IT}")
    options, builder = checked(group.settings(kind), section, "model"), group.builder(kind)
    offered = {**vars(options), "options": options, **data_arguments(shape, classes)}
    with torch.random.fork_rng(devices=[]), BlankWeights():
        built: nn.Module = builder(**accepted(builder, offered))
    return built.to("cpu", torch.float32)
