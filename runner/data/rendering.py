"""Turns images into batches of pixels, in this process or in a pool of workers that lasts for the run."""

import contextlib
import itertools
import math
import mmap
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.augment import seeded
from runner.data.images import Images, Picture
from runner.data.sampling import derive, share
from runner.data.workers import AHEAD, Pool, Ticket

Job = tuple[np.ndarray, np.ndarray]  # the index of each image in a batch, and the position that seeds it
Rendered = Generator[tuple[np.ndarray, np.ndarray], None, None]  # pixels, valid until the next batch, and labels

_SHARED_MEMORY = Path("/dev/shm")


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

    def rows_in(self, ring: mmap.mmap) -> np.ndarray:
        return np.frombuffer(ring, self.images.dtype).reshape(-1, *self.shape)


def render_here(renderer: Renderer, jobs: Iterable[Job], largest: int) -> Rendered:
    pixels: np.ndarray = np.empty((largest, *renderer.shape), renderer.images.dtype)
    for job in jobs:
        yield pixels[: len(job[0])], renderer.render(job, pixels)


class RenderPool:
    """Workers that hold every split's images, so that a new epoch, split or stage starts no process."""

    def __init__(self, sources: Sequence[Images], count: int) -> None:
        self._sources, self._count, self._streams = list(sources), count, itertools.count()
        self._pool = Pool(_RenderWorker(self._sources), count)

    def render(self, renderer: Renderer, jobs: Iterable[Job], largest: int) -> Rendered:
        """Every worker writes a part of every batch into a ring of shared slots.

        So the first batch comes early, and memory holds a few batches however many workers there are.
        """
        pool, workers, slots, stream = self._pool, range(min(self._count, largest)), AHEAD + 1, next(self._streams)
        size = slots * largest * math.prod(renderer.shape) * np.dtype(renderer.images.dtype).itemsize
        source = next(at for at, images in enumerate(self._sources) if images is renderer.images)
        with _shared_file(size) as (path, ring):
            opening = methodcaller("open", stream, path, source, renderer.transform, renderer.shape, renderer.seed)
            for ticket in [pool.submit(worker, opening) for worker in workers]:
                pool.result(ticket)
        rows, pending = renderer.rows_in(ring), deque[tuple[int, list[Ticket]]]()

        def oldest() -> tuple[np.ndarray, np.ndarray]:
            first, tickets = pending.popleft()
            labels = np.concatenate([pool.result(ticket) for ticket in tickets])
            return rows[first : first + len(labels)], labels

        try:
            for number, (indices, positions) in enumerate(jobs):
                first, shares = number % slots * largest, (share(len(indices), it, len(workers)) for it in workers)
                parts = (methodcaller("render", stream, indices[it], positions[it], first + it.start) for it in shares)
                pending.append((first, list(map(pool.submit, workers, parts))))
                if len(pending) > AHEAD:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for worker in workers if pool.is_running else ():
                pool.submit(worker, methodcaller("forget", stream))

    def close(self) -> None:
        self._pool.close()


class _RenderWorker:
    """A worker's side. Each job calls one of its methods."""

    def __init__(self, sources: list[Images]) -> None:
        self._sources = sources
        self._streams: dict[int, tuple[Renderer, np.ndarray]] = {}

    def __call__(self, call: methodcaller) -> np.ndarray | None:
        return call(self)

    def open(self, stream: int, path: Path, source: int, *settings: Any) -> None:
        renderer = Renderer(self._sources[source], *settings)
        with path.open("r+b") as file:
            self._streams[stream] = renderer, renderer.rows_in(mmap.mmap(file.fileno(), 0))

    def render(self, stream: int, indices: np.ndarray, positions: np.ndarray, first_row: int) -> np.ndarray:
        renderer, rows = self._streams[stream]
        return renderer.render((indices, positions), rows[first_row:])

    def forget(self, stream: int) -> None:
        self._streams.pop(stream, None)


@contextlib.contextmanager
def _shared_file(size: int) -> Generator[tuple[Path, mmap.mmap], None, None]:
    """Memory that others can map by its path inside the block. It has no name afterwards, so a kill leaves nothing."""
    # Docker's /dev/shm is small by default.
    has_room = os.access(_SHARED_MEMORY, os.W_OK) and shutil.disk_usage(_SHARED_MEMORY).free > 2 * size
    handle, name = tempfile.mkstemp(prefix="runner-", dir=_SHARED_MEMORY if has_room else None)
    try:
        # Reserved now where that is possible: a write to a page that has no room kills the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(handle, 0, size)
        os.ftruncate(handle, size)
        yield Path(name), mmap.mmap(handle, size)
    finally:
        os.close(handle)
        with contextlib.suppress(OSError):  # Windows keeps a mapped file
            Path(name).unlink()
