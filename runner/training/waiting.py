"""The time that training stands still for its data."""

import logging
import time
from collections.abc import Iterator

from runner.config.schema import Config
from runner.data.source import Batch
from runner.training.state import EpochTally

log = logging.getLogger(__name__)

_TOO_MUCH = 1 / 5
_LEAST_SECONDS = 2.0  # of waiting, so that a hiccup in a short run says nothing


def cure_for_waiting(config: Config) -> str:
    if config.workers is not None:
        return f"Raise workers={config.workers}, or leave it unset to use every core."
    return (
        "Give the job more cores, move the images to a faster disk, store them nearer the size that they are used at, "
        "or raise dataset.hold_mb until they fit in memory."
    )


class DataWait:
    """Adds it to each epoch's tally, and warns once when it is a large share of the time."""

    def __init__(self, cure: str) -> None:
        self._cure: str | None = cure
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
            if self._cure and self._waited > max(_LEAST_SECONDS, _TOO_MUCH * (self._waited + self._worked)):
                share = 100 * self._waited / (self._waited + self._worked)
                log.warning("Training waits for its data %.0f%% of the time. %s", share, self._cure)
                self._cure = None
