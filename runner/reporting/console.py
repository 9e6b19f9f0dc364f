"""The console: log messages, and a progress bar on a terminal or a plain line now and then elsewhere."""

import logging
import math
import sys
import threading
from collections.abc import Mapping, Sequence
from time import monotonic

from tqdm import tqdm

from runner.reporting.figures import LOSS, Figures
from runner.reporting.logger import Logger, RunInfo, StageOutline
from runner.reporting.tables import MASKS_NOTE, sparsity_table, stage_table
from runner.utils import units

log = logging.getLogger(__name__)

SECONDS_BETWEEN_BARS = 0.2
SECONDS_BETWEEN_LINES = 30.0


class Bar(tqdm):
    """A tqdm bar with no monitor thread and no lock between processes, so that nothing outlives a run."""

    monitor_interval = 0


Bar.set_lock(threading.RLock())


class ConsoleHandler(logging.Handler):
    """Writes to the current sys.stdout, and warnings and errors to sys.stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            text = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
            with Bar.external_write_mode(file=stream):
                stream.write(text + "\n")
                stream.flush()
        except OSError:
            pass  # a closed pipe or a lost terminal must not end the run, and train.log still has the message
        except Exception:
            self.handleError(record)


def seconds_left(outline: Sequence[StageOutline], stage: int, step: int, paces: Mapping[int, float]) -> float:
    """From `paces`, the seconds a step of this stage and the earlier ones, and the later stages' FLOPs."""
    current = outline[stage]
    steps = float(max(sum(earlier.steps for earlier in outline[: stage + 1]) - step, 0))
    power = units.STEP_TIME_POWER
    if paces.get(stage - 1) and paces[stage] and (growth := _cost_ratio(current, outline[stage - 1])) > 1.2:
        power = min(max(math.log(paces[stage] / paces[stage - 1], growth), 0), 1)
    steps += sum(later.steps * _cost_ratio(later, current) ** power for later in outline[stage + 1 :])
    return steps * paces[stage]


def _cost_ratio(stage: StageOutline, base: StageOutline) -> float:
    """Of a step's FLOPs, or 1 where they are not known."""
    return stage.flops * base.steps / (base.flops * stage.steps) if stage.flops and base.flops else 1.0


class Console(Logger):
    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._bar: Bar | None = None
        self._stage = -1
        self._stage_began = (0.0, 0)  # time, step
        self._paces: dict[int, float] = {}
        self._epoch = self._epoch_steps = self._epoch_first_step = self._images = 0
        self._epoch_began = self._next_draw = 0.0
        self._loss: float | None = None
        self._unit = "img/s"

    def start(self, run: RunInfo) -> None:
        self._headline, self._step, self._began = run.metrics[0], run.step, monotonic() - run.seconds
        self._reference = run.reference
        self.follow(run.outline)

    def follow(self, outline: list[StageOutline], steps_in_epoch: int = 0) -> None:
        self._outline, self._epochs = outline, sum(stage.epochs for stage in outline)
        self._epoch_steps = steps_in_epoch

    def begin_epoch(self, epoch: int, stage: int, steps_in_epoch: int, done_in_epoch: int, of_images: bool) -> None:
        now, self._unit = monotonic(), "img/s" if of_images else "samples/s"
        if stage != self._stage:
            self._stage, self._stage_began = stage, (now, self._step)
        self._epoch, self._epoch_steps, self._epoch_first_step = epoch, steps_in_epoch, self._step - done_in_epoch
        self._epoch_began, self._images = now, 0
        if not self._on_terminal:
            self._next_draw = now + SECONDS_BETWEEN_LINES

    def advance(self, images: int) -> None:
        self._step += 1
        self._images += images
        if monotonic() >= self._next_draw:
            self._draw()

    def log(self, figures: Figures, step: int) -> None:
        if "epoch" not in figures:
            self._loss = figures["train_loss"]
            return
        headline = self._headline
        parts = [self._place(figures["epoch"], figures["stage"]), f"loss {figures['train_loss']:.4f}"]
        parts += [f"val {each.short_title} {each.show(figures[each.key])}" for each in dict.fromkeys((LOSS, headline))]
        if (averaged := figures[f"ema_{headline.key}"]) is not None:
            parts.append(f"EMA {headline.show(averaged)}")
        if theirs := self._reference.get(figures["epoch"]):
            shown = (headline.show(it) if key == headline.key else f"loss {it:.2f}" for key, it in theirs.items())
            parts.append(f"(reference: {', '.join(shown)})")
        if figures["sparsity"]:
            parts.append(f"sparsity {figures['sparsity']:.1%}")
        parts += [f"lr {figures['lr']:.3g}", f"{figures['images_per_second']:,.0f} {self._unit}"]
        parts += [units.duration(figures["train_seconds"]), self._time_left() * (figures["epoch"] < self._epochs)]
        log.info("%s", "  ".join(filter(None, parts)))

    def show_stages(self, summary: Figures) -> None:
        self.close()
        if summary["stages"]:
            log.info("\n%s\n", stage_table(summary["stages"], self._headline))
        if summary["sparsity"] and summary["sparsity_by_layer"]:
            log.info("%s\n%s\n", sparsity_table(summary["sparsity_by_layer"]), MASKS_NOTE)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _draw(self) -> None:
        now = monotonic()
        place = (
            f"{self._place(self._epoch, self._stage)}  step {self._step - self._epoch_first_step}/{self._epoch_steps}"
        )
        pace = f"{self._images / max(now - self._epoch_began, 1e-9):,.0f} {self._unit}  {self._time_left()}"
        if not self._on_terminal:
            self._next_draw = now + SECONDS_BETWEEN_LINES
            loss = "" if self._loss is None else f"loss {self._loss:.4f}  "
            log.info("%s  %s%s  (%s so far)", place, loss, pace, units.duration(now - self._began))
            return
        self._next_draw = now + SECONDS_BETWEEN_BARS
        total = sum(stage.steps for stage in self._outline)
        if self._bar is None:
            # The bar comes last, so that a narrow terminal cuts it and not the figures.
            layout = "{desc} {percentage:3.0f}%|{bar}|"
            self._bar = Bar(
                desc=place, total=total, bar_format=layout, file=sys.stderr, leave=False, dynamic_ncols=True
            )
        self._bar.n, self._bar.total = min(self._step, total), total
        self._bar.set_description_str(f"{place}  {pace}")

    def _place(self, epoch: int, stage: int) -> str:
        place = f"epoch {epoch:>{len(str(self._epochs))}}/{self._epochs}"
        return f"{place}  stage {stage} ({self._outline[stage].name})" if len(self._outline) > 1 else place

    def _time_left(self) -> str:
        began, first_step = self._stage_began
        if self._step == first_step or self._stage < 0:
            return ""
        self._paces[self._stage] = (monotonic() - began) / (self._step - first_step)
        return f"~{units.duration(seconds_left(self._outline, self._stage, self._step, self._paces))} left"
