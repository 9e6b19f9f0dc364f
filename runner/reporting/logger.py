"""The base of every logger, and what a logger is told of its run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.reporting.figures import Figures, Metric


@dataclass(frozen=True)
class StageOutline:
    """A stage as planned."""

    name: str
    epochs: int
    steps: int
    flops: float  # over the whole stage; weighs the estimate of the time left


@dataclass(frozen=True)
class RunInfo:
    folder: Path
    config: dict[str, Any]
    hparams: dict[str, Any]  # the same few scalar settings for every run
    metrics: tuple[Metric, ...]  # the task's, with its headline first
    outline: list[StageOutline]
    # Of a resumed run: the rows, steps and training time that its checkpoint holds. Anything logged later is void.
    history: list[Figures]
    step: int = 0
    seconds: float = 0.0

    @property
    def reference(self) -> dict[int, Figures]:
        """Another run's figures by epoch, under this one's names. They say nothing of a run fitted to the clock."""
        points = self.config.get("reference", ()) if self.config.get("time") is None else ()
        names = {"train_loss": "train_loss", "score": self.metrics[0].key}
        return {it.get("epoch", 1): {names[key]: it[key] for key in names if it.get(key) is not None} for it in points}


class Logger:
    """Each method may be left out. Only the first rank logs."""

    def start(self, run: RunInfo) -> None:
        """Before the first step, and again in each process that resumes the run."""

    def log(self, figures: Figures, step: int) -> None:
        """The mean loss every `log_every` steps, or a row of metrics.csv. Only a row has the key `epoch`."""

    def log_picture(self, path: Path) -> None:
        """A picture has been drawn, or drawn again."""

    def finish(self, summary: Figures) -> None:
        """The content of summary.json, whether the run completed, stopped or failed."""

    def close(self) -> None:
        """Always the last call."""
