"""Child processes: starting one, stopping it, and making sure that it never outlives its parent.

A child is a fresh interpreter, because accelerators do not survive a fork. It is not one of multiprocessing's, which
cannot be started from joblib's workers and would import the caller's main script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

POLL_SECONDS = 0.1
_KILL_SECONDS = 10  # a process that is stuck in a driver cannot be ended

Child = subprocess.Popen[bytes]


@contextmanager
def child_process(
    work: Callable[[], object], environment: Mapping[str, str], output: IO[bytes] | None = None
) -> Iterator[Child]:
    """Calls `work`, which must be picklable, in a process that is killed when the block ends."""
    command = [sys.executable, "-P", "-u", "-m", __name__, str(os.getpid())]
    environment = {**environment, "PYTHONPATH": os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)}
    with tempfile.TemporaryFile() as file:
        pickle.dump(work, file)
        file.seek(0)
        # In a session of its own, it hears of Ctrl-C only from us, and not from the terminal as well.
        child = Child(command, env=environment, stdin=file, stdout=output, stderr=output, start_new_session=True)
    try:
        yield child
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_KILL_SECONDS)


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_for_all(children: list[Child], grace_seconds: float) -> list[int | None]:
    """The exit codes, with None for a child that was still running `grace_seconds` after another had failed."""
    deadline = float("inf")
    while True:
        codes = [child.poll() for child in children]
        if None not in codes or time.monotonic() > deadline:
            return codes
        if any(codes):
            deadline = min(deadline, time.monotonic() + grace_seconds)
        time.sleep(POLL_SECONDS)


def describe_exit(code: int) -> str:
    """The end of a sentence about the process."""
    if code >= 0:
        return f"exited with code {code}"
    hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


@cache  # one thread is enough for a worker that takes job after job
def exit_with_parent(parent: int) -> None:
    """Ends this process soon after its parent has gone, even if that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the work takes over, stop without a traceback
    exit_with_parent(int(sys.argv[1]))
    pickle.load(sys.stdin.buffer)()
