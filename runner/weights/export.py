"""Writes a model for use outside the runner."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.files import replacing
from runner.model_calls import ModelInputs
from runner.weights import compact, int8_file, onnx_file, pt2_file
from runner.weights.fit import load_weights
from runner.weights.migration import FORMAT_VERSION
from runner.weights.options import ExportOptions, Format
from runner.weights.read import METADATA_KEY, WeightsFile
from runner.weights.signature import Signature

log = logging.getLogger(__name__)

FILE_NAMES = {
    "safetensors": "model.safetensors",
    "compact": "model.compact.safetensors",
    "onnx": "model.onnx",
    "onnx_int8": "model.int8.onnx",
    "torch_export": "model.pt2",
}
_INSTALL_ONNX = "pip install 'runner[onnx]'"


def export_model(
    model: nn.Module,
    source: WeightsFile,
    graph: Signature,
    folder: Path,
    options: ExportOptions,
    calibration: Iterable[ModelInputs] | None = None,
) -> list[Path]:
    """`model` is fp32, on the CPU, with the weights of `source` loaded. Returns the files written.

    `calibration` gives batches of training inputs, for onnx_int8.
    """
    formats = _choose_formats(options, is_pruned=any(not mask.all() for mask in source.masks.values()))
    if options.quantises and calibration is None:
        raise UserError("export.formats asks for onnx_int8, which needs training samples to calibrate on.")
    if options.ema:
        if source.ema is None:
            raise UserError("export.ema=true, but these weights have no moving average. Train with ema.decay set.")
        load_weights(model, source.ema, replace_head=False)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / FILE_NAMES[format_] for format_ in formats]
    for format_, path in zip(formats, paths, strict=True):
        try:
            with replacing(path) as partial:
                if format_ == "onnx":
                    onnx_file.write_checked(model, graph, partial, options.opset, source.classes)
                elif format_ == "onnx_int8":
                    int8_file.write(model, graph, partial, options, source.classes, calibration or ())
                elif format_ == "torch_export":
                    pt2_file.write_checked(model, graph, partial, source)
                else:
                    partial.write_bytes(_serialise(model, source, source.masks if format_ == "compact" else {}))
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from error
        log.info(f"Wrote {path} ({path.stat().st_size:,} bytes)")
    return paths


def _choose_formats(options: ExportOptions, is_pruned: bool) -> list[Format]:
    if options.formats is not None:
        for format_ in options.formats:
            if format_ in ("onnx", "onnx_int8") and not onnx_file.is_installed():
                raise UserError(f"export.formats asks for {format_}, which needs the onnx extra: {_INSTALL_ONNX}")
        if "compact" in options.formats and not is_pruned:
            raise UserError("export.formats asks for compact, which is for pruned models; these weights have no masks.")
        return list(dict.fromkeys(options.formats))
    formats: list[Format] = ["safetensors", "compact"] if is_pruned else ["safetensors"]
    if onnx_file.is_installed():
        return [*formats, "onnx"]
    log.info(f"Not writing ONNX, which needs the onnx extra: {_INSTALL_ONNX}")
    return formats


def _serialise(model: nn.Module, source: WeightsFile, masks: dict[str, Tensor]) -> bytes:
    # safetensors takes neither channels_last nor tensors that share memory.
    tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in model.state_dict().items()}
    for name, mask in masks.items():
        if tensors[name][~mask].any():
            raise UserError(
                f"{name} is not zero where its mask says it is pruned, so a compact file would lose weights."
            )
    about = {
        "format_version": FORMAT_VERSION,
        "architecture": source.architecture,
        "classes": source.classes,
        "image_size": source.image_size,
        "config": source.config,
        "data": source.data,
        "blueprint": source.blueprint,
        "packed_shapes": {name: list(mask.shape) for name, mask in masks.items()},
    }
    metadata = {"format": "pt", METADATA_KEY: json.dumps(about, separators=(",", ":"), default=str)}
    return safetensors.torch.save(compact.pack(tensors, masks), metadata)
