"""What a run shows in TensorBoard.

The `tensorboard` folder is one run with every curve. TensorBoard colours by run, so each stage also has a run of its
own inside it, with the `by_stage` charts. In a sweep the colours must tell jobs apart, and those are left out.

TensorBoard orders tags by name, and its HParams tab shows the first five, so accuracy and cost are named to come first.
"""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.plugins.hparams import summary_v2

from runner.reporting.events import EVENT_FILES, EventFile, read_scalars
from runner.reporting.records import EpochRecord, StageOutline, StepRecord, Summary

# The summary's figures, by tag.
_FINAL = {
    "final/acc1": "val_acc1",
    "final/flops": "train_flops",
    "final/seconds": "train_seconds",
    "final/sparsity": "sparsity",
    "final/test_acc1": "test_acc1",
}


class Board:
    def __init__(
        self,
        folder: Path,
        outline: Sequence[StageOutline],
        history: Sequence[EpochRecord],
        start_step: int,
        by_stage: bool,
    ) -> None:
        self._root = folder / "tensorboard"
        self._outline = outline
        self._by_stage = by_stage and len(outline) > 1
        self._stage: tuple[int, EventFile] | None = None
        self._seconds = 0.0
        self._milliseconds = 0
        self._step = 0

        # The files are written afresh: a killed run's events past its checkpoint would give a step two values.
        old_files = sorted(self._root.rglob(EVENT_FILES))
        self._whole = EventFile(self._root)
        self._replay([path for path in old_files if path.parent == self._root], history, start_step)
        self.flush()
        for path in old_files:
            path.unlink()

    def add_step(self, record: StepRecord, wall_time: float) -> None:
        scalars = {
            "train/loss": record.train_loss,
            "train/lr": record.lr,
            "train/loss_scale": record.loss_scale,
            "model/stage": record.stage,
        }
        self._whole.add_scalars(scalars, record.step, wall_time)

    def add_epoch(self, record: EpochRecord, wall_time: float) -> None:
        if self._by_stage and record.val_acc1_after_change is not None:
            # A grown stage's line starts at the growth, which shows any dip.
            stage, entry = self._stage_file(record.stage), record.val_acc1_after_change
            stage.add_scalars({"by_stage/val_acc1": entry}, self._step, wall_time - record.train_seconds)
            stage.add_scalars(
                {"by_stage/val_acc1_vs_train_ms": entry}, self._milliseconds, wall_time - record.train_seconds
            )
        self._step = record.step
        self._seconds += record.train_seconds
        self._milliseconds = max(round(self._seconds * 1000), self._milliseconds + 1)
        scalars = {
            "accuracy/val_acc1": record.val_acc1,
            "val/acc5": record.val_acc5,
            "val/ema_acc1": record.ema_val_acc1,
            "val/loss": record.val_loss,
            "train/epoch_loss": record.train_loss,
            "train/lr": record.lr,
            "train/loss_scale": record.loss_scale,
            "train/images_per_second": record.images_per_second,
            "model/stage": record.stage,
            "model/params": record.params,
            "model/sparsity": record.sparsity,
        }
        self._whole.add_scalars(scalars, record.step, wall_time)
        self._whole.add_scalars({"accuracy/val_acc1_vs_train_ms": record.val_acc1}, self._milliseconds, wall_time)
        if self._by_stage:
            stage = self._stage_file(record.stage)
            names = ("val_acc1", "train_loss", "images_per_second")
            stage.add_scalars({f"by_stage/{name}": getattr(record, name) for name in names}, record.step, wall_time)
            stage.add_scalars({"by_stage/val_acc1_vs_train_ms": record.val_acc1}, self._milliseconds, wall_time)

    def add_hparams(self, name: str, hparams: Mapping[str, Any]) -> None:
        """Gives the run its row in the HParams tab, where `add_results` fills in the figures."""
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in hparams.items()}
        self._whole.add_summary(summary_v2.hparams_pb(values, trial_id=name), 0, time.time())
        self.flush()

    def add_results(self, summary: Summary) -> None:
        results = {tag: getattr(summary, name) for tag, name in _FINAL.items()}
        self._whole.add_scalars(results, summary.steps, time.time())

    def flush(self) -> None:
        self._whole.flush()
        if self._stage is not None:
            self._stage[1].flush()

    def close(self) -> None:
        try:
            self._whole.close()
        finally:
            self._close_stage()

    def _replay(self, files: Sequence[Path], history: Sequence[EpochRecord], start_step: int) -> None:
        steps: dict[int, StepRecord] = {}
        wall_times: dict[int, float] = {}
        for path in files if start_step else ():
            for step, wall_time, scalars in read_scalars(path):
                if step <= start_step and ("train/loss" in scalars or "accuracy/val_acc1" in scalars):
                    wall_times[step] = wall_time
                if step <= start_step and {"train/loss", "model/stage"} <= scalars.keys():
                    figures = (scalars[tag] for tag in ("train/loss", "train/lr", "train/loss_scale"))
                    steps[step] = StepRecord(step, int(scalars["model/stage"]), *figures)
        epochs = {record.step: record for record in history}
        for step in sorted(steps.keys() | epochs.keys()):
            wall_time = wall_times.get(step, time.time())
            if step in steps:
                self.add_step(steps[step], wall_time)
            if step in epochs:
                self.add_epoch(epochs[step], wall_time)

    def _stage_file(self, index: int) -> EventFile:
        if self._stage is None or self._stage[0] != index:
            self._close_stage()
            name = re.sub(r"[^\w.%]+", "_", self._outline[index].name.replace("/", "of")).strip("_")
            self._stage = index, EventFile(self._root / f"stage_{index:0{len(str(len(self._outline) - 1))}}_{name}")
        return self._stage[1]

    def _close_stage(self) -> None:
        if self._stage is not None:
            self._stage[1].close()
            self._stage = None
