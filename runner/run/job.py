"""One job, from its composed config to its summary: checks, the folder, then the ranks."""

import gc
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import saved
from runner.config.earlier import FORMER_EPOCHS
from runner.config.groups import with_newer_groups
from runner.config.load import load_config, with_absolute_paths
from runner.config.overrides import key_of, value_of
from runner.config.record import has_gone_back, hydra_path, record_config, recorded_config
from runner.errors import UserError, first_line
from runner.hardware.launch import run_on_ranks
from runner.hardware.startup import is_first_rank
from runner.reporting.summary import UNFINISHED, new_summary, read_summary, write_summary
from runner.run import folder as run_folder
from runner.run.logs import append_to_log, logging_to
from runner.run.request import Request
from runner.training.checkpoint_names import LATEST
from runner.utils.files import has_same_content
from runner.utils.machine import limits_as_messages

log = logging.getLogger(__name__)

_BUDGET = ("epochs", "steps")
# Of a resume's other settings, only these hold where nothing is left to train: the rest never shaped the result.
_PLACEMENT = ("device", "workers", "dataset.root", "dataset.name", "config_dir", "logger")


def run_job(
    cfg: DictConfig, folder: Path, overrides: list[str], *, continue_existing: bool, draws_pictures: bool = True
) -> dict[str, Any]:
    """Returns summary.json's content.

    With `continue_existing`, a folder that holds this same job is resumed, or skipped if it has completed.
    """
    values, writes = _plain_values(cfg), is_first_rank()
    with logging_to(quiet=not writes), limits_as_messages(folder):
        # With hydra.job.chdir, paths as typed still start from where the command was given.
        with chdir(hydra_path("cwd")) if HydraConfig.initialized() else nullcontext():
            if continue_existing and values["resume"] and has_gone_back(folder, values["resume"]):
                values["resume"] = str(folder)  # or each restart would throw away the last one's work
            request = (_resume_request if values["resume"] else _request)(values, overrides, folder)
        carries_on = continue_existing or request.checkpoint is not None
        with run_folder.locked(folder, patient=carries_on) if writes else nullcontext():
            if continue_existing and request.checkpoint is None and run_folder.holds_results(folder):
                _check_same_job(request)
                if (summary := read_summary(folder)) and summary["status"] == "completed":
                    log.info("Already completed: %s", folder)
                    return summary
                request = _resume_request(request.values | {"resume": str(folder)}, [], folder)
            if writes and (request.checkpoint is None or request.checkpoint.parent != folder):
                run_folder.refuse_if_used(folder)
            if request.is_complete and (summary := read_summary(folder)) and summary["status"] == "completed":
                cures = ["raise early_stopping.patience"] * request.has_stalled
                cures += ["give it more epochs or steps"] * (not summary.get("stopped_early"))
                log.info("This run is complete, so it stays as it is. To train on, %s.", " and ".join(cures))
                return summary
            return _run(replace(request, draws_pictures=draws_pictures), writes)


def _run(request: Request, writes: bool) -> dict[str, Any]:
    folder = request.folder
    if writes:
        if not (folder / LATEST).exists():
            record_config(folder, request.values, request.overrides)
        log.info("Run folder: %s", folder)
        if request.config.mode != "train" and (tracker := request.config.logger.kind) in ("wandb", "mlflow"):
            log.warning("Only training is tracked, so logger=%s gets nothing from this job.", tracker)
    if request.config.mode == "check":  # it starts jobs of its own, so that no device can bring it down
        from runner.check import run_check

        return run_check(request)
    earlier = read_summary(folder)
    try:
        summary = run_on_ranks(partial(_run_rank, request), request.config.devices)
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


def _run_rank(request: Request) -> dict[str, Any]:
    # Imported late, so that a wrong config is refused without waiting for torch.
    with _importing_torch():
        from runner.modes.dispatch import run_rank

    return run_rank(request)


