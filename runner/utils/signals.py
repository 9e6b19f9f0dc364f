"""The signals that ask a run to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def on_stop_signal(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Outside the main thread, where Python allows no handlers, it does nothing."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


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
