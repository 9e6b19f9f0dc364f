"""One job of a sweep. Whatever happens to it, it leaves a row for the table and lets the others run."""

import gc
import importlib
import logging
import math
import os
import traceback
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from runner.config import auto
from runner.config.overrides import key_of
from runner.errors import UserError
from runner.reporting.figures import metrics_of, objectives
from runner.reporting.results import OVERRIDES_FILE
from runner.reporting.summary import new_summary, read_summary, write_summary
from runner.reporting.tables import printable
from runner.run.folder import hydra_path
from runner.run.job import Work, run_job
from runner.run.logs import logging_to
from runner.run.request import Request
from runner.sweeps.folder import Command
from runner.sweeps.names import swept_overrides
from runner.sweeps.parallel import as_worker, saving_before_requeue, share_of_machine
from runner.sweeps.plugins import uses
from runner.sweeps.status_files import Outcome, StatusFiles
from runner.weights.migration import FORMAT_VERSION, job_of_format

log = logging.getLogger(__name__)


def run_sweep_job(work: Work, cfg: DictConfig) -> float:
    """The job's `objective`. One that failed returns the worst value there is, which a search steers away from."""
    hydra: Any = HydraConfig.get()
    number, folder, overrides = hydra.job.num, hydra_path("output_dir"), list(hydra.overrides.task)
    status = StatusFiles(Path(hydra.sweep.dir))
    command, launch = Command.read(Path(hydra.sweep.dir)), status.launch()
    queued = uses(hydra.launcher, "submitit")
    in_worker = uses(hydra.launcher, "joblib") and os.getpid() != launch.pid
    summary: dict[str, Any] = {"status": "interrupted"}
    with logging_to(), ExitStack() as stack:  # a worker's process has set no logging up
        try:
            if queued:
                stack.enter_context(saving_before_requeue())
            if in_worker:
                stack.enter_context(as_worker(number))
            if uses(hydra.launcher, "joblib"):
                stack.enter_context(share_of_machine(cfg, status, fill_machine=hydra.launcher.n_jobs < 0))
            swept = swept_overrides(command.overrides if command else [], overrides)
            place = f" ({number + 1} of {launch.jobs})" if launch.jobs else ""
            log.info("== Job %02d%s: %s", number, place, printable(" ".join(swept)))
            if command and command.format_version < FORMAT_VERSION:
                _restore_settings(cfg, command.format_version)
            elif set(map(key_of, swept)) - {"seed"}:
                work = partial(_compared, work, uses(hydra.sweeper, "optuna"))
            if cfg.time is not None:
                importlib.import_module("runner.modes.train")  # or the first job alone would pay for loading torch
            summary = run_job(work, cfg, folder, overrides, continue_existing=True)
        except KeyboardInterrupt:
            pass
        except (Exception, SystemExit) as error:  # a user's class may call sys.exit
            reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            summary = {"status": "failed", "error": reason}
            _leave_trace(folder, overrides, reason)
            if not isinstance(error, UserError):
                log.error("%s", traceback.format_exc().rstrip())
        outcome = Outcome(folder.name, summary["status"], summary.get("error"))
        if outcome.status == "failed":
            log.error("%s", outcome)
        status.write(number, outcome)
    gc.collect()  # a failed job's traceback, and any other cycle, may hold a whole model
    if outcome.status == "interrupted" and not (queued or in_worker):
        raise KeyboardInterrupt  # Hydra would go on to the next job after anything else
    return _score(cfg.objective, summary)


def _compared(work: Work, is_searched: bool, request: Request) -> dict[str, Any]:
    return work(replace(request, is_compared=True, is_searched=is_searched))


def _restore_settings(cfg: DictConfig, format_version: int) -> None:
    """A job gets the defaults of the release that began its sweep."""
    values, _ = auto.resolve(cfg)
    with open_dict(cfg):
        for key, value in job_of_format(format_version, values).items():
            cfg[key] = value


def _score(objective: str | None, summary: dict[str, Any]) -> float:
    """A search's direction is set before any task is built, so a task's own smaller-is-better figure is negated."""
    metrics, search_minimises = metrics_of(summary), objectives().get(objective or "", False)
    objective = objective or metrics[0].key
    figure = summary.get(objective) if summary["status"] == "completed" else None
    if not isinstance(figure, int | float) or not math.isfinite(figure):
        return math.inf if search_minimises else -math.inf
    return -float(figure) if objectives(metrics).get(objective) and not search_minimises else float(figure)


def _leave_trace(folder: Path, overrides: list[str], reason: str) -> None:
    """Writes what a job that was refused did not get to write, and nothing over an earlier attempt's files."""
    try:
        if not (folder / OVERRIDES_FILE).exists():
            (folder / OVERRIDES_FILE).parent.mkdir(parents=True, exist_ok=True)
            (folder / OVERRIDES_FILE).write_text(yaml.safe_dump(overrides), encoding="utf-8")
        if not (folder / "train.log").exists():
            (folder / "train.log").write_text(f"Error: {reason}\n", encoding="utf-8", errors="backslashreplace")
            if read_summary(folder) is None:
                write_summary(folder, new_summary("failed", error=reason))
    except OSError as error:
        log.warning("Could not record the failure in %s: %s", folder, error)
