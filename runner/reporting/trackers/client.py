"""What a tracking service's client must do, and the plain data that it is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from runner.reporting.figures import Figures


@dataclass(frozen=True)
class Point:
    """Figures at one step: a row of metrics.csv, or the mean loss of the last few steps."""

    figures: dict[str, float]
    step: int
    time: float


@dataclass(frozen=True)
class Picture:
    path: Path
    step: int


@dataclass(frozen=True)
class Job:
    folder: Path
    launched_in: Path
    name: str
    sweep: str | None
    config: dict[str, Any]
    history: list[Point]  # the rows that the checkpoint holds


class Client(Protocol):
    """Any method may raise or hang."""

    place: str  # where the settings and the environment send runs. A tracked run is continued only in its place

    def create(self, job: Job) -> str:
        """Begins a tracked run, and returns its id."""

    def reopen(self, job: Job, run_id: str, entries: int) -> bool:
        """Continues a tracked run that has had `entries` points and pictures. False if it is gone."""

    def address(self) -> str: ...
    def send_config(self, config: dict[str, Any]) -> None: ...
    def send_figures(self, points: list[Point]) -> None: ...
    def send_picture(self, picture: Picture) -> None: ...
    def send_summary(self, summary: Figures) -> None: ...
    def close(self, status: str) -> None: ...
