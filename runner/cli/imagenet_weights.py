"""The weights that PyTorch's ImageNet example starts from: its own checkpoints, and torchvision's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torchvision
from torch import Tensor

from runner.errors import UserError, first_line, suggest
from runner.weights.read import read_torch_file, read_weights

Key = TypeVar("Key")

_OUTPUTS = 1000  # the script's models have this many, whatever the dataset
_AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")


@dataclass(frozen=True)
class Position:
    is_ours: bool
    arch: str | None
    epoch: int | None  # epochs done
    initial_lr: float | None


def read_position(path: Path) -> Position:
    content = read_torch_file(path)
    content = content if isinstance(content, dict) else {}
    arch, epoch = content.get("arch"), content.get("epoch")
    try:
        initial_lr = float(content["optimizer"]["param_groups"][0]["initial_lr"])
    except (LookupError, TypeError, ValueError):
        initial_lr = None
    return Position(
        "format_version" in content,
        arch if arch in torchvision.models.list_models(torchvision.models) else None,
        epoch if isinstance(epoch, int) else None,
        initial_lr,
    )


def trim_head(path: Path, data: Path, folder: Path, say: Callable[[str], None]) -> Path:
    """A file like `path`, without the outputs that the script never used on a dataset of fewer classes."""
    split = next((data / name for name in ("train", "val") if (data / name).is_dir()), None)
    # The script gave every folder a label, hidden ones too.
    labelled = sorted(entry.name for entry in split.iterdir() if entry.is_dir()) if split else []
    rows = [label for label, name in enumerate(labelled) if not name.startswith((".", "__MACOSX"))]
    if not 0 < len(labelled) < _OUTPUTS:
        return path
    source = read_weights(path)
    weights = _with_head_rows(source.tensors, rows)
    if all(weights[name] is tensor for name, tensor in source.tensors.items()):
        return path
    say(f"The checkpoint has {_OUTPUTS} outputs; keeping the {len(rows)} that the script trained on these classes.")
    buffers = _with_head_rows(dict(enumerate(source.momentum)), rows)
    state = {index: {"momentum_buffer": buffer} for index, buffer in buffers.items()}
    optimizer = {"state": state, "param_groups": [{"params": list(state)}]}
    return _save({"state_dict": weights, "optimizer": optimizer, "best_acc1": source.best_acc1}, folder)


def _with_head_rows(tensors: dict[Key, Tensor], rows: list[int]) -> dict[Key, Tensor]:
    head = [key for key, tensor in tensors.items() if tensor.shape[:1] == (_OUTPUTS,)][-2:]
    return tensors | {key: tensors[key][rows] for key in head}


def save_pretrained(arch: str, folder: Path) -> tuple[Path, bool]:
    """A file of torchvision's first weights, and whether they expect images normalised by 0.5."""
    known = torchvision.models.list_models(torchvision.models)
    if arch not in known:
        raise UserError(f"--arch {arch} is not a torchvision classifier. {suggest(arch, known)}")
    weights = getattr(torchvision.models.get_model_weights(arch), "IMAGENET1K_V1", None)
    if weights is None:
        raise UserError(f"torchvision has no IMAGENET1K_V1 weights for {arch}. Give a file instead, as weights=FILE.")
    try:
        # Through the model, because torchvision renames the keys of some old files as it loads them.
        model = torchvision.models.get_model(arch, weights=weights)
    except Exception as error:  # from the network, the disk or a damaged file in the cache
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        reason = first_line(error)
        raise UserError(f"Cannot get the pretrained weights ({reason}). Save {weights.url} as {cached}.") from error
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(_AUXILIARY_HEADS)}
    return _save(tensors, folder), getattr(model, "transform_input", False)


def _save(content: Mapping[str, object], folder: Path) -> Path:
    path = folder / "starting_weights.pth"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(dict(content), path)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot write {path}: {error}") from error
    return path
