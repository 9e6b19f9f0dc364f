"""`mode=predict`: labels image files, a batch at a time, so that memory does not grow with their number."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from runner.data.sampling import share
from runner.data.source import Feed
from runner.data.unlabelled import InputFiles, Preprocessing, UnlabelledImages
from runner.errors import UserError
from runner.modes.input_spec import Described, described
from runner.modes.predictions import Cells, PredictionsFile, answer_cells
from runner.modes.score import trained_model
from runner.reporting.console import SECONDS_BETWEEN_LINES, Bar
from runner.reporting.tables import format_table, printable
from runner.run.build import Experiment
from runner.run.request import Request
from runner.training.engine import Engine
from runner.training.live import feed_for
from runner.utils import units
from runner.utils.signals import StopRequest, on_stop_signal
from runner.utils.torch_private import tree_leaves

log = logging.getLogger(__name__)

_LABELS_SHOWN, _FAULTS_SHOWN = 10, 5


def predict(experiment: Experiment, request: Request) -> None:
    config, ranks, task, device = request.config, experiment.ranks, experiment.task, experiment.device
    weights = described(experiment, request)
    preprocessing, info = _preprocessing(weights), weights.info
    files = InputFiles(Path(str(config.inputs)))
    files = ranks.broadcast(files)  # the folder may be growing, and all ranks must number its files alike
    model = trained_model(experiment, request, weights.source, info)
    precision, size = experiment.precision(model), preprocessing.stage_height
    engine = Engine(model, device=device, precision=precision, ranks=ranks, select_outputs=task.outputs)
    batch_size = math.ceil(config.batch_size / config.accumulate)
    feed = feed_for(engine, batch_size, size)
    stop, tally = StopRequest(), _Tally(len(files))

    with closing(engine), engine.evaluating() as forward, on_stop_signal(stop):
        columns = answer_cells(task.predict(forward(task.example(info, 1, size).inputs)), info.classes)[0]
        table = PredictionsFile(request.folder, list(columns)) if ranks.is_main else None
        own_rows = _rows(experiment, forward, files, preprocessing, feed, info.classes)
        with closing(own_rows), _bar(len(files), ranks.is_main) as bar:
            for own in own_rows:
                parts, stops = zip(*ranks.gather((own, stop.requested)), strict=True)
                rows = [row for part in parts for row in part]
                if table is not None:
                    table.add(rows)
                tally.add(rows, aloud=bool(bar.disable))
                bar.update(len(rows))
                if any(stops):
                    break

    unreadable, is_whole = tally.faults, tally.done == len(files)
    experiment.summary.update(predicted=tally.done - unreadable, unreadable=unreadable)
    if unreadable == len(files):
        raise UserError(
            f"Nothing in inputs={config.inputs} could be labelled. {printable(rows[0]['path'])}: {rows[0]['error']}."
        )
    experiment.summary["status"] = "completed" if is_whole else "interrupted"
    if table is not None:
        log.info("%s", _answer(rows[0]) if files.is_single else tally.closing_lines())
        log.info("Wrote %s", table.path)


def _preprocessing(weights: Described) -> Preprocessing:
    if not weights.info.input_shape:
        raise UserError("mode=predict reads images, which this model does not take. Use runner.load_model instead.")
    if (channels := weights.info.input_shape[0]) not in (1, 3):
        raise UserError(f"This model takes {channels} channels, and image files give 1 or 3. Use runner.load_model.")
    if weights.preprocessing is None:
        raise UserError(
            "These weights do not record how their images were prepared. Name their dataset class, with "
            "--config-dir FOLDER dataset=NAME."
        )
    return weights.preprocessing


def _rows(
    experiment: Experiment,
    forward: Callable[[Tensor], Any],
    files: InputFiles,
    preprocessing: Preprocessing,
    feed: Feed,
    classes: tuple[str, ...],
) -> Generator[list[Cells], None, None]:
    """This rank's rows of each batch, which may be none."""
    images = UnlabelledImages(files, preprocessing)
    with closing(images.batches(feed, experiment.workers)) as batches:
        for first in range(0, len(files), feed.batch_size):
            everyone = range(first, min(first + feed.batch_size, len(files)))
            numbers, rows = everyone[share(len(everyone), feed.rank, feed.world_size)], []
            if numbers:
                batch = next(batches)
                outputs = forward(batch.inputs)
                answers = answer_cells(experiment.task.predict(outputs), classes)
                states = batch.targets.tolist(), _has_nan(outputs, batch.size)
                for number, cells, is_unreadable, has_nan in zip(numbers, answers, *states, strict=True):
                    if is_unreadable:
                        cells = {"error": f"unreadable: {images.fault(number)}"}
                    elif has_nan:
                        cells = {"error": "the model's outputs are not finite; try amp=O0"}
                    rows.append({"path": files.name(number)} | cells)
            yield rows


def _has_nan(outputs: Any, samples: int) -> list[bool]:
    """For each sample. Plus infinity counts, since softmax makes NaN of it; minus infinity only rules a class out."""
    tensors = [it for it in tree_leaves(outputs) if isinstance(it, Tensor) and it.shape[:1] == (samples,)]
    return torch.stack([~(it.reshape(samples, -1) < math.inf).all(1) for it in tensors]).any(0).tolist()


def _bar(total: int, is_main: bool) -> Bar:
    is_shown = is_main and sys.stderr.isatty()
    return Bar(total=total, unit="img", file=sys.stderr, leave=False, dynamic_ncols=True, disable=not is_shown)


def _answer(row: Cells) -> str:
    """One image's, with the runners-up."""
    if "label" not in row:
        return ", ".join(printable(f"{name} {value}") for name, value in row.items())
    _, *cells = row.values()
    best, *others = (f"{label} ({float(share):.1%})" for label, share in zip(cells[::2], cells[1::2], strict=True))
    return printable(f"{row['path']}: {best}" + f", then {', '.join(others)}" * bool(others))


class _Tally:
    """Counts the rows, and tells of the first faults and of the progress."""

    def __init__(self, total: int) -> None:
        self.done = self.faults = 0
        self._total, self._labels = total, Counter[str]()
        self._began = self._spoke_at = monotonic()

    def add(self, rows: list[Cells], aloud: bool) -> None:
        self.done += len(rows)
        self._labels.update(row["label"] for row in rows if "label" in row)
        for row in (row for row in rows if "error" in row):
            self.faults += 1
            if self.faults <= _FAULTS_SHOWN and self._total > 1:
                log.warning("%s", printable(f"{row['path']}: {row['error']}"))
        if aloud and (now := monotonic()) - self._spoke_at >= SECONDS_BETWEEN_LINES:
            self._spoke_at, pace = now, self.done / (now - self._began)
            left = units.duration((self._total - self.done) / pace)
            log.info("%s", f"{self.done:,}/{self._total:,} images  {pace:,.0f} img/s  ~{left} left")

    def closing_lines(self) -> str:
        counts = [[label, f"{count:,}"] for label, count in self._labels.most_common(_LABELS_SHOWN)]
        if others := self._labels.most_common()[_LABELS_SHOWN:]:
            counts.append([f"({len(others):,} more)", f"{sum(count for _, count in others):,}"])
        seconds = units.duration(monotonic() - self._began)
        line = f"Labelled {self.done - self.faults:,} of {self._total:,} images in {seconds}."
        line += f" For {self.faults:,}, the error column says why not." * bool(self.faults)
        line += " Stopped early; the rows so far are kept." * (self.done < self._total)
        return f"{format_table(['label', 'images'], counts)}\n{line}" if counts else line
