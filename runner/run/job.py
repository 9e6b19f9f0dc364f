"""One job, from its composed config to its summary: the checks, the folder, then the work."""

import logging
import time
import traceback
from collections.abc import Callable
from contextlib import chdir, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from runner import __version__
from runner.config import auto, saved
from runner.errors import UserError
from runner.hardware.startup import is_first_rank
from runner.reporting.summary import UNFINISHED, new_summary, read_summary, write_summary
from runner.run import folder as run_folder
from runner.run.folder import has_gone_back, hydra_path, record_config, recorded_config
from runner.run.logs import append_to_log, logging_to
from runner.run.request import Request, new_request, resume_request
from runner.utils.machine import limits_as_messages
from runner.weights import LATEST

log = logging.getLogger(__name__)

Work = Callable[[Request], dict[str, Any]]  # returns the summary


def run_job(
    work: Work, cfg: DictConfig, folder: Path, overrides: list[str], *, continue_existing: bool = False
) -> dict[str, Any]:
    """Does the `work` in the folder, and returns summary.json's content.

    With `continue_existing`, a folder that holds this same job is resumed, or skipped if it has completed.
    """
    began, (values, left_open), writes = time.monotonic(), auto.resolve(cfg), is_first_rank()
    _settle_paths(values)
    with logging_to(quiet=not writes), limits_as_messages(folder):
        # With hydra.job.chdir, paths as typed still start from where the command was given.
        with chdir(hydra_path("cwd")) if HydraConfig.initialized() else nullcontext():
            if continue_existing and values["resume"] and has_gone_back(folder, values["resume"]):
                values["resume"] = str(folder)  # or each restart would throw away the last one's work
            if values["resume"]:
                request = resume_request(values, overrides, folder)
            else:
                request = new_request(values, overrides, folder, left_open)
        carries_on = continue_existing or request.checkpoint is not None
        with run_folder.locked(folder, patient=carries_on) if writes else nullcontext():
            if continue_existing and request.checkpoint is None and run_folder.holds_results(folder):
                _check_same_job(request, (summary := read_summary(folder)) or {})
                if summary and summary["status"] == "completed":
                    log.info("Already completed: %s", folder)
                    return summary
                request = resume_request(request.values | {"resume": str(folder)}, [], folder)
            if writes and (request.checkpoint is None or request.checkpoint.parent != folder):
                run_folder.refuse_if_used(folder)
            if request.is_complete and (summary := read_summary(folder)) and summary["status"] == "completed":
                cures = ["raise early_stopping.patience"] * request.has_stalled
                cures += [f"give it more {'epochs or steps' if request.config.time is None else 'time'}"] * (
                    not summary.get("stopped_early")
                )
                log.info("This run is complete, so it stays as it is. To train on, %s.", " and ".join(cures))
                return summary
            return _run(work, replace(request, began=began), writes)


def _run(work: Work, request: Request, writes: bool) -> dict[str, Any]:
    folder = request.folder
    if writes:
        if not (folder / LATEST).exists():
            record_config(folder, request.values, request.overrides)
        log.info("Run folder: %s", folder)
        if request.config.mode != "train" and (tracker := request.config.logger.kind) in ("wandb", "mlflow"):
            log.warning("Only training is tracked, so logger=%s gets nothing from this job.", tracker)
    earlier = read_summary(folder)
    try:
        summary = work(request)
    except Exception as error:
        if writes:
            append_to_log(folder, f"Error: {error}" if isinstance(error, UserError) else traceback.format_exc())
            _record_failure(request, error, earlier)
        raise
    in_sweep = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN  # it has its own command
    if summary["status"] == "interrupted" and (folder / LATEST).exists() and not in_sweep:
        with logging_to(folder, quiet=not writes):
            log.info("Stopped and saved. To continue:\n%s", run_folder.resume_command(folder))
    return summary


def _record_failure(request: Request, error: Exception, earlier: dict[str, Any] | None) -> None:
    """In place of a rank 0 that was killed, as it is when it waits on its card for a rank that has failed."""
    summary = read_summary(request.folder) or new_summary(UNFINISHED, mode=request.config.mode)
    if summary["status"] == UNFINISHED or (request.checkpoint is None and summary == earlier):
        with suppress(OSError):
            write_summary(request.folder, summary | {"status": "failed", "error": str(error)})


def _settle_paths(values: dict[str, Any]) -> None:
    if HydraConfig.initialized():
        for source in HydraConfig.get().runtime.config_sources:
            if source.provider == "command-line":
                values["config_dir"] = values["config_dir"] or source.path
    for key in ("resume", "weights"):
        if values[key] == "" or not isinstance(values[key], str | None):
            raise UserError(f"{key}= needs a path.")


def _check_same_job(request: Request, summary: dict[str, Any]) -> None:
    # Where a job runs is its launcher's choice, and may differ from one attempt to the next.
    placement = ("device.index", "device.threads", "workers")
    # Another release may have had other defaults. Its checkpoint settles all that the command does not name.
    is_this_release = (summary.get("versions") or {}).get("runner") == __version__
    for key, (old, new) in saved.differences(recorded_config(request.folder, first=True), request.values):
        if key not in placement and (is_this_release or key.removesuffix(".kind") in request.named):
            raise UserError(
                f"{request.folder} holds a run with {key}={old}, not {new}. Choose another folder for this one."
            )
