"""ONNX export, checked against onnxruntime."""

import importlib.util
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError, first_line
from runner.utils.model_calls import ModelInputs, call
from runner.weights.signature import Runtime, Signature, compare

_FIRST_DYNAMO_OPSET = 18  # torch's newer exporter starts here; the tracing one reaches the opsets that ATC takes
_SKIP = "'export.formats=[safetensors]'"


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript"))


class _Positional(nn.Module):
    """The exporters pass inputs by position."""

    def __init__(self, model: nn.Module, graph: Signature) -> None:
        super().__init__()
        self.model, self._graph = model, graph

    def forward(self, *tensors: Tensor) -> Tensor:
        example = self._graph.example
        inputs = dict(zip(example, tensors, strict=True)) if isinstance(example, dict) else tensors[0]
        return self._graph.logits(call(self.model, inputs))


def write_checked(model: nn.Module, graph: Signature, path: Path, opset: int, about: Mapping[str, Any]) -> float:
    """Writes a graph to `logits` that takes any batch size. Returns its largest difference from the model."""
    was_training = model.training
    wrapped = _Positional(model, graph).eval()
    try:
        _write(wrapped, graph.named(graph.probe(2)), path, opset)
        finish(path, about)
        # Other batch sizes than the traced one show whether that size was baked in.
        return max(_compare(wrapped, graph, samples, path) for samples in (3, 1))
    finally:
        model.train(was_training)


def finish(path: Path, about: Mapping[str, Any]) -> None:
    """Adds `about`, each value as JSON. Drops the exporter's metadata, whose stack traces name local files."""
    import onnx

    model = onnx.load(path, format="protobuf")
    bodies = [model.graph, *model.functions]
    while bodies:
        for node in bodies.pop().node:
            node.ClearField("metadata_props")
            node.ClearField("doc_string")
            bodies += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    onnx.save(model, path, format="protobuf")


def open_runtime(path: Path, graph: Signature) -> Runtime:
    """On the CPU, with as many threads as torch has."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    used = [entry.name for entry in session.get_inputs()]

    def run(inputs: ModelInputs) -> Tensor:
        named = graph.named(inputs)
        return torch.from_numpy(session.run(["logits"], {name: named[name].numpy() for name in used})[0])

    return run


def _write(model: nn.Module, inputs: dict[str, Tensor], path: Path, opset: int) -> None:
    dynamo = opset >= _FIRST_DYNAMO_OPSET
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
                dynamic_axes=None if dynamo else {name: {0: "batch"} for name in (*inputs, "logits")},
                dynamic_shapes=(tuple({0: "batch"} for _ in inputs),) if dynamo else None,
                opset_version=opset,
                dynamo=dynamo,
                external_data=False,
                verbose=False,
            )
    except OSError:
        raise
    except Exception as error:  # the exporters raise many types
        raise UserError(
            f"The model cannot be written as ONNX opset {opset}: {first_line(error)}. "
            f"Try another export.opset, or leave ONNX out with {_SKIP}."
        ) from error


def _compare(model: nn.Module, graph: Signature, samples: int, path: Path) -> float:
    inputs = graph.probe(samples)
    try:
        actual = open_runtime(path, graph)(inputs)
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(
            f"onnxruntime cannot run the exported model on a batch of {samples}: {first_line(error)}. "
            f"Leave ONNX out with {_SKIP}."
        ) from error
    with torch.no_grad():
        difference, agrees = compare(actual, model(*graph.named(inputs).values()))
    if not agrees:
        raise UserError(
            f"onnxruntime's logits differ from PyTorch's by {difference:.2g}, so no ONNX file was kept. "
            f"Try export.opset={_FIRST_DYNAMO_OPSET}, or leave ONNX out with {_SKIP}."
        )
    return difference
