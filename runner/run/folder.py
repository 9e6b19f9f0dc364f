"""Guards a run's folder."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from runner.config.overrides import quote_literal
from runner.errors import UserError
from runner.reporting.summary import read_summary
from runner.training.checkpoint_names import BEST, LATEST, stage_file
from runner.utils import files

# The data workers of a killed run hold its lock until they notice that it is gone.
_ORPHAN_SECONDS = 7


@contextmanager
def locked(folder: Path, *, patient: bool) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(files.locked(folder / ".lock", timeout=_ORPHAN_SECONDS if patient else 0))
        except TimeoutError:
            raise UserError(f"Another run is using {folder}. Stop it, or choose another hydra.run.dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another hydra.run.dir.") from None
        yield


def holds_results(folder: Path) -> bool:
    """A run that was refused leaves only a log and a failed summary, and its folder may be used again."""
    summary = read_summary(folder)
    checkpoints = any(any(folder.glob(pattern)) for pattern in (LATEST, BEST, stage_file("*")))
    return checkpoints or (summary is not None and summary.get("status") == "completed")


def refuse_if_used(folder: Path) -> None:
    if holds_results(folder):
        cure = f", or continue it with: {resume_command(folder)}" if (folder / LATEST).exists() else "."
        raise UserError(f"{folder} already holds a run. Choose another hydra.run.dir{cure}")


def find_checkpoint(resume: str) -> Path:
    path = Path(os.path.normpath(Path(resume).expanduser().absolute()))  # without "..", as Hydra spells the folder
    if not path.exists():
        raise UserError(f"Cannot resume: {path} does not exist. Give a run's folder, or a checkpoint in it.")
    if path.is_dir() and not (path / LATEST).is_file():
        others = sorted(file.name for file in path.glob("*.pth.tar"))
        cure = f"Name one of its files instead: {', '.join(others)}." if others else "Start the run again."
        raise UserError(f"Cannot resume: there is no {LATEST} in {path}. {cure}")
    return path / LATEST if path.is_dir() else path


def resume_command(folder: Path) -> str:
    """Works from any directory, and without the virtual environment activated."""
    return shlex.join([sys.executable, "-m", "runner", f"resume={quote_literal(str(folder))}"])
