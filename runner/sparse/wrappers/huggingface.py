"""Growth under Hugging Face's Trainer."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import TrainerCallback

from runner.errors import UserError
from runner.sparse.wrappers.growing import GrowingForward
from runner.sparse.wrappers.parallel import sharding_error, unwrapped
from runner.sparse.wrappers.settings import TrainerSettings


class GrowthCallback(TrainerCallback):
    """Grows the Trainer's model in `kind`, "width" or "depth". The other arguments are `sparse_model_width`'s.

    Steps are optimizer steps. `steps_per_epoch` is the Trainer's unless it is given.
    """

    def __init__(
        self, epochs_each_stage: Sequence[int], kind: str = "width", steps_per_epoch: int | None = None, **options: Any
    ) -> None:
        self._given = TrainerSettings(kind, epochs_each_stage, steps_per_epoch, options)
        self._model: nn.Module | None = None
        self._growth: GrowingForward | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """The only event that comes before the Trainer loads a checkpoint's weights."""
        self._attach(args, parts["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        growth = self._attach(args, parts["model"])  # `model_init` builds another, and a callback may be added late
        try:
            steps = math.ceil(len(parts["train_dataloader"]) / args.gradient_accumulation_steps)
        except TypeError:
            steps = None
        optimizer = getattr(parts["optimizer"], "optimizer", parts["optimizer"])
        growth.follow(optimizer, self._given.steps_per_epoch(steps, state.max_steps))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._growth is not None
        self._growth.set_steps(state.global_step)

    def _attach(self, args: Any, model: nn.Module) -> GrowingForward:
        if args.deepspeed or args.fsdp:
            raise sharding_error("DeepSpeed" if args.deepspeed else "FSDP")
        if args.n_gpu > 1:
            raise UserError(
                "The Trainer would use DataParallel over these GPUs, which cannot follow growth. Launch it with "
                "torchrun, or show it one GPU through CUDA_VISIBLE_DEVICES."
            )
        if self._growth is None or unwrapped(model) is not self._model:
            self._model = unwrapped(model)
            self._growth = GrowingForward(self._model, self._given.settings)
        return self._growth
