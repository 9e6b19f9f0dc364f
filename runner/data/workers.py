"""Rendering images one at a time, in this process or in workers.

Every worker takes a part of every batch and writes it into a ring of shared slots. So the first batch comes early,
memory holds a few batches however many workers there are, and a worker can be killed at any moment. torch's
DataLoader instead waits seconds for its workers on a stop, and reports a dead one from a signal handler, in the
middle of whatever the training step is doing.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from runner.data.augment import seeded
from runner.data.images import Images, Picture
from runner.data.sampling import derive, share
from runner.errors import UserError
from runner.signals import STOP_SIGNALS

Job = tuple[np.ndarray, np.ndarray]  # the index of each image in a batch, and the position that seeds it
Rendered = Generator[tuple[np.ndarray, np.ndarray], None, None]  # pixels, valid until the next batch, and labels

_SLOTS = 4


@dataclass(frozen=True)
class Renderer:
    images: Images
    transform: Callable[[Picture], np.ndarray]
    shape: tuple[int, int, int]  # height, width, channels
    seed: int

    def render(self, job: Job, pixels: np.ndarray, labels: np.ndarray) -> None:
        for row, (index, position) in enumerate(zip(job[0].tolist(), job[1].tolist(), strict=True)):
            seed = derive(self.seed, position)
            with seeded(seed), self.images.open(index, seed) as (picture, labels[row]):
                pixels[row] = self.transform(picture)


def render_here(renderer: Renderer, jobs: Iterable[Job], largest: int) -> Rendered:
    slot: np.ndarray = np.empty((largest, *renderer.shape), renderer.images.dtype)
    for job in jobs:
        pixels = slot[: len(job[0])]
        labels = np.empty(len(job[0]), np.int64)
        renderer.render(job, pixels, labels)
        yield pixels, labels


def render_in_workers(renderer: Renderer, jobs: Iterable[Job], largest: int, count: int) -> Rendered:
    """The workers live as long as the generator does."""
    pool = _Pool(renderer, largest)
    try:
        pool.start(min(count, largest))
        pending: deque[tuple[int, int]] = deque()
        for number, job in enumerate(jobs):
            pool.submit(job, number % _SLOTS)
            pending.append((number % _SLOTS, len(job[0])))
            if len(pending) == _SLOTS:
                yield pool.collect(*pending.popleft())
        while pending:
            yield pool.collect(*pending.popleft())
    finally:
        pool.close()


class _Ring:
    def __init__(self, renderer: Renderer, rows: int) -> None:
        self._shape = (_SLOTS, rows, *renderer.shape)
        self._dtype = np.dtype(renderer.images.dtype)
        # RawArray moves to the temporary folder where /dev/shm is too small, as it is by default in Docker.
        self._pixels: Any = multiprocessing.RawArray("B", math.prod(self._shape) * self._dtype.itemsize)
        self._labels: Any = multiprocessing.RawArray("q", _SLOTS * rows)

    def view(self, slot: int, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.frombuffer(self._pixels, self._dtype).reshape(self._shape)
        return pixels[slot, rows], np.frombuffer(self._labels, np.int64).reshape(_SLOTS, -1)[slot, rows]


class _Pool:
    def __init__(self, renderer: Renderer, rows: int) -> None:
        self._renderer = renderer
        self._ring = _Ring(renderer, rows)
        self._workers: list[tuple[Any, Connection]] = []

    def start(self, count: int) -> None:
        # Named, because a spawned rank would otherwise spawn its workers too, at seconds and a copy of the data each.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        # A stop signal waits until the new worker has set itself to ignore it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if os.name == "posix" else None
        try:
            for _ in range(count):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=_work, args=(self._renderer, self._ring, theirs, os.getpid()), daemon=True
                )
                # At exit multiprocessing terminates its children and waits for them; these ignore SIGTERM.
                process.terminate = process.kill
                process.start()
                theirs.close()
                self._workers.append((process, ours))
        finally:
            if mask is not None:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def submit(self, job: Job, slot: int) -> None:
        for number, (_, pipe) in enumerate(self._workers):
            rows = share(len(job[0]), number, len(self._workers))
            with contextlib.suppress(OSError):  # `collect` reports a dead worker
                pipe.send(((job[0][rows], job[1][rows]), slot, rows))

    def collect(self, slot: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
        for process, pipe in self._workers:
            try:
                failure = pipe.recv()
            except (EOFError, OSError):
                process.join(timeout=1)
                raise UserError(
                    f"A data worker died (exit code {process.exitcode}). If memory ran out, lower workers or "
                    "batch_size; workers=0 reads the data in the main process."
                ) from None
            if failure is not None:
                raise failure
        pixels, labels = self._ring.view(slot, slice(rows))
        return pixels, labels.copy()

    def close(self) -> None:
        for process, _ in self._workers:
            process.kill()
        for process, pipe in self._workers:
            process.join()
            pipe.close()


def _work(renderer: Renderer, ring: _Ring, pipe: Connection, parent: int) -> None:
    # Ctrl-C and job schedulers signal the whole process group. The main process saves, then ends its workers.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, OSError):
        while True:
            job, slot, rows = pipe.recv()
            failure: Exception | None = None
            try:
                renderer.render(job, *ring.view(slot, rows))
            except UserError as error:
                failure = UserError(str(error))
            except Exception:
                failure = RuntimeError(f"A data worker failed:\n{traceback.format_exc()}")
            pipe.send(failure)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
