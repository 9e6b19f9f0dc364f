"""The `logger` group's settings."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError

# In user:password@host, where digits before a path are a port; or in the query.
PASSWORD_IN_URI = re.compile(r"(://[^/:\s]*:)(?!\d+/)(\S+)(?=@)|([?&;](?:password|pwd|\w*token)=)([^&;\s]+)", re.I)


@dataclass(frozen=True)
class TrackerOptions:
    kind: str
    run_name: str | None = None
    tags: tuple[str, ...] = ()
    timeout: Annotated[float, Interval(gt=0, le=86_400)] = 120.0


@dataclass(frozen=True)
class WandbOptions(TrackerOptions):
    kind: Literal["wandb"] = "wandb"
    project: str | None = None
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None

    def __post_init__(self) -> None:
        if self.project and not re.fullmatch(r"[^/\\#?%:]{1,128}", self.project):
            raise UserError(
                f"logger.project={self.project} is not valid: wandb takes up to 128 characters, without / \\ # ? % or "
                "a colon. A team's name goes in logger.entity."
            )
        if not all(0 < len(tag) <= 64 for tag in self.tags):
            raise UserError("logger.tags is not valid: wandb takes tags of 1 to 64 characters.")


@dataclass(frozen=True)
class MlflowOptions(TrackerOptions):
    kind: Literal["mlflow"] = "mlflow"
    uri: str | None = None
    experiment: str | None = None

    def __post_init__(self) -> None:
        refuse_password(self.uri)


def refuse_password(uri: str | None) -> None:
    if PASSWORD_IN_URI.search(uri or ""):
        raise UserError(
            "logger.uri holds a password, and settings are stored in every checkpoint. Leave logger.uri out, and "
            "put the address in the environment variable MLFLOW_TRACKING_URI."
        )
