"""ONNX export, checked against onnxruntime."""

import importlib.util
import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from runner.errors import UserError, first_line, require_extra
from runner.utils.model_calls import ModelInputs, call
from runner.weights.signature import Runtime, Signature, compare

_FIRST_DYNAMO_OPSET = 18  # torch's newer exporter starts here; the tracing one reaches the opsets that ATC takes
_TRACED_SAMPLES = 2
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SKIP = "leave ONNX out with 'export.formats=[safetensors]'"


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript"))


class Notes(NamedTuple):
    """What a file says beside its graph."""

    about: dict[str, Any]  # as model.json; in the file's metadata, each value as JSON
    record: dict[str, Any]  # of the run, for the runner itself; in the file's description


class OnnxModel(nn.Module):
    """A file that onnxruntime runs, in the place of a model."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._name, self._run = path.name, open_runtime(path)

    def forward(self, *tensor: Tensor, **named: Tensor) -> Tensor:
        try:
            return self._run(named or tensor[0])
        except RuntimeError as error:
            shapes = " and ".join(str(list(it.shape)) for it in (*tensor, *named.values()))
            raise UserError(
                f"{self._name} cannot take inputs of shape {shapes}: {error}. A graph takes only the size that it "
                "was exported at, so choose that dataset.image_size, or export it again."
            ) from error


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
        with _SpeltOut() if torch.jit.is_tracing() else nullcontext():
            return self._graph.logits(call(self.model, inputs))


class _SpeltOut(TorchFunctionMode):
    """Computes in simple steps what the tracing exporter has no operator for."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        simpler: Any = {torch.rms_norm: _rms_norm, F.rms_norm: _rms_norm, F.adaptive_avg_pool2d: _adaptive_average}
        return simpler.get(function, function)(*args, **kwargs or {})


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    squares = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normed = input * (squares + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return normed if weight is None else normed * weight


def _adaptive_average(input: Tensor, output_size: Any) -> Tensor:
    """ONNX pools only over equal windows, which VGG and AlexNet have only at the size that they were made for."""
    sides = [int(side) for side in input.shape[-2:]]
    counts = [int(count or side) for count, side in zip(np.broadcast_to(output_size, 2), sides, strict=True)]
    if not np.mod(sides, counts).any():
        return F.adaptive_avg_pool2d(input, (counts[0], counts[1]))
    for axis, side, count in zip((-2, -1), sides, counts, strict=True):
        windows = [(at * side // count, math.ceil((at + 1) * side / count)) for at in range(count)]
        input = torch.stack([input.narrow(axis, start, end - start).mean(axis) for start, end in windows], axis)
    return input


def write_checked(model: nn.Module, graph: Signature, path: Path, opset: int, notes: Notes | None = None) -> float:
    """Writes a graph to `logits` that takes any batch size. Returns its largest difference from the model."""
    write(model, graph, path, opset)
    finish(path, notes or Notes({}, {}))
    # Other batch sizes than the traced one show whether that size was baked in.
    run = open_runtime(path)
    return max(_compare(_Positional(model, graph), graph, samples, run) for samples in (_TRACED_SAMPLES, 3, 1))


def finish(path: Path, notes: Notes) -> None:
    """Adds the notes. Drops the exporter's metadata, whose stack traces name local files."""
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
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in notes.about.items()})
    model.doc_string = json.dumps(notes.record, separators=(",", ":"), default=str)
    onnx.save(model, path, format="protobuf")


def read_notes(path: Path) -> Notes:
    """Another tool's file has none, and one of format 1 or 2 has no record."""
    require_extra("onnx", f"Running {path.name}", "onnxruntime")
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's errors
        raise UserError(f"{path} is truncated or damaged ({first_line(error)}). Copy or export it again.") from error
    notes = Notes({}, {})
    with suppress(ValueError, TypeError):
        notes.about.update({entry.key: json.loads(entry.value) for entry in model.metadata_props})
        notes.record.update(json.loads(model.doc_string))
    return notes


def open_runtime(path: Path) -> Runtime:
    """On the CPU, with as many threads as torch has."""
    return _runtime(_session(path))


def layers_of(nodes: Iterable[Any]) -> list[list[Any]]:
    """Each convolution or matrix product, with the other nodes up to the next one."""
    layers: list[list[Any]] = [[]]
    for node in nodes:
        if node.op_type in PRODUCTS and any(earlier.op_type in PRODUCTS for earlier in layers[-1]):
            layers.append([])
        layers[-1].append(node)
    return layers


def layer_times(path: Path, inputs: ModelInputs, calls: int) -> list[float]:
    """The least time of each of `layers_of`, by onnxruntime's profiler."""
    import onnx

    layers = layers_of(onnx.load(path).graph.node)
    places = {name: at for at, layer in enumerate(layers) for node in layer for name in (node.name, *node.output)}
    # A fused kernel's name contains that of a node, or of an output, that it stands for.
    known = re.compile("|".join(map(re.escape, sorted(filter(None, places), key=len, reverse=True))))
    session, by_kernel = _session(path, profile=path.with_suffix(".profile")), defaultdict(list)
    for _ in range(calls):
        _runtime(session)(inputs)
    for event in json.loads(Path(session.end_profiling()).read_bytes()):
        if event["name"].endswith("_kernel_time"):
            by_kernel[event["name"]].append(event["dur"])
    times, at = [0.0] * len(layers), 0
    for name, durations in by_kernel.items():
        at = places[found[0]] if (found := known.search(name)) else at
        times[at] += min(durations)
    return times


def _session(path: Path, profile: Path | None = None) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = profile is not None, str(profile)
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow what runs next
    try:
        return onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(
            f"onnxruntime cannot load the graph: {first_line(error)}. Export it with another export.opset."
        ) from error


def _runtime(session: Any) -> Runtime:
    used = [entry.name for entry in session.get_inputs()]

    def run(inputs: ModelInputs) -> Tensor:
        named = inputs if isinstance(inputs, dict) else dict.fromkeys(used, inputs)
        try:
            return torch.from_numpy(session.run(None, {name: named[name].contiguous().numpy() for name in used})[0])
        except Exception as error:
            raise RuntimeError(first_line(error)) from error

    return run


def write(model: nn.Module, graph: Signature, path: Path, opset: int) -> None:
    dynamo, inputs = opset >= _FIRST_DYNAMO_OPSET, graph.named(graph.probe(_TRACED_SAMPLES))
    try:
        # With gradients on, attention avoids its fused inference kernel, which has no ONNX form.
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            torch.onnx.export(
                _Positional(model, graph).eval(),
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
        cause, other = first_line(error).partition(". Please")[0], 14 if dynamo else _FIRST_DYNAMO_OPSET
        raise UserError(
            f"The model cannot be written as ONNX opset {opset}: {cause}. Try export.opset={other}, or {_SKIP}."
        ) from error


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
    raise UserError(f"On a batch of {samples}, the ONNX graph {fault}, so it was not kept. {cure}, or {_SKIP}.")
