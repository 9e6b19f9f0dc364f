"""Jobs in other processes: side by side under the joblib launcher, or in a queue under submitit."""

import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from omegaconf import DictConfig

from runner.sweeps.status_files import StatusFiles
from runner.utils.files import locked
from runner.utils.processes import POLL_SECONDS, exit_with_parent, send_signal
from runner.utils.signals import on_stop_signal


@contextmanager
def share_of_machine(cfg: DictConfig, status: StatusFiles, fill_machine: bool) -> Iterator[None]:
    """Sets the job's `device.threads` and `device.index`, unless the user did. `fill_machine` means a job a card."""
    from joblib import cpu_count

    workers = status.launch().workers
    ranks = cfg.devices if isinstance(cfg.devices, int) and cfg.devices > 0 else 1  # the job refuses a bad value
    places = card_count(cfg.device.kind) // ranks if cfg.device.index is None else 0
    if fill_machine and places:
        workers = min(workers, places)
    with _take_slot(status, workers) as slot:
        if cfg.device.threads is None:
            cfg.device.threads = max(1, cpu_count(only_physical_cores=True) // (workers * ranks))
        if places > 1:
            cfg.device.index = slot % places * ranks
        yield


@contextmanager
def _take_slot(status: StatusFiles, slots: int) -> Iterator[int]:
    """A number below `slots` that no other running job has. It waits for one; a job's death frees its own."""
    while True:
        for slot in range(slots):
            with ExitStack() as held:
                try:
                    held.enter_context(locked(status.folder / f"slot{slot}.lock", timeout=0))
                except TimeoutError:
                    continue
                holder = status.folder / f"slot{slot}.pid"
                holder.write_text(str(os.getpid()))
                held.callback(holder.write_text, "")
                if status.stop_request.exists():  # asked only now, so that a stop cannot miss this job
                    raise KeyboardInterrupt
                yield slot
                return
        time.sleep(POLL_SECONDS)


def _holder(path: Path) -> int:
    """The pid of the slot's job, or 0. A killed job leaves its pid behind, but not its lock."""
    with suppress(TimeoutError), locked(path.with_suffix(".lock"), timeout=0):
        return 0
    return int(path.read_text() or 0)


@contextmanager
def stopping_workers_first(status: StatusFiles) -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the sweep once its workers' jobs have saved. joblib itself would kill them at once."""

    def stop(number: int, _frame: object) -> None:
        if not status.stop_request.exists():
            status.stop_request.touch()
            told: set[int] = set()
            # A job in this very process hears the signal itself.
            while running := set(map(_holder, status.folder.glob("slot*.pid"))) - {0, os.getpid()}:
                send_signal(running - told, signal.SIGTERM)
                told |= running
                time.sleep(POLL_SECONDS)
        elif number != signal.SIGINT:
            return
        raise KeyboardInterrupt

    with on_stop_signal(stop):
        yield


@contextmanager
def as_worker(number: int) -> Iterator[None]:
    """Starts a job's lines with its number, and leaves Ctrl-C to the sweep, which passes it on as SIGTERM."""
    exit_with_parent(os.getppid())  # or it would keep its run's folder from the continued sweep
    # Not restored: if a worker died of Ctrl-C between jobs, joblib would kill the others before they had saved.
    signal.signal(signal.SIGINT, lambda *_: None)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(_Prefixed(sys.stdout, number)), redirect_stderr(_Prefixed(sys.stderr, number)):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Prefixed(io.TextIOBase):
    """Writes whole lines, so that jobs do not cut into each other's. It is no terminal, so they draw no bars."""

    def __init__(self, stream: TextIO, number: int) -> None:
        self._stream = stream
        self._prefix = f"[{number:02}] "
        self._pending = ""

    def write(self, text: str) -> int:
        *lines, self._pending = (self._pending + text).split("\n")
        self._stream.write("".join(f"{self._prefix}{line}\n" for line in lines))
        self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def card_count(kind: str) -> int:
    import torch

    from runner.hardware import ascend

    if kind in ("auto", "npu") and ascend.is_installed() and ascend.import_problem() is None:
        return int(torch.get_device_module("npu").device_count())
    return torch.cuda.device_count() if kind in ("auto", "cuda") else 0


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

    def stop_first(number: int, _frame: object) -> None:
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
