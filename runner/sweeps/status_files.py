"""How jobs, which may be other processes or on other machines, and their sweep hear from each other."""

import json
import shutil
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path

from runner.utils.files import write_atomically


@dataclass(frozen=True)
class Outcome:
    number: int
    folder: str
    status: str
    error: str | None = None

    @property
    def notice(self) -> str:
        return f"Job {Path(self.folder).name} {self.status}" + (f": {self.error}" if self.error else "")


@dataclass(frozen=True)
class Launch:
    """What the sweep has worked out about itself."""

    jobs: int | None = None  # None where only Hydra can tell
    workers: int = 1  # jobs at a time on this machine
    pid: int | None = None


class StatusFiles:
    """Files in the sweep's .jobs folder. They last for one start of the sweep."""

    def __init__(self, sweep_folder: Path) -> None:
        self.folder = sweep_folder / ".jobs"

    def reset(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)

    def post_launch(self, launch: Launch) -> None:
        write_atomically(self.folder / "launch.json", json.dumps(asdict(launch)))

    def launch(self) -> Launch:
        try:
            return Launch(**json.loads((self.folder / "launch.json").read_bytes()))
        except FileNotFoundError:
            return Launch()

    def post(self, outcome: Outcome) -> None:
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / f"{outcome.number}.json", json.dumps(asdict(outcome)))

    def outcomes(self, but: Container[int] = ()) -> list[Outcome]:
        paths = (path for path in self.folder.glob("[0-9]*.json") if int(path.stem) not in but)
        posted = (Outcome(**json.loads(path.read_bytes())) for path in paths)
        return sorted(posted, key=lambda outcome: outcome.number)

    def ask_to_stop(self) -> None:
        (self.folder / "stop").touch()

    def is_stopping(self) -> bool:
        return (self.folder / "stop").exists()
