"""Each exported file's size, latency and score, as it runs in its own runtime."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.data.source import Batch
from runner.errors import UserError
from runner.reporting.figures import ACCURACY, Figures, Metric
from runner.reporting.tables import format_table
from runner.tasks.base import Task
from runner.training.evaluation import batch_sums
from runner.utils.model_calls import ModelInputs, call
from runner.utils.torch_private import tree_leaves, tree_map_only
from runner.weights import onnx_file, pt2_file
from runner.weights.export import FILE_NAMES
from runner.weights.int8_file import FLOAT_LAYERS
from runner.weights.latency import latencies_ms, with_noise
from runner.weights.options import ExportOptions
from runner.weights.signature import ONE_TENSOR, Runtime, Signature

log = logging.getLogger(__name__)

_FORMATS = {name: format_ for format_, name in FILE_NAMES.items()}
_INT8 = FILE_NAMES["onnx_int8"]
_SHOWN = 3  # of the layers that stay in float
_RUNTIMES = {".safetensors": "PyTorch", ".onnx": "onnxruntime", ".pt2": "torch.export"}
_OPENERS = {".onnx": onnx_file.open_runtime, ".pt2": pt2_file.open_runtime}
# What int8 may lose without a warning: points of a percentage, or a share of any other figure.
_TOLERATED_POINTS, _TOLERATED_SHARE = 1.0, 0.02


@torch.no_grad()
def report_files(
    paths: list[Path],
    model: nn.Module,
    graph: Signature,
    task: Task,
    batches: Iterable[Batch] | None,
    noun: str,
    options: ExportOptions,
    uncut: nn.Module | None = None,
) -> Figures:
    """Logs the table, and returns its figures for the summary. Without `batches` nothing is scored.

    `uncut` is the model before its channels were removed, with any weights.
    """
    headline, threads = task.metrics[0], torch.get_num_threads()

    def eager(inputs: ModelInputs) -> Tensor:
        return graph.logits(call(model, inputs))

    model.eval()
    # The safetensors files hold the model's very weights, so the model stands for both.
    opened = {path: _OPENERS[path.suffix](path) if path.suffix in _OPENERS else eager for path in paths}
    baselines = _baselines(with_noise(uncut), paths, graph, options.opset) if uncut else {}
    latencies = latencies_ms([*opened.values(), *baselines.values()], graph.probe(1))
    in_float = [name for it in paths if it.name == _INT8 for name in onnx_file.read_notes(it).record[FLOAT_LAYERS]]
    quantised = next((run for path, run in opened.items() if path.name == _INT8), None)
    unquantised = next((run for run in opened.values() if run is not quantised), eager)

    scores: dict[Runtime, _Score] = {}
    samples = None
    if batches is not None:
        try:
            scores, samples = _scores({*opened.values(), unquantised}, task, call(model, graph.example), batches)
        except UserError as error:  # an unreadable image is no fault of the files
            log.warning("Not scoring the files. %s", error)

    rows = [
        {"file": path.name, "format": _FORMATS[path.name], "bytes": path.stat().st_size}
        | {"runtime": _RUNTIMES[path.suffix], "latency_ms": latencies[run]}
        | {headline.key: scores[run].headline if scores else None}
        | ({"speedup": latencies[baselines[path]] / latencies[run]} if baselines else {})
        | ({FLOAT_LAYERS: in_float} if run is quantised else {})
        for path, run in opened.items()
    ]
    caption = f"Latency is the median for a batch of one, on {threads} CPU thread{'s' * (threads > 1)}."
    caption += f" Scored on {samples:,} validation {noun}s." if scores else ""
    caption += " The speed-up is over the uncut fp32 model, in onnxruntime or else in PyTorch." * bool(baselines)
    if in_float:
        names = ", ".join(in_float[:_SHOWN]) + " and more, listed in summary.json" * (len(in_float) > _SHOWN)
        caption += f"\nTo keep its accuracy, {_INT8} leaves {len(in_float)} of its layers in float: {names}."
    log.info("%s\n%s", _table(rows, headline if scores else None), caption)
    figures: Figures = {"exports": rows, "latency_threads": threads, "val_samples": samples}
    if scores and quantised:
        figures[f"fp32_{headline.key}"] = scores[unquantised].headline
        _say_what_int8_loses(headline, scores[unquantised], scores[quantised], options.reduce_range)
    return figures


def _baselines(uncut: nn.Module, paths: list[Path], graph: Signature, opset: int) -> dict[Path, Runtime]:
    in_torch: Runtime = partial(call, uncut)
    in_onnx = in_torch
    if any(path.suffix == ".onnx" for path in paths):
        with TemporaryDirectory() as folder:
            onnx_file.write(uncut, graph, Path(folder, "uncut.onnx"), opset)
            in_onnx = onnx_file.open_runtime(Path(folder, "uncut.onnx"))
    return {path: in_onnx if path.suffix == ".onnx" else in_torch for path in paths}


class _Score(NamedTuple):
    headline: float
    is_right: Tensor | None  # for each sample, where the headline is accuracy


def _scores(
    runs: set[Runtime], task: Task, returned: Any, batches: Iterable[Batch]
) -> tuple[dict[Runtime, _Score], int]:
    """From one reading of the data. `returned` is an output of the model."""
    form = task.outputs(returned)
    if sum(isinstance(leaf, Tensor) for leaf in tree_leaves(form)) != 1:
        raise UserError(ONE_TENSOR)
    sums: dict[Runtime, dict[str, Tensor]] = {run: {} for run in runs}
    hits: dict[Runtime, list[Tensor]] = {run: [] for run in runs}
    samples, headline = 0, task.metrics[0]
    for batch in batches:
        samples += batch.size
        for run, totals in sums.items():
            outputs = _shaped_like(form, run(batch.inputs))
            for name, total in batch_sums(task, outputs, batch).items():
                totals[name] = total.double() + totals.get(name, 0)
            if headline == ACCURACY and (pairs := task.class_pairs(outputs, batch)) is not None:
                hits[run].append(pairs[:, 0] == pairs[:, 1])
    figures = {run: {"loss": it["loss"] / samples} | task.figures(it, samples) for run, it in sums.items()}
    return {
        run: _Score(float(each[headline.name]), torch.cat(hits[run]) if hits[run] else None)
        for run, each in figures.items()
        if headline.name in each
    }, samples


def _shaped_like(form: Any, logits: Tensor) -> Any:
    return tree_map_only(Tensor, lambda _: logits, form)


def _table(rows: list[Figures], headline: Metric | None) -> str:
    columns: dict[str, Callable[[Any], str]] = {
        "file": lambda row: row["file"],
        "bytes": lambda row: f"{row['bytes']:,}",
        "runtime": lambda row: row["runtime"] + ", partly in float" * bool(row.get(FLOAT_LAYERS)),
        "latency": lambda row: f"{row['latency_ms']:.3f} ms",
    }
    if "speedup" in rows[0]:
        columns["speed-up"] = lambda row: f"{row['speedup']:.2f}x"
    if headline:
        columns[f"val {headline.title}"] = lambda row: headline.show(row[headline.key])
    return format_table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])


def _say_what_int8_loses(headline: Metric, before: _Score, after: _Score, reduce_range: bool) -> None:
    fp32, int8 = before.headline, after.headline
    lost = int8 - fp32 if headline.smaller_is_better else fp32 - int8
    change = f"int8 takes {headline.title} from {headline.show(fp32)} to {headline.show(int8)}."
    if lost <= (_TOLERATED_POINTS if headline.percent else _TOLERATED_SHARE * abs(fp32)):
        log.info("%s", change)
        return
    if before.is_right is not None and after.is_right is not None:
        # McNemar's test at 95%: only the samples on which the two files disagree tell them apart.
        more, changed = int(before.is_right.sum() - after.is_right.sum()), int((before.is_right ^ after.is_right).sum())
        if more - 1 <= 1.96 * math.sqrt(changed):
            log.info("%s It is wrong on %d more of %d, which is within noise.", change, more, len(after.is_right))
            return
    cure = (
        "Try another export.calibration_samples or, for ARM or an x86 processor with VNNI, export.reduce_range=false"
        if reduce_range
        else "Leave export.reduce_range=false out, whose sums saturate on an x86 processor without VNNI"
    )
    log.warning("%s That is a large loss. %s. Or use the fp32 file.", change, cure)
