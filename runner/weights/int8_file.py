"""An ONNX file with 8-bit weights and activations, by onnxruntime's static quantisation."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from torch import nn

from runner.errors import UserError, first_line
from runner.utils.model_calls import ModelInputs
from runner.weights import onnx_file
from runner.weights.options import ExportOptions
from runner.weights.signature import Signature

_PRODUCTS = ["Conv", "Gemm", "MatMul"]
_LEVELS, _REDUCED_LEVELS = 127, 64  # of onnxruntime's weights, on either side of zero
_CURE = "Leave onnx_int8 out of export.formats."


def write(
    model: nn.Module,
    graph: Signature,
    path: Path,
    options: ExportOptions,
    notes: onnx_file.Notes,
    calibration: Iterable[ModelInputs],
) -> None:
    """The file has the inputs and the output of the fp32 one, from which it is made."""
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch) / "plain.onnx"
        onnx_file.write_checked(model, graph, plain, options.opset)
        try:
            with _quietly():
                _quantise(plain, path, map(graph.named, calibration), options.reduce_range)
            onnx_file.finish(path, notes)
            logits = onnx_file.open_runtime(path)(graph.probe(3))
        except (UserError, OSError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise UserError(f"onnxruntime cannot quantise this model: {first_line(error)}. {_CURE}") from error
    if not logits.isfinite().all():
        raise UserError(f"The quantised model's outputs are not finite, so the file was not kept. {_CURE}")


def _quantise(plain: Path, path: Path, batches: Iterator[ModelInputs], reduce_range: bool) -> None:
    import onnx
    from onnxruntime import quantization

    # This folds constants and BatchNorm. Its symbolic pass fails on many graphs, and finds nothing that is needed here.
    folded = plain.with_name("folded.onnx")
    quantization.quant_pre_process(plain, folded, skip_symbolic_shape=True)
    model = onnx.load(folded)
    body = model.graph
    operators, used = {node.op_type for node in body.node}, [entry.name for entry in body.input]
    if operators.isdisjoint(_PRODUCTS):
        raise UserError(f"This model has no convolution or linear layer to quantise. {_CURE}")
    # The quantiser rounds to the nearest level, so it keeps weights that lie on its levels already.
    filters = {node.input[1] for node in body.node if node.op_type == "Conv"}
    for tensor in (tensor for tensor in body.initializer if tensor.name in filters):
        rounded = balanced(onnx.numpy_helper.to_array(tensor), _REDUCED_LEVELS if reduce_range else _LEVELS)
        tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    onnx.save(model, folded)
    feeds = ({name: batch[name].numpy() for name in used} for batch in batches)
    quantization.quantize_static(
        folded,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat.QDQ,
        # The one pairing for which x86 has fast kernels throughout.
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        reduce_range=reduce_range,
        # A convolutional network is fastest in integers from end to end. A transformer's norms, masks and softmax
        # do not survive 8 bits.
        op_types_to_quantize=_PRODUCTS if "MatMul" in operators else None,
        # Logits of 256 levels would tie.
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser gives advice on the root logger, a line for each tensor."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def balanced(weights: np.ndarray, levels: int) -> np.ndarray:
    """Rounds each filter to whole steps, of which its largest weight has `levels`, so that its errors cancel.

    Neighbouring inputs are alike, so a filter's output moves with the sum of its rounding errors, which rounding each
    weight to the nearest level leaves to chance. The idea is from SQuant (Guo et al., 2022).
    """
    kernels = weights.reshape(*weights.shape[:2], -1).astype(np.float64)
    step = np.abs(kernels).max((1, 2), keepdims=True) / levels
    exact = np.divide(kernels, step, out=np.zeros_like(kernels), where=step > 0)
    by_kernel = _keeping_sums(exact, exact.round())
    by_filter = _keeping_sums(exact.reshape(len(exact), -1), by_kernel.reshape(len(exact), -1))
    return (by_filter.reshape(exact.shape) * step).reshape(weights.shape).astype(weights.dtype)


def _keeping_sums(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Rounds the other way those that are furthest off, until each row's sum is within half a step of the true one."""
    errors = rounded - exact
    excess = errors.sum(-1, keepdims=True).round()
    places = np.argsort(np.argsort(-np.sign(excess) * errors))
    return rounded - np.sign(excess) * (places < np.abs(excess))
