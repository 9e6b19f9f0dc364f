"""A sweep's folder: sweep.json, which says how to continue it, and a folder a job."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.overrides import key_of, quote_literal, split_arguments, value_of
from runner.errors import UserError, first_line
from runner.reporting.results import SWEEP_FILE, find_runs, is_run
from runner.run import slurm
from runner.utils.files import locked, write_atomically
from runner.weights.migration import FORMAT_VERSION

FOLDER_KEYS = ("hydra.sweep.dir", "hydra.run.dir")
_LOCK_FILE = ".sweep.lock"


@dataclass(frozen=True)
class Command:
    """What started a sweep, without its folder, so that the folder can be moved."""

    flags: list[str]
    overrides: list[str]
    cwd: str  # what relative paths in the overrides start from
    format_version: int = 1  # of the release that began it, whose defaults its jobs keep

    @classmethod
    def parse(cls, arguments: list[str]) -> "Command":
        flags, overrides = split_arguments(arguments)
        # Hydra would multiply the jobs by a list of values that a later override replaces.
        latest: dict[tuple[str, bool], str] = {}
        for override in overrides:
            if (key := key_of(override)) not in FOLDER_KEYS:
                latest.pop((key, override.startswith("~")), None)
                latest[key, override.startswith("~")] = override
        return cls(flags, list(latest.values()), str(Path.cwd()), FORMAT_VERSION)

    @classmethod
    def read(cls, folder: Path) -> "Command | None":
        path = folder / SWEEP_FILE
        if not path.is_file():
            return None
        try:
            return cls(**json.loads(path.read_text(encoding="utf-8")))
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"Cannot read {path} ({error}). Resume the sweep's jobs one at a time instead.") from None

    def arguments(self, folder: Path) -> list[str]:
        return [*self.flags, *self.overrides, f"hydra.sweep.dir={quote_literal(str(folder.absolute()))}"]

    @property
    def job_overrides(self) -> list[str]:
        """Those that say what the jobs are. The others only say how they are launched."""
        return [override for override in self.overrides if not key_of(override).startswith(("hydra.", "hydra/"))]


def choose_folder(arguments: list[str]) -> Path:
    """The folder that the command names, or a new one under outputs/."""
    _, overrides = split_arguments(arguments)
    named = next(filter(None, (value_of(overrides, key) for key in FOLDER_KEYS)), None)
    try:
        if named is not None:
            setup_globals()  # for ${now:...}
            folder = Path(OmegaConf.create({"folder": named}).folder).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        if earlier := slurm.folder_before_requeue(arguments):
            return earlier
        name, suffix = time.strftime("sweep_%Y-%m-%d_%H-%M-%S"), slurm.folder_suffix(arguments)
        folder, attempt = Path("outputs", name + suffix).absolute(), 1
        folder.parent.mkdir(exist_ok=True)
        while True:
            try:
                folder.mkdir()
                return folder
            except FileExistsError:
                attempt += 1
                folder = folder.with_name(f"{name}_{attempt}{suffix}")
    except (OSError, OmegaConfBaseException) as error:
        reason = first_line(error)
        raise UserError(f"Cannot make the sweep's folder: {reason}. Name another with hydra.sweep.dir=.") from None


@contextmanager
def claim(folder: Path, command: Command) -> Iterator[Command]:
    """Holds the folder for this sweep. Yields the command to run, which keeps the first start's directory."""
    saved = Command.read(folder)
    if is_run(folder) or (saved is None and find_runs([folder])):
        raise UserError(f"{folder} already holds other runs. Give the sweep a new folder with hydra.sweep.dir=.")
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder / _LOCK_FILE, timeout=0))
        except TimeoutError:
            raise UserError(f"A sweep is running in {folder}. Wait for it, or stop it first.") from None
        except (OSError, NotImplementedError):
            pass  # some network file systems have no locks
        if saved is not None and find_runs([folder]):
            if saved.job_overrides != command.job_overrides:
                raise UserError(
                    f"{folder} holds another sweep ({' '.join(saved.job_overrides)}). "
                    "Continue it with resume= alone, or give this one a new folder with hydra.sweep.dir=."
                )
            cwd = saved.cwd if Path(saved.cwd).is_dir() else command.cwd
            command = Command(command.flags, command.overrides, cwd, saved.format_version)
        write_atomically(folder / SWEEP_FILE, json.dumps(asdict(command), indent=2) + "\n")
        try:
            yield command
        finally:
            _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    """Leaves no trace of a sweep that was refused before its first job."""
    ours = {SWEEP_FILE, _LOCK_FILE, "multirun.yaml", ".jobs"}
    if folder.is_dir() and folder != Path.cwd() and {path.name for path in folder.iterdir()} <= ours:
        shutil.rmtree(folder, ignore_errors=True)
