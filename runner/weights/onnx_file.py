"""ONNX export, checked against onnxruntime."""

import importlib.util
import json
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.errors import UserError, first_line
from runner.utils.model_calls import ModelInputs, call
from runner.weights.signature import Runtime, Signature, compare

_FIRST_DYNAMO_OPSET = 18  # torch's newer exporter starts here; the tracing one reaches the opsets that ATC takes
_TRACED_SAMPLES = 2
_SKIP = "'export.formats=[safetensors]'"
_CURE = f"Try another export.opset, or leave ONNX out with {_SKIP}."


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
        if torch.jit.is_tracing():
            # That exporter has just turned on a log, in which a failure prints the whole graph.
            torch._C._jit_set_onnx_log_enabled(False)
        with _PlainRmsNorm() if torch.jit.is_tracing() else nullcontext():
            return self._graph.logits(call(self.model, inputs))


class _PlainRmsNorm(TorchFunctionMode):
    """Spells RMSNorm out, since the tracing exporter has no operator for it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_norm = function in (torch.rms_norm, nn.functional.rms_norm)
        return (self._norm if is_norm else function)(*args, **kwargs or {})

    @staticmethod
    def _norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        squares = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
        normed = input * (squares + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
        return normed if weight is None else normed * weight


def write_checked(model: nn.Module, graph: Signature, path: Path, opset: int, about: Mapping[str, Any]) -> float:
    """Writes a graph to `logits` that takes any batch size. Returns its largest difference from the model."""
    was_training = model.training
    wrapped = _Positional(model, graph).eval()
    try:
        _write(wrapped, graph.named(graph.probe(_TRACED_SAMPLES)), path, opset)
        finish(path, about)
        # Other batch sizes than the traced one show whether that size was baked in.
        run = open_runtime(path)
        return max(_compare(wrapped, graph, samples, run) for samples in (_TRACED_SAMPLES, 3, 1))
    finally:
        model.train(was_training)


def finish(path: Path, about: Mapping[str, Any]) -> None:
    """Adds `about`, each value as JSON. Drops the exporter's metadata, whose stack traces name local files."""
    import onnx

    model = onnx.load(path, format="protobuf")
    bodies, domains = [model.graph, *model.functions], {""}
    while bodies:
        for node in bodies.pop().node:
            node.ClearField("metadata_props")
            node.ClearField("doc_string")
            domains.add(node.domain)
            bodies += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    # onnxruntime's quantiser declares every domain that it knows, and other compilers refuse those that they do not.
    for unused in [entry for entry in model.opset_import if entry.domain not in domains]:
        model.opset_import.remove(unused)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    onnx.save(model, path, format="protobuf")


def open_runtime(path: Path) -> Runtime:
    """On the CPU, with as many threads as torch has."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow what runs next
    try:
        session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(f"onnxruntime cannot load the graph: {first_line(error)}. {_CURE}") from error
    used = [entry.name for entry in session.get_inputs()]

    def run(inputs: ModelInputs) -> Tensor:
        named = inputs if isinstance(inputs, dict) else dict.fromkeys(used, inputs)
        try:
            return torch.from_numpy(session.run(None, {name: named[name].contiguous().numpy() for name in used})[0])
        except Exception as error:
            raise RuntimeError(first_line(error)) from error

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
        raise UserError(f"The model cannot be written as ONNX opset {opset}: {first_line(error)}. {_CURE}") from error


def _compare(model: nn.Module, graph: Signature, samples: int, run: Runtime) -> float:
    inputs = graph.probe(samples)
    with torch.no_grad():
        expected = model(*graph.named(inputs).values())
    try:
        actual = run(inputs)
    except RuntimeError as error:
        fault = f"fails in onnxruntime ({error})"
    else:
        difference, agrees = compare(actual, expected)
        if agrees:
            return difference
        fault = f"gives logits of shape {list(actual.shape)}, and the model {list(expected.shape)}"
        if actual.shape == expected.shape:
            fault = f"and the model's logits differ by {difference:.2g}"
    cure = f"Try export.opset={_FIRST_DYNAMO_OPSET}"
    if samples != _TRACED_SAMPLES:
        cure = (
            f"The code has fixed the batch of {_TRACED_SAMPLES} that it was traced on, as int(x.shape[0]) and len(x) "
            "do. Write x.shape[0] or -1 instead"
        )
    raise UserError(
        f"On a batch of {samples}, the ONNX graph {fault}, so it was not kept. {cure}, or leave ONNX out with {_SKIP}."
    )
