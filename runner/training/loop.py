"""The training loop. It knows stages and steps, and never asks which strategy, device or amp level it runs."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from runner.data.batches import Batches
from runner.data.source import Batch, Data, HeldOut
from runner.optim.schedule import Schedule
from runner.reporting.figures import Figures, epoch_columns
from runner.reporting.run import RunReporter
from runner.sparse.pruning.masks import overall_sparsity
from runner.sparse.stages import Tensors, enter_stage
from runner.training.checkpoint import CheckpointWriter
from runner.training.clock import Clock
from runner.training.components import Components
from runner.training.evaluation import EvaluationStoppedError, Scores, prefixed, score_split
from runner.training.live import LiveStage
from runner.training.mistakes import AnswerLog
from runner.training.monitors import DataWait, DivergedError, LossBuffer, cure_for_waiting
from runner.training.results import outline
from runner.training.state import EpochTally, RunState
from runner.training.timeline import Span, result_stage
from runner.utils.signals import StopRequest, on_stop_signal


@dataclass
class Trainer:
    parts: Components
    data: Data
    spans: list[Span]
    schedule: Schedule
    state: RunState
    writer: CheckpointWriter | None  # these two are None on all ranks but the first
    reporter: RunReporter | None
    clock: Clock | None = None  # it owns `spans`, for a run with time=

    def __post_init__(self) -> None:
        self.progress, self._config, self._headline = self.state.progress, self.parts.config, self.parts.task.metrics[0]
        self.result_scores: Scores | None = None  # on the validation split, if this process has scored the result
        self._stop = StopRequest()
        self._losses, self._answers = LossBuffer(self.progress, self.parts.ranks), AnswerLog()
        self._data_wait = DataWait(lambda: cure_for_waiting(self.data, self._config, self.parts.ranks.cores))
        self._saved_at = self._clock = time.perf_counter()

    def run(self) -> bool:
        """Trains to the end and returns True, or saves on a stop request and returns False."""
        with on_stop_signal(self._stop):
            self._live = LiveStage(self.parts, self._span.stage, self.state)
            try:
                self._restore_randomness()
                self._snapshot()
                self._write(is_best=self.progress.is_at_best and not self.progress.step)
                return self._run_stages()
            except EvaluationStoppedError:
                self._save()
                return False
            finally:
                if hasattr(self, "_live"):
                    self._live.engine.close()

    @property
    def _span(self) -> Span:
        return self.spans[self.progress.stage]

    @property
    def _epoch_steps(self) -> int:
        left = self._span.stage.steps - self.progress.stage_step
        return min(self._span.steps_per_epoch, self.progress.tally.batches + left)

    def _has_stage_ended(self) -> bool:
        return self.progress.has_ended(self._span.stage, self._config.early_stopping.patience)

    def _run_stages(self) -> bool:
        progress = self.progress
        while True:
            if self._has_stage_ended():
                if progress.stage + 1 == len(self.spans):
                    break
                self._enter_next_stage()
            if not self._train_epoch():
                return False
            self._finish_epoch()
        if self._test():  # a resumed run's budget may end just where it had stopped
            self._snapshot()
            self._write(ends_stage=True)
        if self.writer and self._span.stage.is_control:
            self.writer.end_on_stage(result_stage(self.spans), progress)
        return True

    def _enter_next_stage(self) -> None:
        progress, state = self.progress, self.state
        self._clock = time.perf_counter()
        self._live.snapshot()
        self._live.engine.close()
        del self._live
        progress.stage, progress.stage_step, progress.stale_epochs = progress.stage + 1, 0, 0
        state.model = enter_stage(self.parts.strategy, [span.stage for span in self.spans], progress.stage, state.model)
        self._live = LiveStage(self.parts, self._span.stage, state)
        self._restore_randomness()
        self._charge_time()

    def _train_epoch(self) -> bool:
        progress, span, live, tally = self.progress, self._span, self._live, self.progress.tally
        before, after = (f"{self._headline.key}_{when}_change" for when in ("before", "after"))
        if progress.stage and not progress.stage_step and span.stage.inherits:
            is_scored = span.stage.is_scored_on_entry(self.spans[progress.stage - 1].stage)
            tally.figures = {before: progress.history[-1][self._headline.key]} | ({} if is_scored else {after: None})
        if before in tally.figures and after not in tally.figures:
            tally.figures[after] = self._evaluate().figures[self._headline.name]
        batches = self._epoch_steps
        if self.reporter:
            of_images = bool(self.data.info.input_shape)
            self.reporter.console.begin_epoch(progress.epoch + 1, progress.stage, batches, tally.batches, of_images)
        self._clock = time.perf_counter()
        live.engine.train()
        if self.clock and progress.stage_step < span.stage.steps:
            batches, self.clock.next_fit = span.steps_per_epoch, progress.step  # the stage may yet grow longer
            if isinstance(self.data, Batches):
                ramp = self._config.dataset.augment.ramp_epochs * span.stretch
                self.data.augment = replace(self.data.augment, ramp_epochs=ramp)
        with closing(self.data.train_batches(live.feed, progress.epoch, tally.batches, batches)) as loader:
            for batch in self._data_wait.timed(loader, tally):
                if self.clock and progress.step >= self.clock.next_fit:
                    self._refit(self.clock)
                if self._step(batch) and not self._pause():
                    return False
                if progress.stage_step == self._span.stage.steps:
                    break
        self._log_losses()
        self._charge_time()
        if self.clock:
            self.clock.lap()
        return True

    def _refit(self, clock: Clock) -> None:
        clock.lap()
        clock.fit()
        if self.reporter:
            self.reporter.console.follow(outline(self.parts, self.spans), self._epoch_steps)

    def _step(self, batch: Batch) -> bool:
        """Trains and reports. Returns whether a save or a stop is due."""
        progress, span, live, ranks = self.progress, self._span, self._live, self.parts.ranks
        # Ranks vote before the step and count after it, so that none has to wait for the others.
        is_due = ranks.start_any(self._wants_pause()) if ranks.world_size > 1 else self._wants_pause
        position, factor = (
            span.schedule_position(progress.stage_step),
            span.lr_factor(self.schedule, progress.stage_step),
        )
        self._losses.add(live.train_step(batch, factor, progress.stage_step + 1), batch.global_size)
        self._answers.add(batch, live.answers)
        progress.step += 1
        progress.stage_step += 1
        progress.tally.batches += 1
        progress.tally.samples += batch.global_size
        if live.ema:
            with torch.no_grad():
                live.ema.update(progress.step, position)
        if self.reporter:
            self.reporter.console.advance(batch.global_size)
        if progress.step % self._config.log_every == 0:
            self._log_losses()
        return is_due()

    def _wants_pause(self) -> bool:
        minutes = self._config.checkpoint_every or math.inf
        return self._stop.requested or time.perf_counter() - self._saved_at >= 60 * minutes

    def _pause(self) -> bool:
        """Saves. False when the run should stop."""
        self._log_losses()
        self._charge_time()
        self._save()
        self._clock = time.perf_counter()
        return not self.parts.ranks.any(self._stop.requested)

    def _finish_epoch(self) -> None:
        progress, live, tally, stage = self.progress, self._live, self.progress.tally, self._span.stage
        if not tally.loss_samples:
            raise DivergedError("the loss was not finite for a whole epoch", progress.step)
        headline, scores = self._headline, self._evaluate()
        row = self._epoch_row() | prefixed("val", scores.figures)
        progress.val_samples = row.pop("val_samples")
        if live.ema:
            averaged = self._evaluate(weights=live.ema.tensors)
            row[f"ema_{headline.key}"] = averaged.figures[headline.name]
            scores = averaged if progress.best_by == f"ema_{headline.key}" else scores
        is_target = progress.stage == result_stage(self.spans)
        is_target = is_target and self.parts.strategy.is_target(progress.stage, progress.stage_step)
        is_best = is_target and self._beats(row, progress.best_row or {headline.key: progress.best})
        is_stale = is_target and not is_best
        if is_stale and progress.best_row.get("epoch") == 0:  # a run that is still catching up with its start improves
            is_stale = bool(progress.history) and not self._beats(row, progress.history[-1 - progress.stale_epochs])
        stale_epochs, patience = (progress.stale_epochs + 1) * is_stale, self._config.early_stopping.patience
        if ends_stage := progress.stage_step == stage.steps or stale_epochs >= (patience or math.inf):
            self._test()
        by_layer = live.sparsity_by_layer()
        row["sparsity"] = overall_sparsity(by_layer)
        self._snapshot()
        # Only from here does the epoch count: a stop in the scoring above leaves it still to be finished.
        progress.history.append(row)
        progress.epoch += 1
        progress.tally, progress.stale_epochs = EpochTally(), stale_epochs
        if not stage.is_control:
            progress.sparsity_by_layer = by_layer
        if is_best:
            self.result_scores = scores
            progress.choose(row, headline)
        self._write(is_best=is_best, ends_stage=ends_stage)
        if self.reporter:
            self.reporter.log(row, progress.step)

    def _beats(self, row: Figures, rival: Figures) -> bool:
        """Where scores may not choose, the later model always wins."""
        return not self.parts.may_choose or self.progress.beats(row, rival, self.parts.task.metrics)

    def _test(self) -> bool:
        """In a run of several rounds, scores the test split once for each, since each is a result of its own."""
        progress, ends = self.progress, [not span.stage.inherits for span in self.spans[1:]]
        is_result = any(ends) and [*ends, True][progress.stage]
        if is_due := is_result and self.data.info.test_samples > 0 and progress.stage not in progress.tests:
            progress.tests[progress.stage] = prefixed("test", self._evaluate("test").figures)
        return is_due

    def _epoch_row(self) -> Figures:
        progress, tally, stage, live = self.progress, self.progress.tally, self._span.stage, self._live
        return {
            **dict.fromkeys(epoch_columns(self.parts.task.metrics)),
            **self._step_figures(tally.loss_sum / tally.loss_samples),
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "params": live.cost.params,
            "train_seconds": tally.seconds,
            "images_per_second": tally.samples / tally.seconds,
            "data_wait_seconds": tally.data_wait_seconds,
            "train_flops": live.cost.train_flops * tally.samples,
            "image_size": self.parts.image_size(stage),
            "batch_size": stage.batch_size,
            "skipped_steps": live.engine.skipped_steps,
            **tally.figures,
            **{name: float(value) for name, value in live.hook.figures().items()},
        }

    def _step_figures(self, loss: float) -> Figures:
        scale = self._live.engine.loss_scale
        return {"stage": self.progress.stage, "train_loss": loss, "lr": self._last_lr(), "loss_scale": scale}

    def _last_lr(self) -> float:
        span = self._span
        factor = span.lr_factor(self.schedule, self.progress.stage_step - 1)
        return self._live.engine.base_lr * factor * span.stage.lr_scale

    def _log_losses(self) -> None:
        if (loss := self._losses.drain()) is not None and self.reporter:
            self.reporter.log(self._step_figures(loss), self.progress.step)

    def _evaluate(self, split: HeldOut = "val", weights: Tensors | None = None) -> Scores:
        batches = self.data.eval_batches(self._live.eval_feed, split, self._config.limit_val_batches)
        return score_split(self._live.engine, self.parts.task, batches, weights, lambda: self._stop.requested)

    def _charge_time(self) -> None:
        self.parts.device.synchronize()
        self.progress.tally.seconds += time.perf_counter() - self._clock

    def _restore_randomness(self) -> None:
        """Building the live objects draws random numbers, and must not shift the run's own."""
        rank = self.parts.ranks.rank
        self.parts.device.seed((self._config.seed + 7919 * rank + 104_729 * self.progress.step) % 2**32)
        if rank < len(self.state.rng):
            self.parts.device.set_rng_state(self.state.rng[rank])

    def _save(self) -> None:
        self._snapshot()
        self._write()

    def _snapshot(self) -> None:
        self._live.snapshot()
        self.progress.mistakes = self._answers.drain(self.parts.ranks, self.progress.mistakes)
        model = self.state.model
        moments = (value for entry in model.optimizer.values() for value in entry.values() if torch.is_tensor(value))
        # Buffers may hold infinities on purpose, as attention masks do.
        broken = any(not math.isfinite(model.weights[name].sum()) for name in self._live.engine.parameters) or any(
            math.isnan(tensor.sum()) and tensor.isnan().any() for tensor in (*model.weights.values(), *moments)
        )
        if self.parts.ranks.any(broken):
            raise DivergedError("the weights are no longer finite", self.progress.step)

    def _write(self, *, is_best: bool = False, ends_stage: bool = False) -> None:
        if self.clock:
            self.progress.seconds = self.clock.spent
        if self.writer:
            self.writer.save(self.state, is_best=is_best, ends_stage=ends_stage)
        self._live.release()
        self._saved_at = time.perf_counter()
