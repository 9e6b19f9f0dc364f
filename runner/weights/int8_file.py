"""An ONNX file with 8-bit weights and activations, by onnxruntime's static quantisation."""

import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.errors import UserError, first_line
from runner.utils.model_calls import ModelInputs
from runner.weights import onnx_file
from runner.weights.options import ExportOptions
from runner.weights.signature import Runtime, Signature

log = logging.getLogger(__name__)

_PRODUCTS = ["Conv", "Gemm", "MatMul"]
_LEVELS, _REDUCED_LEVELS = 127, 64  # of onnxruntime's weights, on either side of zero
_CURE = "Leave onnx_int8 out of export.formats."
FLOAT_LAYERS = "float_layers"  # in the file's record
_TOLERATED = 0.005  # of accuracy. It is half of what matters, since unseen images are less sure than training ones

Layer = list[Any]  # of ONNX nodes
Quantise = Callable[[list[Layer], Iterable[ModelInputs]], Runtime]  # (layers to keep in float, calibration) -> the file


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
            layers, quantise = _quantiser(plain, path, graph, options.reduce_range)
            run = quantise([], batches := list(calibration))
            is_classifier = len(notes.about.get("classes", ())) > 1
            fp32 = onnx_file.open_runtime(plain)
            kept = _keep_in_float(layers, quantise, run, fp32, batches) if is_classifier else []
            names = [node.name for layer in kept for node in layer if node.op_type in onnx_file.PRODUCTS]
            onnx_file.finish(path, notes._replace(record=notes.record | {FLOAT_LAYERS: names}))
            logits = onnx_file.open_runtime(path)(graph.probe(3))
        except (UserError, OSError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise UserError(f"onnxruntime cannot quantise this model: {first_line(error)}. {_CURE}") from error
    if not logits.isfinite().all():
        raise UserError(f"The quantised model's outputs are not finite, so the file was not kept. {_CURE}")


def _keep_in_float(
    layers: list[Layer], quantise: Quantise, int8: Runtime, fp32: Runtime, batches: list[ModelInputs]
) -> list[Layer]:
    """If int8 loses much, quantises again without the layers that lose most: as few as will do, and at most half."""
    logits = [fp32(batch) for batch in batches]

    def lost(run: Runtime) -> float:
        return expected_loss(torch.cat(logits), torch.cat([run(batch) for batch in batches]))

    def error_of(layer: Layer) -> float:
        alone = quantise([other for other in layers if other is not layer], batches[:1])
        return float((alone(batches[0]) - logits[0]).square().sum())

    if logits[0].ndim != 2 or len(layers) < 2 or (at_first := lost(int8)) <= _TOLERATED:
        return []
    log.info("int8 would lose about %.1f points. Trying each of the %d layers alone.", 100 * at_first, len(layers))
    ranked, count = sorted(layers, key=error_of, reverse=True), 1
    while (loss := lost(quantise(ranked[:count], batches))) > _TOLERATED and count < len(layers) // 2:
        count = min(math.ceil(1.5 * count), len(layers) // 2)
    if loss < at_first:
        return ranked[:count]
    quantise([], batches)
    return []


def expected_loss(logits: Tensor, others: Tensor) -> float:
    """The accuracy that the answers of `others` lose, if `logits` give each class's true probability.

    It needs no labels, and varies far less between samples than a count of right answers does.
    """
    probabilities = logits.softmax(1)
    return float((probabilities.amax(1) - probabilities.gather(1, others.argmax(1, keepdim=True))[:, 0]).mean())


def _quantiser(plain: Path, path: Path, graph: Signature, reduce_range: bool) -> tuple[list[Layer], Quantise]:
    """The model's layers, and what writes `path`."""
    import onnx
    from onnxruntime import quantization

    # This folds constants and BatchNorm. Its symbolic pass fails on many graphs, and finds nothing that is needed here.
    folded = plain.with_name("folded.onnx")
    with _quietly():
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

    @_quietly()
    def quantise(in_float: list[Layer], batches: Iterable[ModelInputs]) -> Runtime:
        feeds = ({name: batch[name].numpy() for name in used} for batch in map(graph.named, batches))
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
            nodes_to_exclude=[node.name for layer in in_float for node in layer],
            # Logits of 256 levels would tie.
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
        return onnx_file.open_runtime(path)

    return onnx_file.layers_of(body.node), quantise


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
