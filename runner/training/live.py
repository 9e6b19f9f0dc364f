"""The live objects of one stage, built from the saved state so that nothing can hold a stale tensor."""

import math
from functools import partial

import torch
from torch import Tensor

from runner.data.source import Batch, Feed
from runner.hardware.capture import Capture
from runner.optim.ema import MovingAverage
from runner.sparse.pruning.masks import HoldMasks, count_masked_zeros
from runner.sparse.stages import LiveWeights, Stage
from runner.training.components import Components
from runner.training.engine import Engine
from runner.training.freezing import freeze
from runner.training.state import RunState
from runner.weights.fit import load_state


def feed_for(engine: Engine, batch_size: int, image_size: int | None, window: int | None = None) -> Feed:
    device, ranks = engine.device, engine.ranks
    place = device.torch_device, image_size, engine.channels_last, ranks.rank, ranks.world_size
    return Feed(batch_size, *place, window, device.upload, device.room_for_data)


def _capture(parts: Components) -> Capture:
    config, obstacle = parts.config, None
    if parts.ranks.world_size > 1:
        obstacle = "it runs on several ranks"
    elif config.compile:
        obstacle = "it is compiled (compile=reduce-overhead replays the compiled parts)"
    between_steps = config.user_classes.keys() - {"model", "task"}
    return Capture(config.capture, parts.device, obstacle, has_user_code=bool(between_steps))


class LiveStage:
    def __init__(self, parts: Components, stage: Stage, state: RunState) -> None:
        """Takes the weights and the optimizer's state out of `state`; `snapshot` puts them back."""
        self._parts, self._stage, self._state = parts, stage, state
        config, saved = parts.config, state.model
        self.cost = parts.cost(saved.architecture, stage)
        model = parts.model_of(saved.architecture)
        load_state(model, saved.weights)
        self.engine = engine = Engine(
            model,
            device=parts.device,
            precision=parts.precision,
            ranks=parts.ranks,
            select_outputs=parts.task.outputs,
            make_optimizer=parts.make_optimizer,
            grouping=config.optimizer,
            optimizer_state=saved.optimizer,
            group_state=saved.optimizer_groups,
            scaler_state=state.scaler,
            clip_norm=config.clip_grad_norm,
            sync_batchnorm=config.sync_batchnorm,
            compile=config.compile,
            may_leave_unused=parts.ranks.world_size > 1 and parts.may_leave_unused(saved.architecture, stage),
            still_norms=freeze(model, config.frozen, config.freeze_norm_stats),
            capture=_capture(parts),
        )
        self.answers: list[tuple[Tensor, Tensor] | None] = []  # the task's, for each micro-batch of the latest step
        self.ema = None
        if config.ema.decay is not None:
            self.ema = MovingAverage(config.ema, saved.ema or saved.weights, engine.state_tensors)
        averages, capability = self.ema.tensors if self.ema else None, parts.device.multiplies_integers
        live = LiveWeights(engine.parameters, averages, engine.weights, engine.moments, capability, model)
        self.hook = parts.strategy.attach(saved, state.progress.stage, live)
        self._inherited = HoldMasks(saved.masks if parts.strategy.keeps_masks else {}, live)
        engine.publish()
        self.feed = self._feed(stage.batch_size, None if stage.is_cropped else stage.image_size)
        # A micro-batch of each rank is what is known to fit in memory.
        self.eval_feed = self._feed(math.ceil(stage.batch_size / config.accumulate), stage.resized_to)
        self.release()

    def train_step(self, batch: Batch, lr_factor: float, stage_step: int) -> Tensor:
        """One optimizer step. Returns this rank's part of the batch's mean loss, times the number of ranks."""
        engine, parts = self.engine, self._parts
        batch = batch._replace(indices=None)  # they are on the host, where a replay would not look
        is_whole = batch.global_size == min(self._stage.batch_size, parts.info.train_samples)
        loss, self.answers = engine.replayed(self._passes, batch, parts.task) if is_whole else self._passes(batch)
        # What follows depends on the step or the rate, and so is never replayed.
        with torch.no_grad():
            self._inherited.before_step(stage_step)
            self.hook.before_step(stage_step)
        engine.step(lr_factor * self._stage.lr_scale, partial(self.hook.with_gradients, stage_step))
        with torch.no_grad():
            self.hook.after_step(stage_step)
            self._inherited.after_step(stage_step)
            engine.publish()
        return loss

    def _passes(self, batch: Batch) -> tuple[Tensor, list[tuple[Tensor, Tensor] | None]]:
        """Forward and backward: the loss, and the task's answers for each micro-batch.

        A replay may stand in for it, so it must leave nothing behind but gradients.
        """
        engine, parts = self.engine, self._parts
        micro_batches, losses, answers = self._micro_batches(batch), [], []
        for micro in micro_batches:
            with engine.micro_batch(last=micro is micro_batches[-1]):
                outputs = engine.forward(micro.inputs)
                loss = parts.task.loss(outputs, micro)
                answers.append(parts.task.answers(outputs))
                # Ranks' gradients are averaged, and their shares may differ in size.
                if (weight := micro.size * parts.ranks.world_size / batch.global_size) != 1:
                    loss = loss * weight
                engine.backward(loss)
            losses.append(loss.detach())
        return sum(losses[1:], losses[0]), answers

    def sparsity_by_layer(self) -> dict[str, dict[str, int]]:
        """Recounted from the weights, over the layers that have a mask."""
        self.hook.save(self._state.model)
        return count_masked_zeros(self.engine.state_tensors, self._state.model.masks)

    def snapshot(self) -> None:
        state, optimizer = self._state, self.engine.optimizer_state()
        state.model.weights = self.engine.weights()
        state.model.optimizer, state.param_groups = optimizer["state"], optimizer["param_groups"]
        state.model.optimizer_groups = optimizer["group_state"]
        state.model.ema = self.ema.snapshot() if self.ema else None
        state.scaler = self.engine.scaler_state()
        state.rng = self._parts.ranks.gather(self._parts.device.rng_state())
        self.hook.save(state.model)

    def release(self) -> None:
        """Drops the state's copies of what the live objects hold."""
        model = self._state.model
        model.weights, model.optimizer, model.ema = {}, {}, None

    def _feed(self, batch_size: int, size: int | None) -> Feed:
        window = self._stage.image_size if self._stage.is_cropped else None
        return feed_for(self.engine, batch_size, size, window)

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        count = self._parts.config.accumulate
        if batch.global_size < self._stage.batch_size:
            # A short batch gets fewer micro-batches, none of a single sample, and equally many on every rank.
            needed = math.ceil(count * batch.global_size / self._stage.batch_size)
            count = max(1, min(needed, batch.global_size // self._parts.ranks.world_size // 2))
        return [batch] if count == 1 else [batch.part(index, count) for index in range(count)]
