"""Fits Hydra's sweeper and launcher plugins to the runner."""

import math
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, read_write

from runner.config.overrides import key_of, value_of
from runner.errors import UserError, first_line, install_command
from runner.reporting.figures import objectives
from runner.reporting.results import find_runs
from runner.reporting.summary import read_summary
from runner.sweeps.names import grid_size, swept_values
from runner.sweeps.parallel import card_count
from runner.sweeps.status_files import Launch, StatusFiles

SLURM_LAUNCHERS = ("slurm", "submitit_slurm")
# The extra that installs a plugin: its module, and the choices that need it.
_EXTRAS = {
    "optuna": ("hydra_optuna_sweeper", ("hydra/sweeper=optuna", "search=lr_growth")),
    "joblib": ("hydra_joblib_launcher", ("hydra/launcher=joblib", "hydra/launcher=parallel")),
    "slurm": ("hydra_submitit_launcher", [f"hydra/launcher={name}" for name in ("submitit_local", *SLURM_LAUNCHERS)]),
}


class Refusal(BaseException):
    """Carries a message out of a callback, where Hydra would turn a UserError into a warning and go on."""


def require_plugins(overrides: list[str]) -> None:
    chosen = {f"{key}={value_of(overrides, key)}" for key in ("search", "hydra/sweeper", "hydra/launcher")}
    for extra, (module, choices) in _EXTRAS.items():
        for choice in chosen.intersection(choices):
            if not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{module}")):
                raise UserError(f"{choice} needs the {extra} extra. {install_command(extra)}")
    if value_of(overrides, "hydra/launcher") in SLURM_LAUNCHERS and shutil.which("sbatch") is None:
        raise UserError(
            "There is no sbatch command here. Start the sweep on the cluster's login node, or try it on this machine "
            "with hydra/launcher=submitit_local."
        )
    if not any(key_of(override) in ("search", "hydra/sweeper", "recipe") for override in overrides):
        for override in overrides:
            if OverridesParser.create().parse_override(override).is_interval_sweep():
                raise UserError(f"{override} needs a search. Add hydra/sweeper=optuna, or list the values to try.")


def uses(section: DictConfig, plugin: str) -> bool:
    """Whether `hydra.sweeper` or `hydra.launcher` is the named plugin's."""
    return f"hydra_{plugin}_" in section._target_


class FitPlugins(Callback):
    """Runs once the config is composed, before Hydra builds the sweeper and the launcher from it."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hydra = config.hydra
        with read_write(hydra):
            if uses(hydra.sweeper, "optuna"):
                _fit_search(hydra.sweeper, config.objective)
                jobs, at_once = hydra.sweeper.n_trials, hydra.sweeper.n_jobs
            else:
                from_config = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
                jobs = at_once = grid_size([*from_config, *hydra.overrides.task])
            workers = _fit_joblib(hydra.launcher, config, jobs, at_once) if uses(hydra.launcher, "joblib") else 1
            if hydra.launcher._target_.endswith("SlurmLauncher"):
                _ask_for_cards(hydra.launcher, config)
        launch = Launch(int(jobs) if math.isfinite(jobs) else None, workers, os.getpid())
        StatusFiles(Path(hydra.sweep.dir)).write("launch", launch)


def _cards_wanted(config: DictConfig) -> tuple[list[str], list[int]]:
    """The kinds of device, and the numbers of them, that the sweep's jobs use."""
    overrides = config.hydra.overrides.task
    counts = [int(it) for it in swept_values(overrides, "devices") or [str(config.devices)] if it.isdecimal()]
    return swept_values(overrides, "device") or [config.device.get("kind")], counts or [1]


def _fit_joblib(launcher: DictConfig, config: DictConfig, jobs: float, at_once: float) -> int:
    """Returns how many jobs share the machine."""
    from joblib import effective_n_jobs

    workers = int(max(1, min(effective_n_jobs(launcher.n_jobs), at_once)))
    if launcher.n_jobs < 0 and config.device.index is None:
        # A process beyond the cards would only wait, and keep a context on each card that it had used.
        kinds, counts = _cards_wanted(config)
        workers = min(workers, min(map(card_count, kinds)) // max(1, min(counts)) or workers)
    # A worker that never gets a job dies of Ctrl-C, and joblib then kills the others before they save.
    summaries = filter(None, map(read_summary, find_runs([Path(config.hydra.sweep.dir)])))
    launcher.n_jobs = int(max(1, min(workers, jobs - sum(it.get("status") == "completed" for it in summaries))))
    launcher.batch_size = "1"  # skipped jobs are quick, and `auto` would hand out the rest in heaps
    return workers


def _ask_for_cards(launcher: DictConfig, config: DictConfig) -> None:
    """Given no GPU, `device=auto` would train on the node's CPU."""
    kinds, counts = _cards_wanted(config)
    is_chosen = any(launcher.get(key) is not None for key in ("gpus_per_node", "gpus_per_task", "gres"))
    if not is_chosen and {"auto", "cuda"} & set(kinds):
        launcher.gpus_per_node = max(counts)


def _fit_search(sweeper: DictConfig, objective: str) -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sweeper.direction = "minimize" if objectives().get(objective) else "maximize"
    if sweeper.storage:
        _prepare_storage(sweeper.storage)
    # A seeded sampler that is told the same results asks for the same jobs, which is how a search continues.
    # A stored study has its own memory, and each search that adds to it must ask for other jobs.
    if sweeper.sampler.get("seed", 0) is None and not (sweeper.storage and sweeper.study_name):
        sweeper.sampler.seed = 0


def _prepare_storage(url: str) -> None:
    """Optuna 2, which the sweeper needs, never commits a new database's schema version under SQLAlchemy 2."""
    from optuna.storages import RDBStorage
    from sqlalchemy.exc import SQLAlchemyError

    try:
        RDBStorage(url, {"isolation_level": "AUTOCOMMIT"}).engine.dispose()
    except (SQLAlchemyError, ImportError, RuntimeError) as error:
        cure = "Give a URL such as sqlite:///study.db."
        raise Refusal(f"Cannot open hydra.sweeper.storage: {first_line(error)}. {cure}") from None
