"""Keeps passwords and keys out of the log, and out of what a tracker is sent."""

import os
import re
from typing import Any

from runner.reporting.tables import printable, shortened
from runner.reporting.trackers.options import PASSWORD_IN_URI

_HIDDEN = "***"
_LONGEST_ERROR = 600
# Not every token: a language model has a pad_token.
_SECRET_NAME = re.compile(r"(.*_)?(password|secret|(api|access|secret)_?key)|(.*(access|auth|api|hf)_)?token", re.I)
_SECRET_VARIABLE = re.compile(r"(WANDB|MLFLOW|DATABRICKS|AWS)_.*(KEY|PASSWORD|SECRET|TOKEN)")
_SHORTEST_SECRET = 4  # hiding a shorter one would garble every message, and so give it away


def redacted(text: str) -> str:
    """On one line, too."""
    return printable(PASSWORD_IN_URI.sub(rf"\1\3{_HIDDEN}", text))


def redacted_config(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {printable(str(name)): redacted_config(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_config(item, key) for item in value]
    if isinstance(value, str):
        return _HIDDEN if _SECRET_NAME.fullmatch(key) else redacted(value)
    return value


def redacted_error(error: BaseException) -> str:
    """An error may quote a secret by itself, so those in the environment are looked for too."""
    text = f"{type(error).__name__}: {error}"
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)]
    secrets += [found[2] or found[4] for found in PASSWORD_IN_URI.finditer(os.environ.get("MLFLOW_TRACKING_URI", ""))]
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    return shortened(redacted(" ".join(text.split())), _LONGEST_ERROR)
