"""The config as a run's folder records it, in the files that Hydra would write."""

import os
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from runner.utils.files import write_atomically

_FIRST_CONFIG = "first_config.yaml"
_WENT_BACK = "went_back.txt"


def hydra_path(name: str) -> Path:
    """`cwd` or `output_dir`. Hydra stores both as they are, and would take a `${` in one for an interpolation."""
    runtime: Any = OmegaConf.to_container(HydraConfig.get().runtime)
    return Path(runtime[name])


def record_config(folder: Path, values: dict[str, Any], overrides: list[str], *, resumed: bool = False) -> None:
    """A `resumed` run also keeps the config that it began with, by which its sweep knows it."""
    place = folder / ".hydra"
    place.mkdir(exist_ok=True)
    if not resumed:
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
