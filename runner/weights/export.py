"""Writes a model for use outside the runner."""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from runner.errors import UserError, install_command
from runner.utils.files import replacing, write_atomically
from runner.utils.model_calls import ModelInputs
from runner.weights import compact, int8_file, onnx_file, pt2_file
from runner.weights.fit import load_weights
from runner.weights.metadata import without_paths
from runner.weights.migration import FORMAT_VERSION
from runner.weights.options import ExportOptions, Format
from runner.weights.read import METADATA_KEY, SPLIT_FILE, WeightsFile
from runner.weights.signature import Signature

log = logging.getLogger(__name__)

FILE_NAMES = {
    "safetensors": "model.safetensors",
    "compact": "model.compact.safetensors",
    "onnx": "model.onnx",
    "onnx_int8": "model.int8.onnx",
    "torch_export": "model.pt2",
}
ABOUT_FILE = "model.json"
_NEEDS_ONNX = f"needs the onnx extra, runner[onnx]. {install_command('onnx')}"


def export_model(
    model: nn.Module,
    source: WeightsFile,
    graph: Signature,
    folder: Path,
    options: ExportOptions,
    calibration: Iterable[ModelInputs] | None = None,
    about: Mapping[str, Any] | None = None,
) -> list[Path]:
    """`model` is fp32, on the CPU, with the weights of `source` loaded. Returns the file of each format.

    `calibration` gives batches of training inputs, for onnx_int8. `about` is what another program must know to use
    the model, for model.json and the ONNX metadata.
    """
    formats = _choose_formats(options, is_pruned=any(not mask.all() for mask in source.masks.values()))
    if options.quantises and calibration is None:
        raise UserError("export.formats asks for onnx_int8, which needs training samples to calibrate on.")
    if options.ema:
        if source.ema is None:
            raise UserError("export.ema=true, but these weights have no moving average. Train with ema.decay set.")
        load_weights(model, source.ema, replace_head=False)
    about = ({"classes": source.classes} if source.classes else {}) | dict(about or {})
    # The list of the run's samples can outweigh a small model, so it lies beside the graphs and not in them.
    data = dict(source.data or {})
    split, notes = data.pop("split", None), onnx_file.Notes(about, _record(source) | {"data": data or None})
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / FILE_NAMES[format_] for format_ in formats]
    for format_, path in zip(formats, paths, strict=True):
        try:
            with replacing(path) as partial:
                if format_ == "onnx":
                    difference = onnx_file.write_checked(model, graph, partial, options.opset, notes)
                    log.info(
                        f"ONNX opset {options.opset}: onnxruntime's logits are within {difference:.1e} of PyTorch's."
                    )
                elif format_ == "onnx_int8":
                    int8_file.write(model, graph, partial, options, notes, calibration or ())
                elif format_ == "torch_export":
                    pt2_file.write_checked(model, graph, partial, source)
                else:
                    partial.write_bytes(_serialise(model, source, source.masks if format_ == "compact" else {}))
            write_atomically(folder / ABOUT_FILE, json.dumps(about, indent=2) + "\n")  # even if a later format fails
            if split and path.suffix == ".onnx":
                write_atomically(folder / SPLIT_FILE, json.dumps(split))
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from error
        log.info(f"Wrote {path} ({path.stat().st_size:,} bytes)")
    log.info(f"Wrote {folder / ABOUT_FILE}")
    return paths


def _choose_formats(options: ExportOptions, is_pruned: bool) -> list[Format]:
    if options.formats is not None:
        for format_ in options.formats:
            if format_ in ("onnx", "onnx_int8") and not onnx_file.is_installed():
                raise UserError(f"export.formats asks for {format_}, which {_NEEDS_ONNX}")
        if "compact" in options.formats and not is_pruned:
            raise UserError("export.formats asks for compact, which is for pruned models; these weights have no masks.")
        return list(dict.fromkeys(options.formats))
    formats: list[Format] = ["safetensors", "compact"] if is_pruned else ["safetensors"]
    if onnx_file.is_installed():
        return [*formats, "onnx"]
    log.info(f"Not writing ONNX, which {_NEEDS_ONNX}")
    return formats


def _serialise(model: nn.Module, source: WeightsFile, masks: dict[str, Tensor]) -> bytes:
    # safetensors takes neither channels_last nor tensors that share memory.
    tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in model.state_dict().items()}
    for name, mask in masks.items():
        if tensors[name][~mask].any():
            raise UserError(
                f"{name} is not zero where its mask says it is pruned, so a compact file would lose weights."
            )
    record = _record(source) | {"packed_shapes": {name: list(mask.shape) for name, mask in masks.items()}}
    metadata = {"format": "pt", METADATA_KEY: json.dumps(record, separators=(",", ":"), default=str)}
    return safetensors.torch.save(compact.pack(tensors, masks), metadata)


def _record(source: WeightsFile) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "architecture": source.architecture,
        "classes": source.classes,
        "image_size": source.image_size,
        "config": source.config and without_paths(source.config),
        "data": source.data,
        "blueprint": source.model_spec,
    }
