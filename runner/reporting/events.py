"""TensorBoard's event files. They are written directly, as its own writer keeps a thread for each."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

EVENT_FILES = "events.out.tfevents.*"
_serial = itertools.count()


class EventFile:
    """One TensorBoard run. Each tag's steps only rise: a second value for a step is dropped."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        path = folder / f"events.out.tfevents.{time.time():017.6f}.{os.getpid()}.{next(_serial)}"
        self._records = RecordWriter(path.open("xb"))
        self._last_step: dict[str, int] = {}
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def add_scalars(self, scalars: Mapping[str, float | None], step: int, wall_time: float) -> None:
        summary = Summary()
        for tag, value in scalars.items():
            if value is not None and step > self._last_step.get(tag, -1):
                self._last_step[tag] = step
                summary.value.add(tag=tag, simple_value=value)
        if summary.value:
            self.add_summary(summary, step, wall_time)

    def add_summary(self, summary: Summary, step: int, wall_time: float) -> None:
        self._records.write(Event(wall_time=wall_time, step=step, summary=summary).SerializeToString())

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()


def read_scalars(path: Path) -> Iterator[tuple[int, float, dict[str, float]]]:
    """Each event's step, wall time and scalars, up to where a killed run left off."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for event in LegacyEventFileLoader(str(path)).Load():
        yield event.step, event.wall_time, {value.tag: value.simple_value for value in event.summary.value}
