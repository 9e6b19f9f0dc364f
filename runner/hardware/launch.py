"""Runs one piece of work in several processes on this machine, as torchrun would.

The ranks are fresh interpreters, because accelerators do not survive a fork. They are not multiprocessing's
children, which cannot be started from joblib's workers and would import the caller's main script again.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from runner.errors import UserError
from runner.hardware.startup import RANK_DEFAULTS, under_torchrun
from runner.utils.files import write_atomically
from runner.utils.signals import on_stop_signal

T = TypeVar("T")

_GRACE_SECONDS = 5.0  # after one rank fails, for the others to notice and record it
_POLL_SECONDS = 0.05


class EchoedError(UserError):
    """Another rank's error, on a rank that only lost its connection to it."""


def run_on_ranks(work: Callable[[], T], count: int) -> T:
    """Rank 0's result of `work`, which must be picklable."""
    if count == 1:
        return work()
    if under_torchrun():
        raise UserError(f"torchrun has already started the ranks. Remove devices={count} and set --nproc-per-node.")
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as name, _reserved_port() as port, _forwarding_signals(ranks) as received:
        folder = Path(name)
        (folder / "work").write_bytes(pickle.dumps(work))
        try:
            for rank in range(count):
                ranks.append(_start(folder, rank, count, port))
            codes = _wait(ranks)
        finally:
            for process in ranks:
                _end(process)
        return _outcome(folder, codes, interrupted=bool(received))


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """Stays bound without listening, so that rank 0 may take the port and no other run is offered it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere two sockets cannot share it
            holder.close()
        yield port


@contextlib.contextmanager
def _forwarding_signals(ranks: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        for process in ranks:
            process.send_signal(number)

    with on_stop_signal(forward):
        yield received


def _start(folder: Path, rank: int, count: int, port: int) -> subprocess.Popen[bytes]:
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment = {
        **RANK_DEFAULTS,
        **loopback,
        **os.environ,
        "PYTHONPATH": os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    # In a session of its own, a rank gets Ctrl-C once: from us, and not from the terminal as well.
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """The exit codes, with None for a rank that was still running a while after another had failed."""
    deadline = float("inf")
    while True:
        codes = [process.poll() for process in ranks]
        if None not in codes or time.monotonic() > deadline:
            return codes
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        process.kill()
    process.communicate()


def _outcome(folder: Path, codes: list[int | None], *, interrupted: bool) -> Any:
    reports = {int(path.stem): pickle.loads(path.read_bytes()) for path in folder.glob("*.report")}
    for rank, code in enumerate(codes):
        if code is not None and rank not in reports:
            if interrupted:  # the signal came before the rank could handle it
                raise KeyboardInterrupt
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " SIGKILL often means that memory ran out." if how.endswith("SIGKILL") else ""
            raise UserError(f"Rank {rank} {how}, so the other ranks were stopped.{hint}")
    # The first error is the cause, and later ones are the lost connection. A rank may drop its connection before it
    # reports, so a message for the user wins over an earlier error.
    failures = [
        (isinstance(error, EchoedError), not isinstance(error, UserError), when, rank)
        for rank, (when, error, _) in reports.items()
        if error
    ]
    if failures:
        raise reports[min(failures)[-1]][1]
    return reports[0][2]


def _serve(folder: Path) -> int:
    """The life of a rank."""
    rank, result = os.environ["RANK"], None
    error: BaseException | None = None
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the work takes over, stop without a traceback
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        result = pickle.loads((folder / "work").read_bytes())()
    except (UserError, KeyboardInterrupt) as stop:
        error = stop
    except Exception:
        error = RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}")
    write_atomically(folder / f"{rank}.report", pickle.dumps((time.time(), error, result if rank == "0" else None)))
    if error:  # a card's back end could hold the exit up, waiting for the other ranks
        sys.stdout.flush()
        os._exit(1)
    return 0


def _exit_with_parent() -> None:
    os.read(0, 1)  # nothing is ever sent, so this returns only when the parent is gone
    os._exit(1)


if __name__ == "__main__":
    sys.exit(_serve(Path(sys.argv[1])))
