"""What a run shows in TensorBoard.

The `tensorboard` folder is one run with every curve. TensorBoard colours by run, so each stage also has a run of its
own inside it, with the `by_stage` charts. In a sweep the colours must tell jobs apart, and those are left out.

TensorBoard orders tags by name, and its HParams tab shows the first five, so accuracy and cost are named to come first.
"""

import re
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorboard.plugins.hparams import summary_v2
from torch.utils.tensorboard import SummaryWriter

from runner.reporting.figures import Figures
from runner.reporting.logger import Logger, RunInfo
from runner.reporting.results import SWEEP_FILE, read_overrides, settings_of
from runner.reporting.tables import printable

_UNCHARTED = re.compile(r"epoch|step|train_seconds|train_flops|image_size|batch_size|skipped_steps|.*_change")
_OF_A_STEP = ("train/loss", "train/lr", "train/loss_scale", "model/stage")


class EventFile(SummaryWriter):
    """One TensorBoard run. Each tag's steps only rise: a second value for a step is dropped."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._last_step: dict[str, int] = {}

    def add(self, scalars: Figures, step: int, wall_time: float) -> None:
        for tag, value in scalars.items():
            if value is not None and step > self._last_step.get(tag, -1):
                self._last_step[tag] = step
                self.add_scalar(tag, value, step, wall_time)


class TensorBoardLogger(Logger):
    def __init__(self) -> None:
        self._files: dict[str, EventFile] = {}
        self._cleanup = ExitStack()
        self._seconds, self._milliseconds, self._step = 0.0, 0, 0

    def start(self, run: RunInfo) -> None:
        self._run, self._root, self._headline = run, run.folder / "tensorboard", run.metrics[0]
        if printable(str(self._root)) != str(self._root):  # TensorBoard takes only paths that are valid UTF-8
            self._root.mkdir(exist_ok=True)
            self._root = Path(self._cleanup.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)), "events")
            self._root.symlink_to(run.folder.absolute() / "tensorboard")
        in_sweep = (run.folder.parent / SWEEP_FILE).is_file()
        self._by_stage = len(run.outline) > 1 and not in_sweep
        # The files are written afresh: a killed run's events past its checkpoint would give a step two values.
        # purge_step cannot do this, since it would also purge the charts whose steps are milliseconds.
        old_files = sorted(self._root.rglob("events.out.tfevents.*"))
        self._whole = self._files[""] = EventFile(self._root)
        self._reference = None
        if run.reference and not in_sweep:
            self._reference = self._cleanup.enter_context(EventFile(self._root / "reference"))
        self._replay([path for path in old_files if path.parent == self._root and run.step])
        swept = settings_of(read_overrides(run.folder)) if in_sweep else {}  # every job has the same keys
        hparams = {key: value for key, value in run.hparams.items() if f"optimizer.{key}" not in swept} | swept
        values = {
            key: value if isinstance(value, int | float) else printable(str(value)) for key, value in hparams.items()
        }
        # SummaryWriter.add_hparams would make a second run of each job.
        assert self._whole.file_writer is not None
        self._whole.file_writer.add_summary(
            summary_v2.hparams_pb(values, trial_id=printable(run.folder.absolute().name)), 0
        )
        self._flush()
        for path in old_files:
            path.unlink()

    def log(self, figures: Figures, step: int) -> None:
        self._add(figures, step, time.time())
        self._flush()

    def finish(self, summary: Figures) -> None:
        name = self._headline.name
        final = {name: f"val_{name}", "flops": "train_flops", "seconds": "train_seconds", "sparsity": "sparsity"}
        final[f"test_{name}"] = f"test_{name}"
        self._whole.add({f"final/{tag}": summary.get(key) for tag, key in final.items()}, summary["steps"], time.time())

    def close(self) -> None:
        with self._cleanup:
            while self._files:
                self._files.popitem()[1].close()

    def _flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def _tag(self, name: str, is_epoch: bool) -> str:
        if name == self._headline.key and self._headline.percent:
            return f"accuracy/{name}"
        if name in ("stage", "params", "sparsity"):
            return f"model/{name}"
        if scored := re.fullmatch("(ema_)?val_(.+)", name):
            return f"val/{scored[1] or ''}{scored[2]}"
        return "train/epoch_loss" if name == "train_loss" and is_epoch else f"train/{name.removeprefix('train_')}"

    def _add(self, figures: Figures, step: int, wall_time: float) -> None:
        is_epoch, key = "epoch" in figures, self._headline.key
        charted = (name for name in figures if not _UNCHARTED.fullmatch(name))
        self._whole.add({self._tag(name, is_epoch): figures[name] for name in charted}, step, wall_time)
        if not is_epoch:
            return
        if self._reference and (theirs := self._run.reference.get(figures["epoch"])):
            self._reference.add({self._tag(name, True): value for name, value in theirs.items()}, step, wall_time)
            self._reference.flush()
        stage = self._stage_file(figures["stage"]) if self._by_stage else None
        if stage:  # a grown stage's line starts at the growth, which shows any dip
            entry, began = figures[f"{key}_after_change"], wall_time - figures["train_seconds"]
            stage.add({f"by_stage/{key}": entry}, self._step, began)
            stage.add({f"by_stage/{key}_vs_train_ms": entry}, self._milliseconds, began)
        self._step, self._seconds = step, self._seconds + figures["train_seconds"]
        self._milliseconds = max(round(self._seconds * 1000), self._milliseconds + 1)
        self._whole.add({f"{self._tag(key, True)}_vs_train_ms": figures[key]}, self._milliseconds, wall_time)
        if stage:
            names = (key, "train_loss", "images_per_second")
            stage.add({f"by_stage/{name}": figures[name] for name in names}, step, wall_time)
            stage.add({f"by_stage/{key}_vs_train_ms": figures[key]}, self._milliseconds, wall_time)

    def _replay(self, files: list[Path]) -> None:
        """Up to the checkpoint: its rows, and from the old files what is logged between rows."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        events: dict[int, tuple[float, Figures]] = {}
        for event in (event for path in files for event in LegacyEventFileLoader(str(path)).Load()):
            for item in event.summary.value:
                if item.tag in _OF_A_STEP and event.step <= self._run.step:
                    events.setdefault(event.step, (event.wall_time, {}))[1][item.tag] = item.simple_value
        rows = list(self._run.history)
        for step in sorted(events.keys() | {row["step"] for row in rows}):
            wall_time, scalars = events.get(step, (time.time(), {}))
            self._whole.add(scalars, step, wall_time)
            if rows and rows[0]["step"] == step:
                self._add(rows.pop(0), step, wall_time)

    def _stage_file(self, index: int) -> EventFile:
        outline = self._run.outline
        title = re.sub(r"[^\w.%]+", "_", outline[index].name.replace("/", "of")).strip("_")
        name = f"stage_{index:0{len(str(len(outline) - 1))}}_{title}"
        if name not in self._files:
            for earlier in [other for other in self._files if other]:  # each open file keeps a thread
                self._files.pop(earlier).close()
            self._files[name] = EventFile(self._root / name)
        return self._files[name]
