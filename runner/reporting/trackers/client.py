"""What each tracking service must do, and what it is given. All of it is plain data, which crosses to its process."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


class Client(ABC):
    """Any method may raise or hang."""

    @abstractmethod
    def place(self) -> str:
        """Where the settings and the environment say that runs go. A tracked run is continued only in its place."""

    @abstractmethod
    def create(self, job: Job) -> str:
        """Begins a tracked run, and returns its id."""

    @abstractmethod
    def reopen(self, job: Job, run_id: str, entries: int) -> bool:
        """Continues a tracked run that has had `entries` points and pictures. False if it is gone."""

    @abstractmethod
    def address(self) -> str:
        """Where a person finds the tracked run."""

    @abstractmethod
    def send_config(self, config: dict[str, Any]) -> None: ...

    @abstractmethod
    def send_figures(self, points: list[Point]) -> None: ...

    @abstractmethod
    def send_picture(self, picture: Picture) -> None: ...

    @abstractmethod
    def send_summary(self, summary: Figures) -> None:
        """Numbers and text, with `status` among them."""

    @abstractmethod
    def close(self, status: str) -> None:
        """The last call, once a tracked run is open."""
