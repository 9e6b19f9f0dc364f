"""Turns Ctrl-C and SIGTERM into a request that the loop answers between steps."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One Ctrl-C reaches a rank twice in quick succession: from the terminal and from its launcher.
_ECHO_SECONDS = 2.0


class StopRequest:
    """While entered, the first signal sets `requested`; a later Ctrl-C gives up waiting."""

    def __init__(self) -> None:
        self.requested = False
        self._requested_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._receive) for number in _SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self.requested:
            self.requested, self._requested_at = True, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._requested_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
