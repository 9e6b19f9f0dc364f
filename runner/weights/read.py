"""Reads weights from our own files and from other tools'."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from runner.errors import UserError, first_line
from runner.weights import BEST, LATEST, compact, onnx_file
from runner.weights.migration import FORMAT_VERSION, data_of_graph, upgraded
from runner.weights.unpickle import load_without_code

METADATA_KEY = "runner"  # of the JSON that our safetensors files carry
SPLIT_FILE = "split.json"  # beside an export's ONNX files: the samples that the run trained on and held out
WRAPPER_NAMES = ("module", "_orig_mod")  # what DistributedDataParallel and torch.compile add to keys

_RUN_FILES = (BEST, LATEST, "model.compact.safetensors", "model.safetensors")
_GRAPH_FILES = ("model.onnx", "model.int8.onnx", "model.pt2")
_NEEDS_WEIGHTS = "Give the run that it came from, or an export with safetensors among its export.formats."
_WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net")
_EMA_KEYS = ("ema", "state_dict_ema", "model_ema")


@dataclass(frozen=True)
class WeightsFile:
    tensors: dict[str, Tensor]  # floating-point ones as fp32
    masks: dict[str, Tensor] = field(default_factory=dict)
    ema: dict[str, Tensor] | None = None
    architecture: dict[str, Any] = field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    image_size: int | None = None
    config: dict[str, Any] | None = None
    data: dict[str, Any] | None = field(default=None, kw_only=True)  # the inputs' shape and preprocessing
    model_spec: dict[str, Any] | None = field(default=None, kw_only=True)  # of an export: how to build its plain model
    graph: Path | None = field(default=None, kw_only=True)  # an ONNX file, which has no `tensors` and is run as it is
    # Of another tool's checkpoint, for a run that takes it over.
    momentum: tuple[Tensor, ...] = ()  # SGD's, in the order of the model's parameters
    best_acc1: float | None = None
    stage: int = 0  # of a run's checkpoint

    @property
    def digest(self) -> str:
        """The same for the same weights, in any kind of file."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]

    @property
    def has_imagenet_head(self) -> bool | None:
        """Whether a layer has 1,000 outputs that no other takes in. None if the file names its classes."""
        if self.classes:
            return None
        shapes = [tensor.shape for tensor in self.tensors.values() if tensor.ndim > 1]
        return sum(shape[0] == 1000 for shape in shapes) > sum(shape[1] == 1000 for shape in shapes)


def read_weights(path: Path, *, or_graph: bool = False) -> WeightsFile:
    """Reads a checkpoint, a state_dict, a safetensors file, or the best checkpoint of a run folder."""
    given, path = path, _find(path.expanduser())
    if or_graph and path.suffix == ".onnx":
        return _read_graph(path)
    if path.suffix in (".onnx", ".pt2"):
        raise UserError(f"{path} is a graph for a runtime. {_NEEDS_WEIGHTS}")
    content = _read_safetensors(path) if _is_safetensors(path) else read_torch_file(path)
    tensors = _first_state_dict(content, _WEIGHT_KEYS) or _state_dict(content)
    if tensors is None:
        found = f"the keys {', '.join(map(str, list(content)[:8]))}" if isinstance(content, dict) else "no dictionary"
        raise UserError(f"{path} holds no model weights: it has {found}. Expected a state_dict or a checkpoint.")
    ema = _first_state_dict(content, _EMA_KEYS)
    if "format_version" in content:
        if path.name == LATEST and given.name != LATEST:
            _require_result(path, content)
        return _our_file(path, content, tensors, ema)
    if ema is not None:
        ema = _strip_wrappers({name: tensor for name, tensor in ema.items() if name != "n_averaged"})
    tensors, masks = _fold_torch_pruning(_strip_wrappers(tensors))
    return WeightsFile(tensors, masks, ema, momentum=_momentum(content), best_acc1=_best_score(content))


def read_torch_file(path: Path) -> Any:
    """What `torch.save` wrote, on the CPU. No code in the file runs."""
    _require_file(path)
    if _is_safetensors(path):
        raise UserError(f"{path} is a safetensors file, which holds only weights; pass it as weights=.")
    content = load_without_code(path)
    if isinstance(content, dict) and "format_version" in content:
        return _in_present_format(path, content)
    return content


def _find(path: Path) -> Path:
    if not path.is_dir():
        _require_file(path)
        return path
    for name in (*_RUN_FILES, *_GRAPH_FILES):
        if (path / name).is_file():
            return path / name
    raise UserError(f"The folder {path} has no model_best.pth.tar or checkpoint.pth.tar; name the file itself.")


def _require_result(path: Path, content: Mapping[str, Any]) -> None:
    """For a run's folder that has no best checkpoint."""
    try:
        sparse, progress, stages = content["config"]["sparse"], content["progress"], content["stages"]
        is_over = (progress["stage"] + 1, progress["stage_step"]) == (len(stages), stages[-1]["steps"])
    except (LookupError, TypeError):
        return
    if not is_over and (sparse.get("kind") != "none" or "_target_" in sparse):
        raise UserError(
            f"The run in {path.parent} stopped before it had a model of its final size and sparsity. Finish it with "
            f"resume={path.parent}, or name {path} to take the model as it stands."
        )


