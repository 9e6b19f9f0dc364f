"""The process that holds a tracker's client: it finds the job's tracked run, and uploads what the run posts.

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
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from runner.reporting.summary import UNFINISHED
from runner.reporting.trackers.client import Client, Job, Picture, Point
from runner.reporting.trackers.redaction import redacted, redacted_error
from runner.utils.files import locked, write_atomically
from runner.utils.signals import STOP_SIGNALS

_MOST_AT_ONCE = 50  # points; they fit one request
_SECONDS_BETWEEN_UPLOADS = 1.0


@dataclass
class TrackedRun:
    """The content of KIND_run.json: a folder's tracked run, and how much has been sent to it."""

    id: str
    place: str
    folder: str
    launched_in: str  # what a relative store is relative to
    entries: int = 0
    step: int = 0
    epoch: int = 0
    epoch_seconds: float | None = None  # tells the last epoch sent from a repeat of it, which takes another time


class Uploader:
    def __init__(self, kind: str, client: Client, job: Job, log: Callable[[int, str], None]) -> None:
        self._kind, self._client, self._job, self._log = kind, client, job, log
        self._path = job.folder / f"{kind}_run.json"
        self._points: list[Point] = []
        # Each part is sent by itself: pictures often go to another server than figures, with other credentials.
        self._unsent: dict[str, Callable[[], None]] = {"the config": partial(client.send_config, job.config)}
        self._failing: set[str] = set()
        self._status = UNFINISHED

    def serve(self, batches: Iterator[list[Any]]) -> None:
        try:
            with locked(self._path.with_name(f".{self._kind}.lock")):  # a killed run's worker may still be sending
                self._open()
                self._upload(self._job.history[self._run.epoch :])
                for batch in batches:
                    self._upload(batch)
                self._client.close(self._status)
        except BaseException as error:
            self._log(logging.WARNING, f"The run goes on without {self._kind}, which failed: {redacted_error(error)}")

    def _open(self) -> None:
        job, client, run = self._job, self._client, _read(self._path)
        obstacle = self._obstacle(run) if run else f"{self._path.name} is damaged" * self._path.exists()
        if run and not obstacle:
            os.chdir(run.launched_in if Path(run.launched_in).is_dir() else job.launched_in)
            obstacle = "" if client.reopen(job, run.id, run.entries) else f"{run.id} is no longer there"
        if run and not obstacle:
            self._run, run.folder, how = run, str(job.folder), "Continuing in"
        else:
            os.chdir(job.launched_in)
            self._run = TrackedRun(client.create(job), redacted(client.place), str(job.folder), str(job.launched_in))
            how = "Tracking in"
        self._save()
        because = f". It is a new tracked run, because {obstacle}." if obstacle else ""
        self._log(logging.INFO, redacted(f"{how} {self._kind}: {client.address()}{because}"))

    def _obstacle(self, run: TrackedRun) -> str:
        """The reason not to continue a tracked run, if there is one."""
        if run.place != redacted(self._client.place):
            return f"{run.id} is in {run.place}"
        original = Path(run.folder, self._path.name)
        if (other := _read(original)) and other.id == run.id and not original.samefile(self._path):
            return f"this folder is a copy, and {run.id} belongs to {run.folder}"
        last_sent = self._job.history[run.epoch - 1 : run.epoch]
        if run.epoch and [point.figures["train_seconds"] for point in last_sent] != [run.epoch_seconds]:
            return f"this run has gone back, and {run.id} cannot forget its later epochs"
        return ""

    def _upload(self, messages: list[Any]) -> None:
        """What cannot be sent is kept, and tried again with the next messages."""
        for message in messages:
            match message:
                # A killed run repeats the steps since its checkpoint, and no step may get two values.
                case Point() if message.step > self._run.step or "epoch" in message.figures:
                    self._points.append(message)
                    self._unsent["the figures"] = self._send_points
                case Picture():
                    self._unsent[message.path.name] = partial(self._send_picture, message)
                case dict():
                    self._unsent["the summary"] = partial(self._client.send_summary, message)
                case str():
                    self._status = message
        for what, send in list(self._unsent.items()):
            try:
                send()
            except BaseException as error:
                if what not in self._failing:
                    self._log(logging.WARNING, f"Could not send {what} to {self._kind}: {redacted_error(error)}")
                self._failing.add(what)
            else:
                del self._unsent[what]
                if what in self._failing:
                    self._log(logging.INFO, f"Sent {what} to {self._kind} after all.")
                self._failing.discard(what)

    def _send_points(self) -> None:
        run = self._run
        while points := self._points[:_MOST_AT_ONCE]:
            self._client.send_figures(points)
            del self._points[: len(points)]
            for point in points:
                run.entries, run.step = run.entries + 1, max(run.step, point.step)
                if "epoch" in point.figures:
                    run.epoch, run.epoch_seconds = run.epoch + 1, point.figures["train_seconds"]
            self._save()

    def _send_picture(self, picture: Picture) -> None:
        self._client.send_picture(picture)
        self._run.entries += 1
        self._save()

    def _save(self) -> None:
        write_atomically(self._path, json.dumps(asdict(self._run), indent=2) + "\n")


def _read(path: Path) -> TrackedRun | None:
    try:
        return TrackedRun(**json.loads(path.read_bytes()))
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
        time.sleep(_SECONDS_BETWEEN_UPLOADS * isinstance(batch[-1], Point))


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

    def log(level: int, text: str) -> None:
        with suppress(OSError):
            outbox.write(pickle.dumps((level, text)))

    threading.Thread(target=listen, daemon=True).start()
    Uploader(options.kind, client, job, log).serve(_batches(messages))
    os._exit(0)  # without waiting for the client's threads


if __name__ == "__main__":
    main()
