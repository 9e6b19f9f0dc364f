"""Runs one piece of work in several processes on this machine, as torchrun would."""

import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from runner.errors import UserError
from runner.hardware.startup import RANK_DEFAULTS, under_torchrun
from runner.utils.files import write_atomically
from runner.utils.processes import Child, child_process, describe_exit, send_signal, wait_for_all
from runner.utils.signals import on_stop_signal

T = TypeVar("T")

_GRACE_SECONDS = 5.0  # after one rank fails, for the others to notice and record it


class EchoedError(UserError):
    """Another rank's error, on a rank that only lost its connection to it."""


def run_on_ranks(work: Callable[[], T], count: int) -> T:
    """Rank 0's result of `work`, which must be picklable."""
    if count == 1:
        return work()
    if under_torchrun():
        raise UserError(f"torchrun has already started the ranks. Remove devices={count} and set --nproc-per-node.")
    ranks: list[Child] = []
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        send_signal((rank.pid for rank in ranks if rank.returncode is None), number)

    with tempfile.TemporaryDirectory() as folder, _reserved_port() as port, on_stop_signal(forward):
        serve = partial(_serve, pickle.dumps(work), Path(folder))
        with ExitStack() as running:
            for rank in range(count):
                ranks.append(running.enter_context(child_process(serve, _environment(rank, count, port))))
            codes = wait_for_all(ranks, _GRACE_SECONDS)
        return _outcome(Path(folder), codes, interrupted=bool(received))


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Stays bound without listening, so that rank 0 may take the port and no other run is offered it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere two sockets cannot share it
            holder.close()
        yield port


def _environment(rank: int, count: int, port: int) -> dict[str, str]:
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return {
        **RANK_DEFAULTS,
        **loopback,
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }


def _outcome(folder: Path, codes: list[int | None], *, interrupted: bool) -> Any:
    reports = {int(path.stem): pickle.loads(path.read_bytes()) for path in folder.glob("*.report")}
    for rank, code in enumerate(codes):
        if code is not None and rank not in reports:
            if interrupted:  # the signal came before the rank could handle it
                raise KeyboardInterrupt
            raise UserError(f"Rank {rank} {describe_exit(code)}. The other ranks were stopped.")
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


def _serve(work: bytes, folder: Path) -> None:
    """The life of a rank. It unpickles the work itself, so that an import that fails is reported too."""
    rank, result = os.environ["RANK"], None
    error: BaseException | None = None
    try:
        result = pickle.loads(work)()
    except (UserError, KeyboardInterrupt) as stop:
        error = stop
    except Exception:
        error = RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}")
    write_atomically(folder / f"{rank}.report", pickle.dumps((time.time(), error, result if rank == "0" else None)))
    if error:  # a card's back end could hold the exit up, waiting for the other ranks
        os._exit(1)
