"""Jobs that run side by side on one machine, under the joblib launcher."""

import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import FrameType
from typing import TextIO

from omegaconf import DictConfig

from runner.sweeps.status_files import StatusFiles
from runner.utils.files import locked
from runner.utils.processes import POLL_SECONDS, exit_with_parent, send_signal


@contextmanager
def share_of_machine(cfg: DictConfig, mailbox: StatusFiles, fill_machine: bool) -> Iterator[None]:
    """Sets the job's `device.threads` and `device.index`, unless the user did. `fill_machine` means a job a card."""
    from joblib import cpu_count

    workers = mailbox.launch().workers
    ranks = cfg.devices if isinstance(cfg.devices, int) and cfg.devices > 0 else 1  # the job refuses a bad value
    places = card_count(cfg.device.kind) // ranks if cfg.device.index is None else 0
    if fill_machine and places:
        workers = min(workers, places)
    with take_slot(mailbox, workers) as slot:
        if cfg.device.threads is None:
            cfg.device.threads = max(1, cpu_count(only_physical_cores=True) // (workers * ranks))
        if places > 1:
            cfg.device.index = slot % places * ranks
        yield


@contextmanager
def take_slot(mailbox: StatusFiles, slots: int) -> Iterator[int]:
    """A number below `slots` that no other running job has. It waits for one; a job's death frees its own."""
    while True:
        for slot in range(slots):
            with ExitStack() as held:
                try:
                    held.enter_context(locked(mailbox.folder / f"slot{slot}.lock", timeout=0))
                except TimeoutError:
                    continue
                holder = mailbox.folder / f"slot{slot}.pid"
                holder.write_text(str(os.getpid()))
                held.callback(holder.write_text, "")
                if mailbox.is_stopping():  # asked only now, so that `stop_workers` cannot miss this job
                    raise KeyboardInterrupt
                yield slot
                return
        time.sleep(POLL_SECONDS)


def stop_workers(mailbox: StatusFiles) -> None:
    """Has each running job save and stop, and waits for it. joblib itself would kill them at once."""
    mailbox.ask_to_stop()
    told: set[int] = {os.getpid()}
    while running := {pid for path in mailbox.folder.glob("slot*.pid") if (pid := _holder(path))} - {os.getpid()}:
        send_signal(running - told, signal.SIGTERM)
        told |= running
        time.sleep(POLL_SECONDS)


@contextmanager
def as_worker(number: int) -> Iterator[None]:
    """Marks a job's lines with its number, and leaves Ctrl-C to the sweep, which passes it on as SIGTERM."""

    def interrupt(signal_number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    exit_with_parent(os.getppid())  # or it would keep its run's folder from the continued sweep
    # Not restored: if a worker died of Ctrl-C between jobs, joblib would kill the others before they had saved.
    signal.signal(signal.SIGINT, lambda *_: None)
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        with redirect_stdout(_Marked(sys.stdout, number)), redirect_stderr(_Marked(sys.stderr, number)):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Marked(io.TextIOBase):
    """Writes whole lines, so that jobs do not cut into each other's. It is no terminal, so they draw no bars."""

    def __init__(self, stream: TextIO, number: int) -> None:
        self._stream = stream
        self._mark = f"[{number:02}] "
        self._pending = ""

    def write(self, text: str) -> int:
        *lines, self._pending = (self._pending + text).split("\n")
        self._stream.write("".join(f"{self._mark}{line}\n" for line in lines))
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


def _holder(path: Path) -> int | None:
    """A killed job leaves its number behind, but not its lock."""
    with suppress(TimeoutError), locked(path.with_suffix(".lock"), timeout=0):
        return None
    return int(path.read_text() or 0)
