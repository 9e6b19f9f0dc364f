"""Lets a job save before submitit requeues it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def saving_before_requeue() -> Iterator[None]:
    """On Slurm's warning submitit exits at once, in mid-step. This stops the run first, as SIGTERM does."""
    from submitit import JobEnvironment

    warning = JobEnvironment._usr_sig()
    requeue, bypass = signal.getsignal(warning), signal.getsignal(signal.SIGTERM)
    if not callable(requeue):
        yield
        return
    warned = False

    def stop_first(number: int, frame: FrameType | None) -> None:
        nonlocal warned
        warned = True
        if signal.getsignal(signal.SIGTERM) is bypass:  # training has not begun, or is over
            raise KeyboardInterrupt
        signal.raise_signal(signal.SIGTERM)

    signal.signal(warning, stop_first)
    try:
        yield
    finally:
        signal.signal(warning, requeue)
        if warned:
            requeue(warning, None)
