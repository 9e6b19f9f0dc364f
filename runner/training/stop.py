"""Turns Ctrl-C and SIGTERM into a request that the loop answers between steps."""

import signal
import time
from types import FrameType

# One Ctrl-C reaches a rank twice in quick succession: from the terminal and from its launcher.
_ECHO_SECONDS = 2.0


class StopRequest:
    """A signal handler. The first signal sets `requested`; a later Ctrl-C gives up waiting."""

    def __init__(self) -> None:
        self.requested = False
        self._requested_at = 0.0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.requested:
            self.requested, self._requested_at = True, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._requested_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