def _require_file(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not path.is_file():
        raise UserError(f"{path} is not a file.")


def _in_present_format(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    version = content["format_version"]
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version}, newer than the {FORMAT_VERSION} that this runner reads. "
            "Upgrade runner."
        )
    try:
        return upgraded(content)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: its record of the run cannot be read ({first_line(error)}).") from error


def _is_safetensors(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return start[4:] == b"\0\0\0\0{" and not start.startswith(b"PK\x03\x04")


def _read_safetensors(path: Path) -> dict[str, Any]:
    """The file in the shape of a checkpoint."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            # Copied, so that the tensors do not depend on the mapped file staying as it is.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            content = dict(json.loads((file.metadata() or {}).get(METADATA_KEY, "{}")))
        if "format_version" in content:
            content = _in_present_format(path, content)
        content["state_dict"], content["masks"] = compact.unpack(tensors, content.get("packed_shapes", {}))
    except UserError:
        raise
    except (safetensors.SafetensorError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged ({first_line(error)}). Copy or export it again.") from error
    return content


def _read_graph(path: Path) -> WeightsFile:
    about, record = onnx_file.read_notes(path)
    try:
        record = _in_present_format(path, record) if "format_version" in record else {"data": data_of_graph(about)}
        if record["data"] and (split := path.with_name(SPLIT_FILE)).is_file():
            record["data"]["split"] = json.loads(split.read_bytes())
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The record of {path} cannot be read: {first_line(error)}. Export it again.") from error
    return replace(_our_file(path, record | {"classes": about.get("classes")}, {}, None), graph=path)


def _our_file(
    path: Path, content: Mapping[str, Any], tensors: dict[str, Tensor], ema: dict[str, Tensor] | None
) -> WeightsFile:
    expected = {"masks": dict, "architecture": dict, "classes": list | tuple, "image_size": int, "config": dict}
    for key, kind in (expected | {"data": dict, "blueprint": dict}).items():
        if not isinstance(content.get(key), kind | None):  # type: ignore[operator]
            raise UserError(f"{path} is damaged: its {key} cannot be read.")
    masks = content.get("masks") or {}
    for name, mask in masks.items():
        is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool
        if not is_mask or name not in tensors or mask.shape != tensors[name].shape:
            raise UserError(f"{path} is damaged: the mask of {name} does not fit the weights.")
    classes, progress = content.get("classes"), content.get("progress")
    is_by_ema = isinstance(progress, dict) and str(progress.get("best_by")).startswith("ema_")
    if ema and is_by_ema and content["format_version"] >= 3:  # earlier runs were scored, and taught, as raw weights
        tensors = ema
    return WeightsFile(
        tensors,
        masks,
        ema,
        content.get("architecture") or {},
        tuple(map(str, classes)) if classes else None,
        content.get("image_size"),
        content.get("config"),
        data=content.get("data"),
        model_spec=content.get("blueprint"),
        stage=content.get("stage", 0),
    )


def _momentum(content: Mapping[str, Any]) -> tuple[Tensor, ...]:
    try:
        # With several groups, the order of the parameters is lost.
        (group,), state = content["optimizer"]["param_groups"], content["optimizer"]["state"]
        return tuple(state[index]["momentum_buffer"].float() for index in group["params"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return ()


def _best_score(content: Mapping[str, Any]) -> float | None:
    try:
        return float(content["best_acc1"])
    except (KeyError, RuntimeError, TypeError, ValueError):
        return None


def _first_state_dict(content: object, keys: tuple[str, ...]) -> dict[str, Tensor] | None:
    if not isinstance(content, dict):
        return None
    return next(filter(None, (_state_dict(content.get(key)) for key in keys)), None)


def _state_dict(value: object) -> dict[str, Tensor] | None:
    if not isinstance(value, dict) or not value:
        return None
    if not all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items()):
        return None
    return {name: tensor.detach().float() if tensor.is_floating_point() else tensor for name, tensor in value.items()}


def _strip_wrappers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    while tensors and all("." in name and name.partition(".")[0] in WRAPPER_NAMES for name in tensors):
        tensors = {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
    return tensors


def _fold_torch_pruning(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Turns the `weight_orig` and `weight_mask` pairs of torch.nn.utils.prune into weights and masks."""
    masks = {}
    for name in [key.removesuffix("_orig") for key in tensors if key.endswith("_orig")]:
        mask = tensors.get(f"{name}_mask")
        if mask is not None and mask.shape == tensors[f"{name}_orig"].shape:
            masks[name] = tensors.pop(f"{name}_mask").bool()
            tensors[name] = tensors.pop(f"{name}_orig").masked_fill(~masks[name], 0)
    return tensors, masks
