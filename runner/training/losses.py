"""Collects the steps' losses on the device, reads them in one sync, and notices divergence."""

import math

import torch
from torch import Tensor

from runner.errors import UserError
from runner.hardware.ranks import Ranks
from runner.training.state import Progress

# Loss scaling recovers from a few bad steps in a row, but not from this many.
_PATIENCE = 10


class DivergedError(UserError):
    def __init__(self, symptom: str, step: int) -> None:
        super().__init__(
            f"Training diverged: {symptom} at step {step}. The last good checkpoint is kept. "
            "Try a lower optimizer.lr, scheduler.warmup_epochs, clip_grad_norm or amp=O0."
        )

    def __reduce__(self) -> tuple[type[UserError], tuple[str]]:
        return UserError, (str(self),)  # a rank sends it to its launcher


class LossBuffer:
    def __init__(self, progress: Progress, ranks: Ranks) -> None:
        self._progress = progress
        self._ranks = ranks
        self._losses: list[Tensor] = []
        self._sizes: list[int] = []

    def add(self, loss: Tensor, samples: int) -> None:
        self._losses.append(loss)
        self._sizes.append(samples)

    def drain(self) -> float | None:
        """Adds the waiting losses to the epoch's tally, and returns the mean of the finite ones."""
        if not self._losses:
            return None
        progress, finite = self._progress, []
        for summed, samples in zip(self._ranks.sum(torch.stack(self._losses).tolist()), self._sizes, strict=True):
            loss = summed / self._ranks.world_size
            progress.non_finite_streak = 0 if math.isfinite(loss) else progress.non_finite_streak + 1
            if math.isfinite(loss):
                finite.append(loss)
                progress.tally.loss_sum += loss * samples
                progress.tally.loss_samples += samples
        self._losses, self._sizes = [], []
        if progress.non_finite_streak >= _PATIENCE:
            raise DivergedError(f"the loss has not been finite for {progress.non_finite_streak} steps", progress.step)
        return sum(finite) / len(finite) if finite else None
