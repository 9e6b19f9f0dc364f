"""The time that training stands still for its data."""

import logging
import time
from collections.abc import Callable, Iterator

from runner.config.schema import Config
from runner.data.source import Batch, Data
from runner.training.state import EpochTally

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
    """Adds it to each epoch's tally, and warns once when it is a large share of the time."""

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
