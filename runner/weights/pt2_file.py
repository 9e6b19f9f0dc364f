"""A `torch.export` program, which runs with only torch installed."""

import inspect
import json
import logging
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError, first_line
from runner.utils.model_calls import ModelInputs, as_arguments, call
from runner.weights.migration import FORMAT_VERSION, upgraded
from runner.weights.read import WeightsFile
from runner.weights.signature import Runtime, Signature, compare
from runner.weights.unpickle import load_without_code

log = logging.getLogger(__name__)

_RECORD = "runner.json"
_CURE = "Leave torch_export out of export.formats."


class _Logits(nn.Module):
    """A model's own class of output would have to be importable wherever the file is loaded."""

    def __init__(self, model: nn.Module, graph: Signature) -> None:
        super().__init__()
        self.model = model

        def forward(*tensor: Tensor, **named: Tensor) -> Tensor:
            return graph.logits(model(*tensor, **named))

        # torch writes a program that it cannot load unless each input is a parameter by name.
        names = graph.named(graph.example)
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward


def write_checked(model: nn.Module, graph: Signature, path: Path, source: WeightsFile) -> None:
    """Writes a program that is called as the model is, at any batch size, and returns the logits."""
    record: dict[str, Any] = {
        "architecture": source.architecture,
        "classes": source.classes,
        "blueprint": source.model_spec,
    }
    record["format_version"] = FORMAT_VERSION
    record["dtypes"] = {name: str(value.dtype).removeprefix("torch.") for name, value in model.state_dict().items()}
    try:
        wrapped = _Logits(model, graph).eval()
        with warnings.catch_warnings(action="ignore"), path.open("wb") as file:
            torch.export.save(_traced(wrapped, graph.probe(2)), file, extra_files={_RECORD: json.dumps(record)})
        run = open_runtime(path)
        with torch.no_grad():
            checks = [compare(run(inputs), call(wrapped, inputs)) for inputs in map(graph.probe, (3, 1))]
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the exporter raises many types
        raise UserError(
            f"torch.export cannot write this model for any batch size: {first_line(error)}. {_CURE}"
        ) from error
    difference = max(difference for difference, _ in checks)
    if not all(agrees for _, agrees in checks):
        raise UserError(f"The torch.export program's logits differ by {difference:.2g}, so it was not kept. {_CURE}")
    log.info(f"torch.export: the program's logits are within {difference:.1e} of the model's.")


def open_runtime(path: Path) -> Runtime:
    """Only for a file that this process wrote: torch's loader runs what a file tells it to."""
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        program = torch.export.load(file).module()
    return lambda inputs: call(program, inputs)


def read_without_code(path: Path) -> WeightsFile:
    """The weights and our record, from the archive's plain data. Its program is not looked at."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (found := next((name for name in archive.namelist() if name.endswith(f"/{_RECORD}")), None)) is None:
                raise UserError(f"{path} was not written by mode=export. If you trust it, use torch.export.load.")
            record = json.loads(archive.read(found))
            if record["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer runner. Upgrade runner.")
            root = zipfile.Path(archive, "".join(f"{part}/" for part in found.split("/")[:-2]))
            tensors = _weights(root, record["dtypes"])
        return WeightsFile(tensors, architecture=dict(record["architecture"]), model_spec=upgraded(record)["blueprint"])
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged ({first_line(error)}). Copy or export it again.") from error


def _traced(model: nn.Module, inputs: ModelInputs) -> torch.export.ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for tensor in inputs.values() if isinstance(inputs, dict) else [inputs]:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, *as_arguments(inputs), dynamic_shapes=shapes, strict=False)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it names files on this machine
    return program


def _weights(root: zipfile.Path, dtypes: dict[str, str]) -> dict[str, Tensor]:
    """torch 2.7 and 2.8 each keep a pickled state_dict in a place of their own; later ones keep raw tensors."""
    folder = root / "data" / "weights"
    for pickled in (root / "serialized_state_dict.pt", folder / "model.pt"):
        if pickled.exists():
            state = load_without_code(pickled)
            return {name: state[f"model.{name}"].detach() for name in dtypes}
    entries = json.loads((folder / "model_weights_config.json").read_bytes())["config"]
    return {name: _tensor(folder, entries[f"model.{name}"], kind) for name, kind in dtypes.items()}


def _tensor(folder: zipfile.Path, entry: dict[str, Any], dtype: str) -> Tensor:
    meta, raw = entry["tensor_meta"], (folder / entry["path_name"]).read_bytes()
    if entry["use_pickle"]:
        raise ValueError(f"{entry['path_name']} is a pickle")
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    flat = torch.frombuffer(bytearray(raw), dtype=getattr(torch, dtype))
    return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
