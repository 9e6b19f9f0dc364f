"""A sweep from start to answer: its folder, Hydra's multirun, the closing table and the exit status."""

import dataclasses
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path
from types import FrameType

from omegaconf import DictConfig, OmegaConf

from runner.config.overrides import key_of, value_of
from runner.errors import UserError
from runner.reporting.comparison import compare
from runner.reporting.results import RunResult, find_runs, read_run
from runner.run.folder import resume_command
from runner.sweeps.folder import Command, choose_folder, claim
from runner.sweeps.names import job_name, swept_overrides
from runner.sweeps.parallel import stop_workers
from runner.sweeps.plugins import FitPlugins, Refusal, lost_a_process, require_plugins
from runner.sweeps.status_files import Outcome, StatusFiles
from runner.utils.signals import on_stop_signal
from runner.weights.migration import FORMAT_1_RECIPES

log = logging.getLogger(__name__)

_DEFAULTS = (
    "hydra.sweep.subdir=${sweep_job_name:}",
    "hydra/hydra_logging=none",  # each job announces itself
    f"++hydra.callbacks.fit_plugins._target_={FitPlugins.__module__}.{FitPlugins.__name__}",
)
_SWEEPING = {"-m", "--multirun"}
_INSPECTING = {"--cfg", "-c", "--info", "-i", "--run", "-r"}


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
    mailbox = StatusFiles(folder)
    with claim(folder, command) as command:
        mailbox.reset()
        OmegaConf.register_new_resolver("sweep_job_name", _job_name, replace=True)
        given = {key_of(override) for override in command.overrides}
        defaults = [override for override in _DEFAULTS if key_of(override) not in given]
        stopped = lost = False
        try:
            with chdir(command.cwd), _stopping_in_order(mailbox), _relaying_outcomes(mailbox, command):
                launch([*command.arguments(folder), *defaults], FORMAT_1_RECIPES if command.format_version == 1 else {})
        except KeyboardInterrupt:
            stopped = True
            if value_of(command.overrides, "hydra/launcher") in ("slurm", "submitit_slurm"):
                log.warning("The jobs already submitted go on. Stop them with scancel before you continue the sweep.")
        except Refusal as refusal:
            raise UserError(str(refusal)) from None
        except Exception as error:
            if not lost_a_process(error):
                raise
            lost = True
            log.error("A job's process died, which ends the launcher's work. It said: %s", str(error).strip())
        finally:
            outcomes = mailbox.outcomes()
            _show_results(folder, outcomes)
        stopped = stopped or any(outcome.status == "interrupted" for outcome in outcomes)
        completed = sum(outcome.status == "completed" for outcome in outcomes)
        if completed == len(outcomes) and not (stopped or lost):
            return 0
        log.warning("%d of %d jobs completed.", completed, mailbox.launch().jobs or len(outcomes))
        if find_runs([folder]):
            purpose = "continue the sweep" if stopped or lost else "try the others again"
            log.warning("To %s:\n%s", purpose, resume_command(folder))
        return 128 + signal.SIGINT if stopped else 1


def _job_name(_root_: DictConfig) -> str:
    hydra = _root_.hydra
    command = Command.read(Path(hydra.sweep.dir))
    return job_name(hydra.job.num, swept_overrides(command.overrides if command else [], hydra.overrides.task))


def _show_results(folder: Path, outcomes: list[Outcome]) -> None:
    for path in folder.glob("[0-9]*"):
        if path.is_dir() and not any(path.iterdir()):  # Hydra made it for a job that never began
            path.rmdir()
    # A job that was refused its folder left an earlier attempt's summary there.
    failures = {Path(outcome.folder).name: outcome for outcome in outcomes if outcome.status == "failed"}

    def result(path: Path) -> RunResult:
        run = read_run(path)
        if failure := failures.get(path.name):
            return dataclasses.replace(run, summary={**run.summary, "status": "failed", "error": failure.error})
        return run

    if runs := [result(path) for path in find_runs([folder])]:
        log.info("\n%s", compare(runs, folder))


@contextmanager
def _stopping_in_order(mailbox: StatusFiles) -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the sweep once its parallel jobs have saved. A job in this process hears them itself."""
    stopping = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            stop_workers(mailbox)
        elif number != signal.SIGINT:
            return
        raise KeyboardInterrupt

    with on_stop_signal(stop):
        yield


@contextmanager
def _relaying_outcomes(mailbox: StatusFiles, command: Command) -> Iterator[None]:
    """Says how each job ended as soon as it does, for jobs whose output goes to a scheduler's files."""
    if value_of(command.overrides, "hydra/launcher") in (None, "basic", "joblib", "parallel"):
        yield
        return
    log.info("The jobs' output goes to train.log in their folders, under %s", mailbox.folder.parent)
    finished = threading.Event()

    def relay() -> None:
        told: set[int] = set()
        while True:
            last_look = finished.wait(1.0)
            for outcome in mailbox.outcomes(but=told):
                if outcome.status != "interrupted":  # it may yet be requeued
                    told.add(outcome.number)
                    log.log(logging.ERROR if outcome.status == "failed" else logging.INFO, "%s", outcome.notice)
            if last_look:
                return

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
