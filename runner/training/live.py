"""The live objects of one stage, built from the saved state so that nothing can hold a stale tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runner.data.source import Batch, DataInfo, Feed
from runner.hardware.devices import Device
from runner.hardware.engine import Engine
from runner.hardware.ranks import Ranks
from runner.sparse.pruning.census import count_zeros
from runner.sparse.stages import LiveWeights, Stage, Strategy
from runner.sparse.structure.architecture import apply_architecture
from runner.training.ema import MovingAverage
from runner.training.options import EmaOptions
from runner.training.state import RunState


@dataclass(frozen=True)
class Workbench:
    """The parts that every stage is built from."""

    info: DataInfo
    device: Device
    ranks: Ranks
    strategy: Strategy
    build_model: Callable[[], nn.Module]
    build_blank_model: Callable[[], nn.Module]
    build_engine: Callable[..., Engine]  # (model, optimizer_state=, scaler_state=)
    train_size: int | None  # the training crop, where it differs from the evaluation size
    accumulate: int
    label_smoothing: float
    ema: EmaOptions

    def stage_model(self, stage: Stage) -> nn.Module:
        """The values in it mean nothing."""
        model = self.build_blank_model()
        apply_architecture(model, stage.architecture)
        return model

    def input_shape(self, stage: Stage) -> tuple[int, int, int]:
        """Of the stage's training images."""
        return square(self.info.input_shape, stage.image_size or self.train_size)


class LiveStage:
    def __init__(self, bench: Workbench, stage: Stage, state: RunState) -> None:
        """Takes the weights and the optimizer's state out of `state`; `capture` puts them back."""
        self._bench = bench
        self._state = state
        self._stage = stage
        saved = state.model
        model = bench.stage_model(stage)
        model.load_state_dict(saved.weights)
        self.engine = engine = bench.build_engine(model, optimizer_state=saved.optimizer, scaler_state=state.scaler)
        self.ema = None
        if bench.ema.decay is not None:
            self.ema = MovingAverage(bench.ema, saved.ema or saved.weights, engine.state_tensors)
        live = LiveWeights(engine.parameters, self.ema.tensors if self.ema else None, engine.weights, engine.moments)
        self._hook = bench.strategy.attach(saved, state.progress.stage, live)
        engine.publish()
        self.feed = self._feed(stage.batch_size)
        # A micro-batch of each rank is what is known to fit in memory.
        self.eval_feed = self._feed(math.ceil(stage.batch_size / bench.accumulate))
        self.release()

    def train_step(self, batch: Batch, lr_factor: float, stage_step: int) -> Tensor:
        """One optimizer step. Returns this rank's part of the batch's mean loss, times the number of ranks."""
        engine, bench = self.engine, self._bench
        parts = self._micro_batches(batch)
        total: Tensor | None = None
        for index, (images, targets) in enumerate(parts, start=1):
            with engine.micro_batch(last=index == len(parts)):
                loss = nn.functional.cross_entropy(
                    engine.forward(images), targets, label_smoothing=bench.label_smoothing
                )
                # Ranks' gradients are averaged, and their shares may differ in size.
                weight = len(targets) * bench.ranks.world_size / batch.global_size
                if weight != 1:
                    loss = loss * weight
                engine.backward(loss)
            total = loss.detach() if total is None else total + loss.detach()
        with torch.no_grad():
            self._hook.before_step(stage_step)
        engine.step(lr_factor * self._stage.lr_scale)
        with torch.no_grad():
            self._hook.after_step(stage_step)
            engine.publish()
        assert total is not None
        return total

    def sparsity_by_layer(self) -> dict[str, dict[str, int]]:
        """Recounted from the weights, over the layers that have a mask."""
        self._hook.save(self._state.model)
        return count_zeros(self.engine.state_tensors, list(self._state.model.masks))

    def capture(self) -> None:
        state, ranks = self._state, self._bench.ranks
        optimizer = self.engine.optimizer_state()
        state.model.weights = self.engine.weights()
        state.model.optimizer, state.param_groups = optimizer["state"], optimizer["param_groups"]
        state.model.ema = self.ema.snapshot() if self.ema else None
        state.scaler = self.engine.scaler_state()
        state.rng = ranks.gather(self._bench.device.rng_state())
        self._hook.save(state.model)

    def release(self) -> None:
        """Drops the state's copies of what the live objects hold."""
        model = self._state.model
        model.weights, model.optimizer, model.ema = {}, {}, None

    def _feed(self, batch_size: int) -> Feed:
        device, ranks = self._bench.device.torch_device, self._bench.ranks
        return Feed(batch_size, device, self._stage.image_size, self.engine.channels_last, ranks.rank, ranks.world_size)

    def _micro_batches(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        bench = self._bench
        count = bench.accumulate
        if batch.global_size < self._stage.batch_size:
            # A short batch gets fewer parts, none of a single sample, and equally many on every rank.
            needed = math.ceil(count * batch.global_size / self._stage.batch_size)
            count = max(1, min(needed, batch.global_size // bench.ranks.world_size // 2))
        if count == 1:
            return [(batch.images, batch.targets)]
        return list(zip(batch.images.tensor_split(count), batch.targets.tensor_split(count), strict=True))


def square(shape: tuple[int, int, int], side: int | None) -> tuple[int, int, int]:
    return shape if side is None else (shape[0], side, side)


def overall_sparsity(by_layer: dict[str, dict[str, int]]) -> float:
    weights = sum(layer["weights"] for layer in by_layer.values())
    return sum(layer["zeros"] for layer in by_layer.values()) / weights if weights else 0.0
