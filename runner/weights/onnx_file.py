"""ONNX export, checked against onnxruntime."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.errors import UserError

log = logging.getLogger(__name__)

_FIRST_DYNAMO_OPSET = 18  # torch's newer exporter starts here; the tracing one reaches the opsets that ATC takes
_TOLERANCE = 1e-3  # of the largest logit
_SKIP = "'export.formats=[safetensors]'"


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript"))


def write_checked(
    model: nn.Module, input_shape: tuple[int, int, int], path: Path, opset: int, classes: tuple[str, ...] | None
) -> None:
    """Writes a graph from `images` to `logits` that takes any batch size."""
    images = torch.randn(3, *input_shape, generator=torch.Generator().manual_seed(0))
    was_training = model.training
    model.eval()
    try:
        _write(model, images[:2], path, opset)
        if classes:
            _add_classes(path, classes)
        # Other batch sizes than the traced one show whether that size was baked in.
        difference = max(_compare(model, batch, path) for batch in (images, images[:1]))
    finally:
        model.train(was_training)
    log.info(f"ONNX opset {opset}: onnxruntime's logits are within {difference:.1e} of PyTorch's.")


def _write(model: nn.Module, images: Tensor, path: Path, opset: int) -> None:
    try:
        # With gradients on, attention avoids its fused inference kernel, which has no ONNX form.
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                model,
                (images,),
                str(path),
                input_names=["images"],
                output_names=["logits"],
                dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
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


def _compare(model: nn.Module, images: Tensor, path: Path) -> float:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
        actual = torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(
            f"onnxruntime cannot run the exported model on a batch of {len(images)}: {_first_line(error)} "
            f"Leave ONNX out with {_SKIP}."
        ) from error
    with torch.no_grad():
        expected = model(images)
    difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else float("inf")
    if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
        raise UserError(
            f"onnxruntime's logits differ from PyTorch's by {difference:.2g}, so no ONNX file was kept. "
            f"Try export.opset={_FIRST_DYNAMO_OPSET}, or leave ONNX out with {_SKIP}."
        )
    return difference


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
