"""The process that holds a tracker's client: it finds the job's tracked run, and delivers what the run posts.

The run posts its settings, client and `Job`; then points, pictures and a summary; and last of all its status.
"""

import json
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from runner.reporting.figures import Figures
from runner.reporting.summary import UNFINISHED
from runner.reporting.trackers.client import Client, Job, Picture, Point
from runner.reporting.trackers.redaction import redacted, redacted_error
from runner.utils.files import locked, write_atomically
from runner.utils.signals import STOP_SIGNALS

_MOST_AT_ONCE = 50  # points; they fit one request
_SECONDS_BETWEEN_DELIVERIES = 1.0


@dataclass
class Record:
    """The tracked run of a run's folder, and how much of the run it has."""

    id: str
    place: str
    folder: str
    launched_in: str  # what a relative store is relative to
    entries: int = 0
    step: int = 0
    epoch: int = 0
    epoch_seconds: float | None = None  # no two courses' epochs take the very same time, so this tells them apart


class Courier:
    def __init__(self, kind: str, client: Client, job: Job, note: Callable[[int, str], None]) -> None:
        self._kind, self._client, self._job, self._note = kind, client, job, note
        self._path = job.folder / f"{kind}_run.json"
        self._record: Record | None = None
        self._config: Figures | None = job.config
        self._points: list[Point] = []
        self._pictures: dict[Path, Picture] = {}
        self._summary: Figures | None = None
        self._failing: set[str] = set()

    def serve(self, batches: Iterator[list[Any]]) -> None:
        """What cannot be delivered is kept, and tried again with the next batch."""
        status = UNFINISHED
        try:
            # A killed run's courier may still be at work.
            with locked(self._path.with_name(f".{self._kind}.lock")):
                try:
                    record = self._open()
                    self._deliver(record)
                    for batch in batches:
                        for message in batch:
                            status = message if isinstance(message, str) else status
                            self._take(record, message)
                        self._deliver(record)
                finally:
                    if self._record:
                        with self._attempt("the status"):
                            self._client.close(status)
        except BaseException as error:
            self._note(logging.WARNING, f"The run goes on without {self._kind}, which failed: {redacted_error(error)}")

    def _open(self) -> Record:
        job, client, place = self._job, self._client, redacted(self._client.place())
        record, how = _read_record(self._path), "Tracking in"
        reason = self._why_not(record, place) if record else f"{self._path.name} is damaged" * self._path.exists()
        if record and not reason:
            os.chdir(record.launched_in if Path(record.launched_in).is_dir() else job.launched_in)
            if client.reopen(job, record.id, record.entries):
                self._record, record.folder, how = record, str(job.folder), "Continuing in"
            else:
                reason = f"{record.id} is no longer there"
        if self._record is None:
            os.chdir(job.launched_in)
            self._record = Record(client.create(job), place, str(job.folder), str(job.launched_in))
        self._save(self._record)
        because = f". It is a new tracked run, because {reason}." if reason else ""
        self._note(logging.INFO, redacted(f"{how} {self._kind}: {client.address()}{because}"))
        self._points = job.history[self._record.epoch :]
        return self._record

    def _why_not(self, record: Record, place: str) -> str:
        """The reason not to continue a tracked run, if there is one."""
        if record.place != place:
            return f"{record.id} is in {record.place}"
        original = Path(record.folder, self._path.name)
        if (other := _read_record(original)) and other.id == record.id and not original.samefile(self._path):
            return f"this folder is a copy, and {record.id} belongs to {record.folder}"
        shared = self._job.history[record.epoch - 1 : record.epoch]
        if record.epoch and [point.figures["train_seconds"] for point in shared] != [record.epoch_seconds]:
            return f"this run has gone back, and {record.id} cannot forget its later epochs"
        return ""

    def _take(self, record: Record, message: object) -> None:
        if isinstance(message, Point):
            # A killed run repeats the steps since its checkpoint, and no step may get two values.
            if message.step > record.step or "epoch" in message.figures:
                self._points.append(message)
        elif isinstance(message, Picture):
            self._pictures[message.path] = message
        elif isinstance(message, dict):
            self._summary = message

    def _deliver(self, record: Record) -> None:
        """Each part by itself: pictures often go to another server than figures, with other credentials."""
        if self._config is not None:
            with self._attempt("the config"):
                self._client.send_config(self._config)
                self._config = None
        if self._points:
            with self._attempt("the figures"):
                self._deliver_figures(record)
        for picture in list(self._pictures.values()):
            with self._attempt(picture.path.name):
                self._client.send_picture(picture)
                del self._pictures[picture.path]
                record.entries += 1
                self._save(record)
        if self._summary is not None:
            with self._attempt("the summary"):
                self._client.send_summary(self._summary)
                self._summary = None

    def _deliver_figures(self, record: Record) -> None:
        while points := self._points[:_MOST_AT_ONCE]:
            self._client.send_figures(points)
            del self._points[: len(points)]
            for point in points:
                record.entries, record.step = record.entries + 1, max(record.step, point.step)
                if "epoch" in point.figures:
                    record.epoch, record.epoch_seconds = record.epoch + 1, point.figures["train_seconds"]
            self._save(record)

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if what not in self._failing:
                self._note(logging.WARNING, f"Could not send {what} to {self._kind}: {redacted_error(error)}")
            self._failing.add(what)
        else:
            if what in self._failing:
                self._note(logging.INFO, f"Sent {what} to {self._kind} after all.")
            self._failing.discard(what)

    def _save(self, record: Record) -> None:
        write_atomically(self._path, json.dumps(asdict(record), indent=2) + "\n")


def _read_record(path: Path) -> Record | None:
    try:
        return Record(**json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return None


def receive(pipe: IO[bytes] | None, messages: SimpleQueue[Any]) -> None:
    """Until the other process is gone."""
    with suppress(EOFError, pickle.UnpicklingError):
        while pipe:
            messages.put(pickle.load(pipe))


def _batches(messages: SimpleQueue[Any]) -> Iterator[list[Any]]:
    while True:
        batch = [messages.get(), *(messages.get() for _ in range(messages.qsize()))]
        yield batch
        if any(isinstance(message, str) for message in batch):
            return
        time.sleep(_SECONDS_BETWEEN_DELIVERIES * isinstance(batch[-1], Point))


def main() -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job, and the run has more to say
        signal.signal(number, signal.SIG_IGN)
    # The pipes move aside, so that the client reads nothing and what it prints is lost.
    inbox, outbox = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    for stream in (sys.stdin, sys.stdout):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream.fileno())
    options, client, job = pickle.load(inbox)
    messages: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        receive(inbox, messages)
        messages.put(UNFINISHED)  # the run was killed, so nothing else would end a client that hangs
        time.sleep(options.timeout)
        os._exit(1)

    def note(level: int, text: str) -> None:
        with suppress(OSError):
            outbox.write(pickle.dumps((level, text)))

    threading.Thread(target=listen, daemon=True).start()
    Courier(options.kind, client, job, note).serve(_batches(messages))
    os._exit(0)  # without waiting for the client's threads


if __name__ == "__main__":
    main()
