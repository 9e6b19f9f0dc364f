"""summary.json."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.files import write_atomically
from runner.reporting.records import Summary

SUMMARY_FILE = "summary.json"


def write_summary(folder: Path, summary: Summary) -> None:
    """Writes strict JSON: a figure that is not finite becomes null."""
    text = json.dumps(_finite(asdict(summary)), indent=2, allow_nan=False)
    write_atomically(folder / SUMMARY_FILE, text + "\n")


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The folder's summary, or None when it has no readable one."""
    try:
        content = json.loads((folder / SUMMARY_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
