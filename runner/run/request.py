"""What a job asks of its ranks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import Config


@dataclass(frozen=True)
class Request:
    config: Config
    values: dict[str, Any]  # the config as plain values, for checkpoints
    overrides: list[str]
    folder: Path
    checkpoint: Path | None = None  # to resume from
    is_complete: bool = False  # it is the end of the run that the folder holds
    draws_pictures: bool = True
    has_stalled: bool = False  # the checkpoint has spent early stopping's patience
