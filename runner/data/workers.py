"""Worker processes for any dataset.

torch's DataLoader is as fast, but it reports a dead worker from a signal handler, in the middle of a step or a save.
It also fails where /dev/shm is small, and hangs at exit on workers that sit out a stop signal, as these must.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from itertools import cycle
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from runner.errors import UserError
from runner.utils.machine import usable_cores
from runner.utils.processes import exit_with_parent
from runner.utils.signals import STOP_SIGNALS

Result = TypeVar("Result")

AHEAD = 3  # jobs that each worker has in hand


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    unanswered: deque["Ticket"] = field(default_factory=deque)


@dataclass
class Ticket:
    """Stands for a job's result. One that nobody will ask for may simply be dropped."""

    worker: _Worker
    answer: bytes | None = None


class Pool:
    """Processes that each call `work` on their jobs, in order. They start with the first job. Keep the jobs small."""

    def __init__(self, work: Callable[[Any], Any], count: int) -> None:
        self._work, self._count = work, count
        self._workers: list[_Worker] = []
        weakref.finalize(self, _end, self._workers, os.getpid())

    @property
    def is_running(self) -> bool:
        return bool(self._workers)

    def submit(self, number: int, job: Any) -> Ticket:
        if not self._workers:
            self._start()
        worker = self._workers[number]
        with contextlib.suppress(OSError):  # `result` reports a dead worker
            worker.pipe.send(job)
        worker.unanswered.append(ticket := Ticket(worker))
        return ticket

    def result(self, ticket: Ticket) -> Any:
        worker = ticket.worker
        try:
            while ticket.answer is None:
                answer = worker.pipe.recv_bytes()
                worker.unanswered.popleft().answer = answer
        except (EOFError, OSError):
            worker.process.join(timeout=1)
            self.close()
            raise UserError(
                f"A data worker died (exit code {worker.process.exitcode}). If memory ran out, lower workers or "
                "batch_size; workers=0 reads the data in the main process."
            ) from None
        if isinstance(result := pickle.loads(ticket.answer), Exception):
            raise result
        return result

    def close(self) -> None:
        _end(self._workers, os.getpid())

    def _start(self) -> None:
        # Named, because a spawned rank would otherwise spawn its workers too, at seconds and a copy of the data each.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        with contextlib.ExitStack() as starting:
            if os.name == "posix":  # a stop signal waits until the new worker has set itself to ignore it
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            for _ in range(self._count):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(self._work, theirs, os.getpid()), daemon=True)
                process.start()
                # At exit multiprocessing terminates its children and waits for them; these ignore SIGTERM.
                process.terminate = process.kill
                theirs.close()
                self._workers.append(_Worker(process, ours))


def in_workers(work: Callable[[Any], Result], jobs: Iterable[Any], count: int) -> Generator[Result, None, None]:
    """`map(work, jobs)` in `count` processes, which live as long as the generator does."""
    with contextlib.closing(Pool(work, count)) as pool:
        pending: deque[Ticket] = deque()
        for job, worker in zip(jobs, cycle(range(count))):
            pending.append(pool.submit(worker, job))
            if len(pending) > AHEAD * count:
                yield pool.result(pending.popleft())
        while pending:
            yield pool.result(pending.popleft())


def _end(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:  # a forked copy of the pool is being collected
        return
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join()
        worker.pipe.close()
    workers.clear()


def _serve(work: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    # Ctrl-C and job schedulers signal the whole process group. The main process saves, then ends its workers.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    exit_with_parent(parent)
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # the job has since lost those cores
            os.sched_setaffinity(0, usable_cores())
    with contextlib.suppress(EOFError, OSError):
        while True:
            job = pipe.recv()
            try:
                result = pickle.dumps(work(job))  # `send` would move tensors into /dev/shm
            except UserError as error:
                result = pickle.dumps(UserError(str(error)))
            except Exception:
                result = pickle.dumps(RuntimeError(f"A data worker failed:\n{traceback.format_exc()}"))
            pipe.send_bytes(result)
