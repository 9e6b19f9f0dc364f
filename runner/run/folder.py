"""A run's folder: who may write to it, and its record of the config."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from runner.config.overrides import quote_literal
from runner.errors import UserError
from runner.reporting.summary import read_summary
from runner.utils import files
from runner.utils.files import write_atomically
from runner.weights import BEST, LATEST, stage_file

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


_FIRST_CONFIG = "first_config.yaml"
_WENT_BACK = "went_back.txt"


def hydra_path(name: str) -> Path:
    """`cwd` or `output_dir`. Hydra stores both as they are, and would take a `${` in one for an interpolation."""
    runtime: Any = OmegaConf.to_container(HydraConfig.get().runtime)
    return Path(runtime[name])


def record_config(folder: Path, values: dict[str, Any], overrides: list[str], *, keeps_first: bool = False) -> None:
    """With `keeps_first`, the config that the run began with stays too, since its sweep knows it by that."""
    place = folder / ".hydra"
    place.mkdir(exist_ok=True)
    if not keeps_first:
        (place / _FIRST_CONFIG).unlink(missing_ok=True)
    elif (place / "config.yaml").exists() and not (place / _FIRST_CONFIG).exists():
        write_atomically(place / _FIRST_CONFIG, (place / "config.yaml").read_bytes())
    contents: dict[str, Any] = {"config.yaml": values, "overrides.yaml": overrides}
    if HydraConfig.initialized():
        contents["hydra.yaml"] = HydraConfig.instance().cfg
    for name, content in contents.items():
        write_atomically(place / name, OmegaConf.to_yaml(content))


def record_going_back(folder: Path, checkpoint: Path) -> None:
    """Notes that this job has taken the run back to an earlier file, which it must not do again when it restarts."""
    write_atomically(folder / ".hydra" / _WENT_BACK, _job_and_file(checkpoint))


def has_gone_back(folder: Path, checkpoint: str) -> bool:
    note = folder / ".hydra" / _WENT_BACK
    return note.is_file() and note.read_bytes() == _job_and_file(Path(checkpoint).expanduser())


def _job_and_file(checkpoint: Path) -> bytes:
    return os.fsencode(f"{os.environ.get('SLURM_JOB_ID', '')} {checkpoint.resolve()}\n")


def recorded_config(folder: Path, *, first: bool = False) -> dict[str, Any]:
    paths = [folder / ".hydra" / name for name in (*[_FIRST_CONFIG] * first, "config.yaml")]
    values: Any = next((OmegaConf.to_container(OmegaConf.load(path)) for path in paths if path.is_file()), {})
    return values
