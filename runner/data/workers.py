"""Worker processes for any dataset, and the rendering of images in them.

torch's DataLoader is as fast, but it reports a dead worker from a signal handler, in the middle of a step or a save.
It also fails where /dev/shm is small, and hangs at exit on workers that sit out a stop signal, as these must.
"""

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import numpy as np
import torch

from runner.data.augment import seeded
from runner.data.images import Images, Picture
from runner.data.sampling import derive, share
from runner.errors import UserError
from runner.signals import STOP_SIGNALS

Job = tuple[np.ndarray, np.ndarray]  # the index of each image in a batch, and the position that seeds it
Rendered = Generator[tuple[np.ndarray, np.ndarray], None, None]  # pixels, valid until the next batch, and labels
Worker = tuple[BaseProcess, Connection]
Result = TypeVar("Result")

_AHEAD = 3  # jobs that each worker has in hand


@dataclass(frozen=True)
class Renderer:
    images: Images
    transform: Callable[[Picture], np.ndarray]
    shape: tuple[int, int, int]  # height, width, channels
    seed: int

    def render(self, job: Job, pixels: np.ndarray) -> np.ndarray:
        """Fills the first rows of `pixels`, and returns their labels."""
        labels = np.empty(len(job[0]), np.int64)
        for row, (index, position) in enumerate(zip(job[0].tolist(), job[1].tolist(), strict=True)):
            seed = derive(self.seed, position)
            with seeded(seed), self.images.open(index, seed) as (picture, labels[row]):
                pixels[row] = self.transform(picture)
        return labels


def render_here(renderer: Renderer, jobs: Iterable[Job], largest: int) -> Rendered:
    pixels: np.ndarray = np.empty((largest, *renderer.shape), renderer.images.dtype)
    for job in jobs:
        yield pixels[: len(job[0])], renderer.render(job, pixels)


def render_in_workers(renderer: Renderer, jobs: Iterable[Job], largest: int, count: int) -> Rendered:
    """Every worker writes a part of every batch into a ring of shared slots.

    So the first batch comes early, and memory holds a few batches however many workers there are.
    """
    count, slots = min(count, largest), _AHEAD + 1
    size = slots * largest * math.prod(renderer.shape) * np.dtype(renderer.images.dtype).itemsize
    # RawArray moves to the temporary folder where /dev/shm is too small, as it is by default in Docker.
    ring = multiprocessing.RawArray("B", size)
    parts = (
        ((indices[rows], positions[rows]), number % slots * largest + rows.start)
        for number, (indices, positions) in enumerate(jobs)
        for rows in (share(len(indices), worker, count) for worker in range(count))
    )
    with contextlib.closing(in_workers(partial(_render_part, renderer, ring), parts, count)) as results:
        for number, batch in enumerate(zip(*[results] * count, strict=True)):
            labels = np.concatenate(batch)
            yield _rows(renderer, ring, number % slots * largest)[: len(labels)], labels


def _rows(renderer: Renderer, ring: Any, first: int) -> np.ndarray:
    return np.frombuffer(ring, renderer.images.dtype).reshape(-1, *renderer.shape)[first:]


def _render_part(renderer: Renderer, ring: Any, part: tuple[Job, int]) -> np.ndarray:
    return renderer.render(part[0], _rows(renderer, ring, part[1]))


def in_workers(work: Callable[[Any], Result], jobs: Iterable[Any], count: int) -> Generator[Result, None, None]:
    """`map(work, jobs)` in `count` processes, which live as long as the generator does. Keep the jobs small."""
    with _started(work, count) as workers:
        pending: deque[Worker] = deque()
        for job, (process, pipe) in zip(jobs, cycle(workers)):
            with contextlib.suppress(OSError):  # `_result` reports a dead worker
                pipe.send(job)
            pending.append((process, pipe))
            if len(pending) > _AHEAD * count:
                yield _result(*pending.popleft())
        for worker in pending:
            yield _result(*worker)


@contextlib.contextmanager
def _started(work: Callable[[Any], Any], count: int) -> Iterator[list[Worker]]:
    # Named, because a spawned rank would otherwise spawn its workers too, at seconds and a copy of the data each.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers: list[Worker] = []
    try:
        with contextlib.ExitStack() as starting:
            if os.name == "posix":  # a stop signal waits until the new worker has set itself to ignore it
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            for _ in range(count):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(work, theirs, os.getpid()), daemon=True)
                process.start()
                # At exit multiprocessing terminates its children and waits for them; these ignore SIGTERM.
                process.terminate = process.kill
                theirs.close()
                workers.append((process, ours))
        yield workers
    finally:
        for process, _ in workers:
            process.kill()
        for process, pipe in workers:
            process.join()
            pipe.close()


def _result(process: BaseProcess, pipe: Connection) -> Any:
    try:
        result = pickle.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        process.join(timeout=1)
        raise UserError(
            f"A data worker died (exit code {process.exitcode}). If memory ran out, lower workers or "
            "batch_size; workers=0 reads the data in the main process."
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def _serve(work: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    # Ctrl-C and job schedulers signal the whole process group. The main process saves, then ends its workers.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)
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


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
