"""Hydra's entry. Errors become messages here, and only here."""

import os
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner import __version__
from runner.check import run_check
from runner.config.catalog import CONF_DIR, default_option, option_files, register_defaults
from runner.config.explain import explain
from runner.config.groups import GROUPS
from runner.config.overrides import flag_value, key_of, quote, quote_literal, split_arguments, value_of
from runner.config.recipes import check_option_file, register_recipes
from runner.errors import UserError
from runner.hardware.startup import is_first_rank, prepare_process, under_torchrun
from runner.modes import run_mode
from runner.reporting.trackers.options import refuse_password
from runner.run import slurm
from runner.run.folder import find_checkpoint, hydra_path
from runner.run.job import run_job
from runner.run.logs import logging_to
from runner.sweeps.job import run_sweep_job
from runner.sweeps.sweep import continued_arguments, is_sweep, run_sweep
from runner.utils.machine import limits_as_messages

FAILED = 1
INTERRUPTED = 130
_USUAL_FOLDER = "outputs/${now:%Y-%m-%d_%H-%M-%S}_${run_id:}"  # as in conf/config.yaml


class _Refused(BaseException):
    """Carries a UserError past Hydra, which would print a line of its own for an Exception."""


def main(argv: list[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    try:
        with slurm.tasks_as_ranks(), logging_to(quiet=not is_first_rank()), limits_as_messages():
            return _run(sys.argv[1:] if argv is None else argv)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(arguments: list[str]) -> int:
    flags, overrides = split_arguments(arguments)
    if "--help" in flags or "-h" in flags:
        print(_help(_config_dir(flags)), end="")
        return 0
    if "--version" in flags:
        print(f"runner {__version__}")
        return 0
    refuse_password(value_of(overrides, "logger.uri"))  # before a sweep writes its command down
    resume = value_of(overrides, "resume")
    continued = continued_arguments(Path(resume).absolute()) if resume else None
    if under_torchrun() and os.environ["WORLD_SIZE"] != "1" and (continued is not None or is_sweep(flags, overrides)):
        raise UserError("A sweep starts its own ranks. Run it without torchrun, with devices=N.")
    if continued is not None:
        if len(overrides) > 1:
            raise UserError("A sweep continues with the settings it began with. Give resume=FOLDER alone.")
        return run_sweep(continued, _launch)
    if is_sweep(flags, overrides):
        return run_sweep([*flags, *overrides], _launch)
    _launch([*flags, *_for_one_run(overrides)], {})
    return 0


def _for_one_run(overrides: list[str]) -> list[str]:
    resume = value_of(overrides, "resume")
    if resume or value_of(overrides, "weights"):
        # The file's own config is not composed yet, so Hydra cannot know its keys; the schema checks them later.
        overrides = [f"++{override}" if override.partition(".")[0] in GROUPS else override for override in overrides]
    if any(key_of(override) == "hydra.run.dir" for override in overrides):
        return overrides
    if resume:
        return [*overrides, f"hydra.run.dir={quote_literal(str(find_checkpoint(resume).parent))}"]
    if earlier := slurm.folder_before_requeue(overrides):
        return [*overrides, f"hydra.run.dir={quote_literal(str(earlier))}"]
    if not is_first_rank():
        return [*overrides, "hydra.run.dir=."]
    suffix = slurm.folder_suffix(overrides)
    return [*overrides, f"hydra.run.dir={quote(_USUAL_FOLDER + suffix)}"] if suffix else overrides


def _launch(arguments: list[str], former_recipes: Mapping[str, str]) -> None:
    flags, overrides = split_arguments(arguments)
    config_dir = _config_dir(flags)
    register_defaults()
    recipes = [name for name in (value_of(overrides, "recipe") or "").split(",") if name]
    if {"-sc", "--shell-completion"} & set(flags):
        recipes = list(option_files("recipe", config_dir))
    register_recipes(recipes, config_dir, former_recipes)
    for group in GROUPS:
        for option in (value_of(overrides, group) or "").split(","):
            check_option_file(group, option, config_dir)
    prepare_process((value_of(overrides, "device") or "auto").split(","))
    try:
        with _as_command_line([*flags, *overrides]):
            hydra.main(str(CONF_DIR), "config", version_base="1.3")(_task)()
    except _Refused as refused:
        raise UserError(str(refused.__cause__)) from refused
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(explain(error, config_dir)) from error
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}.") from error


def _task(cfg: DictConfig) -> float | None:
    job = HydraConfig.get()
    work = run_check if cfg.mode == "check" else run_mode
    if job.mode == RunMode.MULTIRUN:
        return run_sweep_job(work, cfg)
    folder = hydra_path("output_dir")
    # Slurm and torchrun restart a job with the same command, which then means "go on".
    restarted = any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    overrides: Any = OmegaConf.to_container(job.overrides.task)  # as typed, with any ${...} left alone
    try:
        summary = run_job(work, cfg, folder, overrides, continue_existing=restarted)
    except UserError as error:
        with suppress(OSError):
            if is_first_rank():
                folder.rmdir()  # Hydra has made it already; it goes only if nothing was written
        raise _Refused from error
    if summary["status"] == "interrupted":
        raise KeyboardInterrupt
    return None


@contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and prints its errors itself unless told to raise them."""
    previous = sys.argv, os.environ.get("HYDRA_FULL_ERROR", "0")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["runner", *arguments], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = previous


def _config_dir(flags: list[str]) -> Path | None:
    given = flag_value(flags, "--config-dir", "-cd")
    if given is not None and not Path(given).is_dir():
        raise UserError(f"--config-dir {given} is not a folder.")
    if given is not None and Path(given, "overrides.yaml").is_file() and Path(given, "config.yaml").is_file():
        raise UserError(
            f"--config-dir adds options, and would ignore the run's config in {given}. To go on with that run, use "
            "resume=FOLDER. To repeat it, give the settings that its overrides.yaml lists."
        )
    return None if given is None else Path(given)


def _help(config_dir: Path | None) -> str:
    lines = []
    for group in (*GROUPS, "recipe"):
        default = default_option(group)
        options = sorted(option_files(group, config_dir), key=lambda name: name != default)
        names = " ".join(options if default else ["(none)", *options])
        lines.append(textwrap.fill(names, 110, initial_indent=f"  {group:<11}", subsequent_indent=" " * 13))
    return Path(__file__).with_name("help.txt").read_text(encoding="utf-8").format(groups="\n".join(lines))
