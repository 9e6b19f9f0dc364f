"""What the loop watches between its steps: the loss, for divergence, and the time that it waits for data."""

import logging
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runner.config.schema import Config
from runner.data.source import Batch, Data
from runner.errors import UserError
from runner.hardware.ranks import Ranks
from runner.training.state import EpochTally, Progress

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
    """Collects the steps' losses on the device, and reads them in one sync."""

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


log = logging.getLogger(__name__)

_TOO_MUCH = 1 / 5
_LEAST_SECONDS = 2.0  # of waiting, so that a hiccup in a short run says nothing


def cure_for_waiting(data: Data, config: Config, cores: int) -> str:
    """`cores` is the rank's share."""
    workers, threads = config.workers, config.device.threads
    if not data.needs_workers:
        return "Its batches are put together in the training process: raise batch_size, or speed up your own dataset."
    if workers is not None and workers < cores:
        return f"Raise workers={workers}, or leave it unset to use every core."
    if workers is None and threads and threads < cores:
        return f"device.threads={threads} also limits the data workers. Add workers={cores}."
    return (
        "Give the job more cores, move the images to a faster disk, store them nearer the size that they are used at, "
        "or raise dataset.hold_mb until they fit in memory."
    )


class DataWait:
    """Adds the time that training stands still to each epoch's tally, and warns once when its share is large."""

    def __init__(self, cure: Callable[[], str]) -> None:
        self._cure, self._has_warned = cure, False
        self._waited = self._worked = 0.0

    def timed(self, batches: Iterator[Batch], tally: EpochTally) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            given = time.perf_counter()
            tally.data_wait_seconds += given - asked
            if self._worked:  # the very first batch also pays for starting up
                self._waited += given - asked
            yield batch
            asked = time.perf_counter()
            self._worked += asked - given
            share = self._waited / (self._waited + self._worked) if self._waited > _LEAST_SECONDS else 0
            if share > _TOO_MUCH and not self._has_warned:
                self._has_warned = True
                log.warning("Training waits for its data %.0f%% of the time. %s", 100 * share, self._cure())
