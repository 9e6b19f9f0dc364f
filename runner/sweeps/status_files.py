"""How jobs, which may be other processes or on other machines, and their sweep hear from each other."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from runner.utils.files import write_atomically


class Outcome(NamedTuple):
    name: str  # of the job's folder
    status: str
    error: str | None

    def __str__(self) -> str:
        return f"Job {self.name} {self.status}" + (f": {self.error}" if self.error else "")


class Launch(NamedTuple):
    """What the sweep has worked out about itself."""

    jobs: int | None = None  # None where only Hydra can tell
    workers: int = 1  # jobs at a time on this machine
    pid: int | None = None


class StatusFiles:
    """Files in the sweep's .jobs folder. They last for one start of the sweep."""

    def __init__(self, sweep_folder: Path) -> None:
        self.folder = sweep_folder / ".jobs"
        self.stop_request = self.folder / "stop"

    def reset(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)

    def write(self, name: int | str, content: Outcome | Launch) -> None:
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / f"{name}.json", json.dumps(content))

    def launch(self) -> Launch:
        path = self.folder / "launch.json"
        return Launch(*json.loads(path.read_bytes())) if path.exists() else Launch()

    def outcomes(self) -> list[Outcome]:
        return [Outcome(*json.loads(path.read_bytes())) for path in sorted(self.folder.glob("[0-9]*.json"))]
