"""Each exported file's size, latency and score, as it runs in its own runtime."""

import logging
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.source import Batch
from runner.errors import UserError
from runner.reporting.figures import Figures, Metric
from runner.reporting.tables import format_table
from runner.tasks.base import Task
from runner.training.evaluation import batch_sums
from runner.utils.model_calls import ModelInputs, call
from runner.utils.torch_private import tree_leaves, tree_map_only
from runner.weights import onnx_file, pt2_file
from runner.weights.export import FILE_NAMES
from runner.weights.signature import Runtime, Signature

log = logging.getLogger(__name__)

_FORMATS = {name: format_ for format_, name in FILE_NAMES.items()}
_RUNTIMES = {".safetensors": "PyTorch", ".onnx": "onnxruntime", ".pt2": "torch.export"}
_WARM_UP_CALLS, _FEWEST_CALLS, _MOST_CALLS, _TIMING_SECONDS = 3, 5, 100, 0.5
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
    reduce_range: bool,
) -> Figures:
    """Logs the table, and returns its figures for the summary. Without `batches` nothing is scored."""
    headline, threads = task.metrics[0], torch.get_num_threads()

    def eager(inputs: ModelInputs) -> Tensor:
        return graph.logits(call(model, inputs))

    model.eval()
    # The safetensors files hold the model's very weights, so the model stands for both.
    opened = {path: _open(path, graph) or eager for path in paths}
    latencies = {run: _latency_ms(run, graph.probe(1)) for run in dict.fromkeys(opened.values())}
    quantised = next((run for path, run in opened.items() if _FORMATS[path.name] == "onnx_int8"), None)
    unquantised = next((run for run in opened.values() if run is not quantised), eager)

    scores: dict[Runtime, float] = {}
    samples = None
    if batches is not None:
        try:
            scores, samples = _scores({*opened.values(), unquantised}, task, call(model, graph.example), batches)
        except UserError as error:  # an unreadable image is no fault of the files
            log.warning("Not scoring the files. %s", error)

    rows = [
        {"file": path.name, "format": _FORMATS[path.name], "bytes": path.stat().st_size}
        | {"runtime": _RUNTIMES[path.suffix], "latency_ms": latencies[run], headline.key: scores.get(run)}
        for path, run in opened.items()
    ]
    caption = f"Latency is the median for a batch of one, on {threads} CPU thread{'s' * (threads > 1)}."
    caption += f" Scored on {samples:,} validation {noun}s." if scores else ""
    log.info("%s\n%s", _table(rows, headline if scores else None), caption)
    figures: Figures = {"exports": rows, "latency_threads": threads, "val_samples": samples}
    if scores and quantised:
        figures[f"fp32_{headline.key}"] = scores[unquantised]
        _say_what_int8_loses(headline, scores[unquantised], scores[quantised], reduce_range)
    return figures


def _open(path: Path, graph: Signature) -> Runtime | None:
    if path.suffix == ".onnx":
        return onnx_file.open_runtime(path, graph)
    return pt2_file.open_runtime(path) if path.suffix == ".pt2" else None


def _latency_ms(run: Runtime, inputs: ModelInputs) -> float:
    for _ in range(_WARM_UP_CALLS):
        run(inputs)
    seconds: list[float] = []
    while len(seconds) < _FEWEST_CALLS or (len(seconds) < _MOST_CALLS and sum(seconds) < _TIMING_SECONDS):
        start = time.perf_counter()
        run(inputs)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def _scores(
    runs: set[Runtime], task: Task, returned: Any, batches: Iterable[Batch]
) -> tuple[dict[Runtime, float], int]:
    """The headline for each, from one reading of the data. `returned` is an output of the model."""
    form = task.outputs(returned)
    if sum(isinstance(leaf, Tensor) for leaf in tree_leaves(form)) != 1:
        raise UserError("A graph gives one tensor. Let the task's `outputs` pick out the one that it scores.")
    sums: dict[Runtime, dict[str, Tensor]] = {run: {} for run in runs}
    samples = 0
    for batch in batches:
        samples += batch.size
        for run, totals in sums.items():
            outputs = _shaped_like(form, run(batch.inputs))
            for name, total in batch_sums(task, outputs, batch).items():
                totals[name] = total.double() + totals.get(name, 0)
    figures = {run: {"loss": it["loss"] / samples} | task.figures(it, samples) for run, it in sums.items()}
    name = task.metrics[0].name
    return {run: float(each[name]) for run, each in figures.items() if name in each}, samples


def _shaped_like(form: Any, logits: Tensor) -> Any:
    return tree_map_only(Tensor, lambda _: logits, form)


def _table(rows: list[Figures], headline: Metric | None) -> str:
    header = ["file", "bytes", "runtime", "latency"] + ([f"val {headline.title}"] if headline else [])
    cells = [
        [row["file"], f"{row['bytes']:,}", row["runtime"], f"{row['latency_ms']:.3f} ms"]
        + ([headline.show(row[headline.key])] if headline else [])
        for row in rows
    ]
    return format_table(header, cells)


def _say_what_int8_loses(headline: Metric, fp32: float, int8: float, reduce_range: bool) -> None:
    lost = int8 - fp32 if headline.smaller_is_better else fp32 - int8
    change = f"int8 takes {headline.title} from {headline.show(fp32)} to {headline.show(int8)}."
    if lost <= (_TOLERATED_POINTS if headline.percent else _TOLERATED_SHARE * abs(fp32)):
        log.info("%s", change)
        return
    cure = (
        "Try another export.calibration_samples or, for ARM or an x86 processor with VNNI, export.reduce_range=false"
        if reduce_range
        else "Leave export.reduce_range=false out, whose sums saturate on an x86 processor without VNNI"
    )
    log.warning("%s That is a large loss. %s. Or use the fp32 file.", change, cure)
