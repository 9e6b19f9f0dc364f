"""The training loop. It knows stages and steps, and never asks which strategy, device or amp level it runs."""

import math
import time
from contextlib import closing
from dataclasses import dataclass

import torch

from runner.data.source import Data, HeldOut
from runner.reporting.records import EpochRecord, StepRecord
from runner.reporting.run import RunReporter
from runner.signals import on_stop_signal
from runner.sparse.stages import Tensors
from runner.training.checkpoint import CheckpointWriter
from runner.training.cost import Cost
from runner.training.evaluation import EvaluationStoppedError, Score, evaluate
from runner.training.live import LiveStage, Workbench, overall_sparsity
from runner.training.losses import DivergedError, LossBuffer
from runner.training.schedule import Schedule
from runner.training.state import EpochTally, RunState
from runner.training.stop import StopRequest
from runner.training.timeline import Span, result_stage


@dataclass
class Trainer:
    bench: Workbench
    data: Data
    spans: list[Span]
    costs: list[Cost]
    schedule: Schedule
    state: RunState
    seed: int
    log_every: int
    checkpoint_minutes: float | None
    limit_val_batches: int | None
    writer: CheckpointWriter | None  # these two are None on all ranks but the first
    reporter: RunReporter | None

    def __post_init__(self) -> None:
        self.progress = self.state.progress
        self._stop = StopRequest()
        self._losses = LossBuffer(self.progress, self.bench.ranks)
        self._saved_at = self._clock = time.perf_counter()

    def run(self) -> bool:
        """Trains to the end and returns True, or saves on a stop request and returns False."""
        with on_stop_signal(self._stop):
            self._live = LiveStage(self.bench, self._span.stage, self.state)
            try:
                self._restore_randomness()
                self._save()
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

    def _run_stages(self) -> bool:
        progress = self.progress
        while True:
            if progress.stage_step == self._span.stage.steps and not progress.tally.batches:
                if progress.stage + 1 == len(self.spans):
                    break
                self._enter_next_stage()
            if not self._train_epoch():
                return False
            self._finish_epoch()
        if self.writer and self._span.stage.is_control:
            self.writer.end_on_stage(result_stage(self.spans), progress)
        return True

    def _enter_next_stage(self) -> None:
        progress, state = self.progress, self.state
        self._clock = time.perf_counter()
        self._live.capture()
        self._live.engine.close()
        del self._live
        progress.stage, progress.stage_step = progress.stage + 1, 0
        state.model = self.bench.strategy.enter(state.model, progress.stage)
        self._live = LiveStage(self.bench, self._span.stage, state)
        self._restore_randomness()
        self._charge_time()

    def _train_epoch(self) -> bool:
        progress, span, live, tally = self.progress, self._span, self._live, self.progress.tally
        if progress.stage and not progress.stage_step and span.stage.inherits:
            tally.val_acc1_before_change = progress.history[-1].val_acc1
            tally.val_acc1_after_change = self._evaluate().acc1
        batches = min(span.steps_per_epoch, tally.batches + span.stage.steps - progress.stage_step)
        if self.reporter:
            self.reporter.begin_epoch(progress.epoch + 1, progress.stage, batches, tally.batches)
        self._clock = time.perf_counter()
        live.engine.train()
        with closing(self.data.train_batches(live.feed, progress.epoch, tally.batches, batches)) as loader:
            for batch in loader:
                position = span.schedule_position(progress.stage_step)
                factor = self.schedule.factor(position, span.schedule_epochs)
                self._losses.add(live.train_step(batch, factor, progress.stage_step + 1), batch.global_size)
                progress.step += 1
                progress.stage_step += 1
                tally.batches += 1
                tally.samples += batch.global_size
                if live.ema:
                    with torch.no_grad():
                        live.ema.update(progress.step, position)
                if not self._after_step(batch.global_size):
                    return False
        self._log_losses()
        self._charge_time()
        return True

    def _after_step(self, samples: int) -> bool:
        """Reports, and saves if one is due. False when the run should stop."""
        if self.reporter:
            self.reporter.advance(samples)
        if self.progress.step % self.log_every == 0:
            self._log_losses()
        minutes, ranks = self.checkpoint_minutes, self.bench.ranks
        due = minutes is not None and time.perf_counter() - self._saved_at >= 60 * minutes
        if not ranks.any(due or self._stop.requested):
            return True
        self._log_losses()
        self._charge_time()
        self._save()
        self._clock = time.perf_counter()
        return not ranks.any(self._stop.requested)

    def _finish_epoch(self) -> None:
        progress, live, tally, stage = self.progress, self._live, self.progress.tally, self._span.stage
        if not tally.loss_samples:
            raise DivergedError("the loss was not finite for a whole epoch", progress.step)
        score = self._evaluate()
        ema_score = self._evaluate(weights=live.ema.tensors) if live.ema else None
        ends_stage = progress.stage_step == stage.steps
        # A stage that the next does not build on is a result of its own.
        is_result = progress.stage + 1 == len(self.spans) or not self.spans[progress.stage + 1].stage.inherits
        if ends_stage and is_result and self.data.info.test_samples:
            progress.test_acc1[progress.stage] = self._evaluate("test").acc1
        by_layer = live.sparsity_by_layer()
        self._capture()

        record = self._epoch_record(score, ema_score, overall_sparsity(by_layer))
        progress.history.append(record)
        progress.epoch += 1
        progress.val_samples = score.samples
        progress.tally = EpochTally()
        if not stage.is_control:
            progress.sparsity_by_layer = by_layer
        is_best = self.bench.strategy.is_target(progress.stage, progress.stage_step) and (
            progress.best_acc1 is None or score.acc1 > progress.best_acc1
        )
        if is_best:
            progress.best_acc1 = score.acc1
        self._write(is_best=is_best, ends_stage=ends_stage)
        if self.reporter:
            self.reporter.log_epoch(record)

    def _epoch_record(self, score: Score, ema_score: Score | None, sparsity: float) -> EpochRecord:
        progress, tally, stage = self.progress, self.progress.tally, self._span.stage
        cost, engine = self.costs[progress.stage], self._live.engine
        return EpochRecord(
            epoch=progress.epoch + 1,
            step=progress.step,
            stage=progress.stage,
            params=cost.params,
            sparsity=sparsity,
            lr=self._last_lr(),
            train_loss=tally.loss_sum / tally.loss_samples,
            val_loss=score.loss,
            val_acc1=score.acc1,
            train_seconds=tally.seconds,
            val_acc5=score.acc5,
            images_per_second=tally.samples / tally.seconds,
            train_flops=cost.train_flops * tally.samples,
            image_size=self.bench.input_shape(stage)[1],
            batch_size=stage.batch_size,
            loss_scale=engine.loss_scale,
            skipped_steps=engine.skipped_steps,
            ema_val_acc1=ema_score.acc1 if ema_score else None,
            val_acc1_before_change=tally.val_acc1_before_change,
            val_acc1_after_change=tally.val_acc1_after_change,
        )

    def _last_lr(self) -> float:
        span = self._span
        factor = self.schedule.factor(span.schedule_position(self.progress.stage_step - 1), span.schedule_epochs)
        return self._live.engine.base_lr * factor * span.stage.lr_scale

    def _log_losses(self) -> None:
        loss, progress = self._losses.drain(), self.progress
        if loss is not None and self.reporter:
            scale = self._live.engine.loss_scale
            self.reporter.log_step(StepRecord(progress.step, progress.stage, loss, self._last_lr(), scale))

    def _evaluate(self, split: HeldOut = "val", weights: Tensors | None = None) -> Score:
        return evaluate(
            self._live.engine,
            self.data,
            self._live.eval_feed,
            self.bench.ranks,
            split=split,
            limit=self.limit_val_batches,
            weights=weights,
            should_stop=lambda: self._stop.requested,
        )

    def _charge_time(self) -> None:
        self.bench.device.synchronize()
        self.progress.tally.seconds += time.perf_counter() - self._clock

    def _restore_randomness(self) -> None:
        """Building the live objects draws random numbers, and must not shift the run's own."""
        rank = self.bench.ranks.rank
        self.bench.device.seed((self.seed + 7919 * rank + 104_729 * self.progress.step) % 2**32)
        if rank < len(self.state.rng):
            self.bench.device.set_rng_state(self.state.rng[rank])

    def _save(self) -> None:
        self._capture()
        self._write()

    def _capture(self) -> None:
        self._live.capture()
        model = self.state.model
        moments = (value for entry in model.optimizer.values() for value in entry.values() if torch.is_tensor(value))
        # Buffers may hold infinities on purpose, as attention masks do.
        broken = any(not math.isfinite(model.weights[name].sum()) for name in self._live.engine.parameters) or any(
            math.isnan(tensor.sum()) and tensor.isnan().any() for tensor in (*model.weights.values(), *moments)
        )
        if self.bench.ranks.any(broken):
            raise DivergedError("the weights are no longer finite", self.progress.step)

    def _write(self, *, is_best: bool = False, ends_stage: bool = False) -> None:
        if self.writer:
            self.writer.save(self.state, is_best=is_best, ends_stage=ends_stage)
        self._live.release()
        self._saved_at = time.perf_counter()
