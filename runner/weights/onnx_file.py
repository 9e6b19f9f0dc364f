"""ONNX export, checked against onnxruntime."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.model_calls import ModelInputs, call, logits_of

log = logging.getLogger(__name__)

_FIRST_DYNAMO_OPSET = 18  # torch's newer exporter starts here; the tracing one reaches the opsets that ATC takes
_TOLERANCE = 1e-3  # of the largest logit
_SKIP = "'export.formats=[safetensors]'"


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript"))


@dataclass(frozen=True)
class Signature:
    """What goes into a graph and what comes out."""

    example: ModelInputs  # a batch of three
    name: str = "images"  # of an input that is one tensor; a dictionary's keep their keys
    select: Callable[[Any], Any] = logits_of


class _Positional(nn.Module):
    """The exporters pass inputs by position."""

    def __init__(self, model: nn.Module, graph: Signature) -> None:
        super().__init__()
        self.model, self._graph = model, graph

    def forward(self, *tensors: Tensor) -> Tensor:
        example = self._graph.example
        inputs = dict(zip(example, tensors, strict=True)) if isinstance(example, dict) else tensors[0]
        return logits_of(self._graph.select(call(self.model, inputs)))


def write_checked(model: nn.Module, graph: Signature, path: Path, opset: int, classes: tuple[str, ...] | None) -> None:
    """Writes a graph to `logits` that takes any batch size."""
    generator = torch.Generator().manual_seed(0)
    inputs = {
        name: torch.randn(tensor.shape, generator=generator) if tensor.is_floating_point() else tensor
        for name, tensor in (graph.example if isinstance(graph.example, dict) else {graph.name: graph.example}).items()
    }
    traced, single = ({name: tensor[:count] for name, tensor in inputs.items()} for count in (2, 1))
    was_training = model.training
    wrapped = _Positional(model, graph).eval()
    try:
        _write(wrapped, traced, path, opset)
        if classes:
            _add_classes(path, classes)
        # Other batch sizes than the traced one show whether that size was baked in.
        difference = max(_compare(wrapped, batch, path) for batch in (inputs, single))
    finally:
        model.train(was_training)
    log.info(f"ONNX opset {opset}: onnxruntime's logits are within {difference:.1e} of PyTorch's.")


def _write(model: nn.Module, inputs: dict[str, Tensor], path: Path, opset: int) -> None:
    try:
        # With gradients on, attention avoids its fused inference kernel, which has no ONNX form.
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                model,
                tuple(inputs.values()),
                str(path),
                input_names=list(inputs),
                output_names=["logits"],
                dynamic_axes={name: {0: "batch"} for name in (*inputs, "logits")},
                opset_version=opset,
                dynamo=opset >= _FIRST_DYNAMO_OPSET,
                external_data=False,
                verbose=False,
            )
    except OSError:
        raise
    except Exception as error:  # the exporters raise many types
        raise UserError(
            f"The model cannot be written as ONNX opset {opset}: {_first_line(error)} "
            f"Try another export.opset, or leave ONNX out with {_SKIP}."
        ) from error


def _add_classes(path: Path, classes: tuple[str, ...]) -> None:
    import onnx

    graph = onnx.load(path, format="protobuf")
    graph.metadata_props.add(key="classes", value=json.dumps(classes))
    onnx.save(graph, path, format="protobuf")


def _compare(model: nn.Module, inputs: dict[str, Tensor], path: Path) -> float:
    import onnxruntime

    settings, samples = onnxruntime.SessionOptions(), len(next(iter(inputs.values())))
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
        feed = {used.name: inputs[used.name].numpy() for used in session.get_inputs()}
        actual = torch.from_numpy(session.run(["logits"], feed)[0])
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(
            f"onnxruntime cannot run the exported model on a batch of {samples}: {_first_line(error)} "
            f"Leave ONNX out with {_SKIP}."
        ) from error
    with torch.no_grad():
        expected = model(*inputs.values())
    difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else float("inf")
    if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
        raise UserError(
            f"onnxruntime's logits differ from PyTorch's by {difference:.2g}, so no ONNX file was kept. "
            f"Try export.opset={_FIRST_DYNAMO_OPSET}, or leave ONNX out with {_SKIP}."
        )
    return difference


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
