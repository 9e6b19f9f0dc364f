"""A sweep from start to answer: its folder, Hydra's multirun, the closing table and the exit status."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from omegaconf import OmegaConf

from runner.config.overrides import key_of, value_of
from runner.errors import UserError
from runner.reporting.comparison import compare
from runner.reporting.results import find_runs, read_run
from runner.run.folder import resume_command
from runner.sweeps.folder import Command, choose_folder, claim
from runner.sweeps.names import job_name
from runner.sweeps.parallel import stopping_workers_first
from runner.sweeps.plugins import SLURM_LAUNCHERS, FitPlugins, Refusal, require_plugins
from runner.sweeps.status_files import Outcome, StatusFiles
from runner.weights.migration import FORMER_RECIPES

log = logging.getLogger(__name__)

_DEFAULTS = (
    "hydra.sweep.subdir=${sweep_job_name:}",
    "hydra/hydra_logging=none",  # each job announces itself
    f"++hydra.callbacks.fit_plugins._target_={FitPlugins.__module__}.{FitPlugins.__name__}",
)
_SWEEPING = {"-m", "--multirun"}
_INSPECTING = {"--cfg", "-c", "--info", "-i", "--run", "-r"}
# How joblib and submitit say that a job's process died, as when it is killed for its memory.
_LOST_PROCESS = ("TerminatedWorkerError", "UncompletedJobError", "FailedJobError")


def is_sweep(flags: list[str], overrides: list[str]) -> bool:
    """A search needs no -m. With --run it makes one run with the search's fixed settings."""
    if _SWEEPING & set(flags) or value_of(overrides, "hydra.mode") == "MULTIRUN":
        return True
    return value_of(overrides, "search") is not None and not _INSPECTING & set(flags)


def continued_arguments(folder: Path) -> list[str] | None:
    """The command line that continues the sweep in `folder`, or None when it is no sweep's."""
    command = Command.read(folder)
    return None if command is None else command.arguments(folder)


def run_sweep(arguments: list[str], launch: Callable[[list[str], Mapping[str, str]], None]) -> int:
    """The exit status: 0 when every job completed, 130 when the sweep was stopped, and otherwise 1."""
    command = Command.parse(arguments if _SWEEPING & set(arguments) else ["-m", *arguments])
    if inspecting := _INSPECTING & set(command.flags):
        raise UserError(f"{min(inspecting)} is for one run. Leave out -m, and give each key one value.")
    require_plugins(command.overrides)
    folder = choose_folder(arguments)
    status, launcher = StatusFiles(folder), value_of(command.overrides, "hydra/launcher")
    with claim(folder, command) as command:
        status.reset()
        OmegaConf.register_new_resolver("sweep_job_name", partial(job_name, command.overrides), replace=True)
        given = {key_of(override) for override in command.overrides}
        defaults = [override for override in _DEFAULTS if key_of(override) not in given]
        relay = nullcontext() if launcher in (None, "basic", "joblib", "parallel") else _relaying_outcomes(status)
        stopped = lost = False
        try:
            with chdir(command.cwd), stopping_workers_first(status), relay:
                launch([*command.arguments(folder), *defaults], FORMER_RECIPES.get(command.format_version, {}))
        except KeyboardInterrupt:
            stopped = True
            if launcher in SLURM_LAUNCHERS:
                log.warning("The jobs already submitted go on. Stop them with scancel before you continue the sweep.")
        except Refusal as refusal:
            raise UserError(str(refusal)) from None
        except Exception as error:
            if type(error).__name__ not in _LOST_PROCESS:
                raise
            lost = True
            log.error("A job's process died, which ends the launcher's work. It said: %s", str(error).strip())
        finally:
            outcomes = status.outcomes()
            _show_results(folder, outcomes)
        stopped = stopped or any(outcome.status == "interrupted" for outcome in outcomes)
        completed = sum(outcome.status == "completed" for outcome in outcomes)
        if completed == len(outcomes) and not (stopped or lost):
            return 0
        log.warning("%d of %d jobs completed.", completed, status.launch().jobs or len(outcomes))
        if find_runs([folder]):
            purpose = "continue the sweep" if stopped or lost else "try the others again"
            log.warning("To %s:\n%s", purpose, resume_command(folder))
        return 128 + signal.SIGINT if stopped else 1


def _show_results(folder: Path, outcomes: list[Outcome]) -> None:
    for path in folder.glob("[0-9]*"):
        if path.is_dir() and not any(path.iterdir()):  # Hydra made it for a job that never began
            path.rmdir()
    runs = {path.name: read_run(path) for path in find_runs([folder])}
    for name, status, error in outcomes:
        if status == "failed" and name in runs:  # one that was refused its folder left an earlier attempt's summary
            runs[name].summary.update(status=status, error=error)
    if runs:
        log.info("\n%s", compare(list(runs.values()), folder))


@contextmanager
def _relaying_outcomes(status: StatusFiles) -> Iterator[None]:
    """Says how each job ended as soon as it does, for jobs whose output goes to a scheduler's files."""
    log.info("The jobs' output goes to train.log in their folders, under %s", status.folder.parent)
    finished = threading.Event()

    def relay() -> None:
        told: set[Outcome] = set()
        last_look = False
        while not last_look:
            last_look = finished.wait(1.0)
            for outcome in sorted(set(status.outcomes()) - told):
                if outcome.status != "interrupted":  # it may yet be requeued
                    told.add(outcome)
                    log.log(logging.ERROR if outcome.status == "failed" else logging.INFO, "%s", outcome)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
