"""summary.json."""

import json
import math
from pathlib import Path
from typing import Any

from runner.reporting.figures import Figures
from runner.utils.files import write_atomically

SUMMARY_FILE = "summary.json"
UNFINISHED = "unfinished"  # still running, or killed before it could say


def new_summary(status: str, **known: Any) -> Figures:
    """With the keys that every summary has. A figure that the run does not reach stays None."""
    summary: Figures = {"status": status, "mode": "train", "error": None}
    summary |= dict.fromkeys(("val_acc1", "val_acc5", "val_loss", "val_samples", "best_acc1", "ema_val_acc1"))
    summary |= {"test_acc1": None, "params": None, "sparsity": None, "sparsity_by_layer": {}, "epochs": 0, "steps": 0}
    summary |= {"train_seconds": 0.0, "train_flops": 0.0, "skipped_steps": 0, "peak_memory_bytes": None, "stages": []}
    summary |= dict.fromkeys(("plan", "dense_plan", "device", "amp", "amp_dtype"))
    return summary | {"world_size": 1, "versions": {}, "hparams": {}, "metrics": []} | known


def write_summary(folder: Path, summary: Figures) -> None:
    """Writes strict JSON: a figure that is not finite becomes null."""
    text = json.dumps(_finite(summary), indent=2, allow_nan=False)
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