@contextmanager
def _importing_torch() -> Iterator[None]:
    """Its million objects live for good, so the collector is kept from walking them, now and in every later pass."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _plain_values(cfg: DictConfig) -> dict[str, Any]:
    try:
        values: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    if HydraConfig.initialized():
        for source in HydraConfig.get().runtime.config_sources:
            if source.provider == "command-line":
                values["config_dir"] = values["config_dir"] or source.path
    for key in ("resume", "weights"):
        if values[key] == "" or not isinstance(values[key], str | None):
            raise UserError(f"{key}= needs a path.")
    return with_newer_groups(values)


def _request(values: dict[str, Any], overrides: list[str], folder: Path) -> Request:
    named = set(map(key_of, overrides))
    if {"epochs", "steps"} & named == {"epochs"}:
        values["steps"] = None  # the command line's budget wins over a recipe's
    if {"epochs", "sparse.epochs_each_stage"} & named == {"sparse.epochs_each_stage"}:
        values["epochs"] = FORMER_EPOCHS.get(value_of(overrides, "recipe") or "", values["epochs"])
    keeps_images = False
    if values["weights"] is not None:
        path = Path(values["weights"]).expanduser()
        if not path.exists():
            raise UserError(f"weights={path} does not exist. Give a checkpoint, a weights file or a run's folder.")
        from runner.weights.read import read_weights

        if (stored := read_weights(path)).config is not None:
            values = saved.values_for_weights(stored.config, stored.data, values, overrides)
            keeps_images = values["mode"] not in ("train", "plan") or not named & {"dataset", "recipe"}
    config = load_config(values)
    if config.is_pretrained and not keeps_images:
        from runner.run.pretrained import with_published_preprocessing

        values = with_published_preprocessing(values, overrides)
    values = with_absolute_paths(values, config)
    return Request(load_config(values), values, overrides, folder)


def _resume_request(composed: dict[str, Any], overrides: list[str], folder: Path) -> Request:
    if composed["mode"] != "train":
        raise UserError(f"resume= continues training. For mode={composed['mode']}, give the run as weights= instead.")
    checkpoint = run_folder.find_checkpoint(composed["resume"])
    from runner.training.checkpoint import read_checkpoint

    earlier, state = read_checkpoint(checkpoint)
    values = saved.resumed_values(earlier.config, earlier.overrides, composed, overrides)
    progress, last = state.progress, earlier.stages[-1]
    if same_budget := all(values[key] == earlier.config[key] for key in _BUDGET):
        is_over = (progress.stage + 1, progress.stage_step) == (len(earlier.stages), last.steps)
    else:
        is_over = values["epochs"] == progress.epoch if values["steps"] is None else values["steps"] == progress.step
    # A checkpoint alone never chooses code to run: the run's own YAML, or the command line, must name it too.
    recorded = recorded_config(checkpoint.parent)
    if unvouched := set(saved.targets(values)) - set(saved.targets([recorded, composed])):
        raise UserError(
            f"This checkpoint uses the class {min(unvouched)}. Keep it in its run folder, or name the class on the "
            "command line with --config-dir."
        )
    config = load_config(values, resumed=True)
    values = with_absolute_paths(values, config)
    saved.check_changes(earlier.config, values)
    changed = dict(saved.differences(earlier.config, values))
    patiences = config.early_stopping.patience, earlier.config.get("early_stopping", {}).get("patience")
    has_stalled = progress.stage + 1 == len(earlier.stages) and all(map(progress.has_stalled, patiences))
    has_stalled = has_stalled and "objective" not in changed  # a new one starts the count again
    is_over = is_over or has_stalled
    given = [it for it in overrides if any(f"{key}.".startswith(f"{key_of(it)}.") for key in changed)]
    if is_over and not progress.tally.batches:
        given = [it for it in given if key_of(it) in _BUDGET or key_of(it).startswith(_PLACEMENT)]
        values = saved.resumed_values(earlier.config, earlier.overrides, values, given)
    saved.announce_changes(earlier.config, values)
    is_complete = (has_stalled or (is_over and same_budget)) and has_same_content(checkpoint, folder / LATEST)
    all_given = _combined(earlier.overrides, given, earlier.config)
    config = load_config(values, resumed=True)
    return Request(config, values, all_given, folder, checkpoint, is_complete, has_stalled=has_stalled)


def _combined(first: list[str], later: list[str], config: dict[str, Any]) -> list[str]:
    """One command with the run's present settings. A resume has put ++ before keys that it could not yet know."""
    known = OmegaConf.create(config)
    later = [it.lstrip("+") if OmegaConf.select(known, key_of(it), default=...) is not ... else it for it in later]
    return [*(it for it in first if key_of(it) not in map(key_of, later)), *later]


def _check_same_job(request: Request) -> None:
    # Where a job runs is its launcher's choice, and may differ from one attempt to the next.
    placement = ("device.index", "device.threads", "workers")
    recorded = recorded_config(request.folder, first=True)
    for key, (old, new) in saved.differences(recorded, request.values):
        # A key that the run's release did not have is settled by its checkpoint, unless the command names it.
        is_newer = recorded and OmegaConf.select(OmegaConf.create(recorded), key, default=...) is ...
        if key not in placement and not (is_newer and key not in map(key_of, request.overrides)):
            raise UserError(
                f"{request.folder} holds a run with {key}={old}, not {new}. Choose another folder for this one."
            )
