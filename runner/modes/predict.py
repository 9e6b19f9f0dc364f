"""`mode=predict`: labels image files, a batch at a time, so that memory does not grow with their number."""

import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from runner.data.folders.imagenet import imagenet_ids
from runner.data.sampling import share
from runner.data.source import Feed
from runner.data.unlabelled import InputFiles, Preprocessing, UnlabelledImages
from runner.errors import UserError
from runner.models.published import imagenet_names
from runner.modes.evaluate import inference_engine, trained_model
from runner.modes.input_spec import InputSpec, input_spec
from runner.reporting.console import SECONDS_BETWEEN_LINES, Bar
from runner.reporting.tables import as_text, csv_text, format_table, printable
from runner.run.build import count_workers
from runner.run.rank import Run
from runner.tasks.classification import Ranking
from runner.utils import units
from runner.utils.signals import StopRequest, on_stop_signal
from runner.utils.torch_private import tree_leaves

log = logging.getLogger(__name__)

_LABELS_SHOWN, _FAULTS_SHOWN = 10, 5
PREDICTIONS_FILE = "predictions.csv"

Cells = dict[str, str]  # by column


def predict(run: Run) -> None:
    config, ranks, task, spec = run.config, run.ranks, run.task, input_spec(run)
    preprocessing, info = _preprocessing(spec), spec.info
    files = InputFiles(Path(str(config.inputs)))
    files = ranks.broadcast(files)  # the folder may be growing, and all ranks must number its files alike
    size = preprocessing.stage_height
    engine, feed = inference_engine(run, trained_model(run, spec.source, info), size)
    stop, tally = StopRequest(), _Tally(len(files))

    with closing(engine), engine.evaluating() as forward, on_stop_signal(stop):
        columns = answer_cells(task.predict(forward(task.example(info, 1, size).inputs)), info.classes)[0]
        table = PredictionsFile(run.request.folder, list(columns)) if ranks.is_main else None
        own_rows = _rows(run, forward, files, preprocessing, feed, info.classes)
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
    run.summary.update(predicted=tally.done - unreadable, unreadable=unreadable)
    if unreadable == len(files):
        raise UserError(
            f"Nothing in inputs={config.inputs} could be labelled. {printable(rows[0]['path'])}: {rows[0]['error']}."
        )
    run.summary["status"] = "completed" if is_whole else "interrupted"
    if table is not None:
        log.info("%s", _answer(rows[0]) if files.is_single else tally.closing_lines())
        log.info("Wrote %s", table.path)


def _preprocessing(spec: InputSpec) -> Preprocessing:
    if not spec.info.input_shape:
        raise UserError("mode=predict reads images, which this model does not take. Use runner.load_model instead.")
    if (channels := spec.info.input_shape[0]) not in (1, 3):
        raise UserError(f"This model takes {channels} channels, and image files give 1 or 3. Use runner.load_model.")
    if spec.preprocessing is None:
        raise UserError(
            "These weights do not record how their images were prepared. Name their dataset class, with "
            "--config-dir FOLDER dataset=NAME."
        )
    return spec.preprocessing


def _rows(
    run: Run,
    forward: Callable[[Tensor], Any],
    files: InputFiles,
    preprocessing: Preprocessing,
    feed: Feed,
    classes: tuple[str, ...],
) -> Generator[list[Cells], None, None]:
    """This rank's rows of each batch, which may be none."""
    images = UnlabelledImages(files, preprocessing)
    with closing(images.batches(feed, count_workers(run.config, run.ranks))) as batches:
        for first in range(0, len(files), feed.batch_size):
            everyone = range(first, min(first + feed.batch_size, len(files)))
            numbers, rows = everyone[share(len(everyone), feed.rank, feed.world_size)], []
            if numbers:
                batch = next(batches)
                outputs = forward(batch.inputs)
                answers = answer_cells(run.task.predict(outputs), classes)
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
    places = [key.removeprefix("label") for key in row if key.startswith("label")]
    best, *others = (f"{_title(row, at)} ({float(row[f'probability{at}']):.1%})" for at in places)
    return printable(f"{row['path']}: {best}, then {', '.join(others)}" if others else f"{row['path']}: {best}")


def _title(row: Cells, place: str = "") -> str:
    return " ".join(row[key] for key in (f"label{place}", f"name{place}") if key in row)


class _Tally:
    """Counts the rows, and tells of the first faults and of the progress."""

    def __init__(self, total: int) -> None:
        self.done = self.faults = 0
        self._total, self._labels = total, Counter[str]()
        self._began = self._spoke_at = monotonic()

    def add(self, rows: list[Cells], aloud: bool) -> None:
        self.done += len(rows)
        self._labels.update(_title(row) for row in rows if "label" in row)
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
        if self.faults:
            line += f" For {self.faults:,}, the error column says why not."
        if self.done < self._total:
            line += " Stopped early; the rows so far are kept."
        return f"{format_table(['label', 'images'], counts)}\n{line}" if counts else line


def answer_cells(answers: Any, classes: Sequence[str]) -> list[Cells]:
    """For each sample, from what a task's `predict` returns."""
    if isinstance(answers, Tensor):
        rows = answers.reshape(len(answers), -1).tolist()
        return [{_column("prediction", at): _number(value) for at, value in enumerate(row)} for row in rows]
    if not isinstance(answers, Ranking):
        raise UserError(
            f"mode=predict cannot write a {type(answers).__name__} as a row. Let the task's `predict` return a tensor "
            "or a runner.tasks.classification.Ranking."
        )
    names = dict(zip(imagenet_ids(), imagenet_names(), strict=True))
    has_names, samples = all(label in names for label in classes), []
    for labels, probabilities in zip(answers.labels.tolist(), answers.probabilities.tolist(), strict=True):
        cells: Cells = {}
        # Half precision makes ties. The first class wins them, as when the model is scored.
        for at, (label, chance) in enumerate(sorted(zip(labels, probabilities, strict=True), key=_likeliest_first)):
            cells |= {_column("label", at): classes[label], _column("probability", at): _number(chance)}
        if has_names:
            cells |= {_column("name", at): names[cells[_column("label", at)]] for at in range(len(labels))}
        samples.append(cells)
    return samples


def _likeliest_first(answer: tuple[int, float]) -> tuple[float, int]:
    return -answer[1], answer[0]


def _column(name: str, place: int) -> str:
    return f"{name}_{place + 1}" if place else name


def _number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class PredictionsFile:
    """Whatever ends the run, the file holds whole rows."""

    def __init__(self, folder: Path, answer_columns: Sequence[str]) -> None:
        self.path, self._columns = folder / PREDICTIONS_FILE, ["path", *answer_columns, "error"]
        self.path.write_bytes(b"")
        self.add([{name: name for name in self._columns}])

    def add(self, rows: Sequence[Cells]) -> None:
        text = csv_text([as_text(row.get(name)) for name in self._columns] for row in rows)
        size = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
        except OSError:
            os.truncate(self.path, size)  # a full disk may have taken half a row
            raise
