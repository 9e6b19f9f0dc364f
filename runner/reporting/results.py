"""Reads what runs left in their folders, finished or not."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from runner.errors import UserError
from runner.reporting.figures import ACCURACY, LOSS, Metric, metrics_of
from runner.reporting.summary import SUMMARY_FILE, UNFINISHED, read_summary

METRICS_FILE = "metrics.csv"
SWEEP_FILE = "sweep.json"
OVERRIDES_FILE = ".hydra/overrides.yaml"


@dataclass(frozen=True)
class RunResult:
    folder: Path
    overrides: list[str]
    settings: dict[str, Any]  # the overrides, by key
    config: dict[str, Any]
    summary: dict[str, Any]
    metrics: list[dict[str, float]]

    @property
    def status(self) -> str:
        return str(self.summary.get("status"))

    @property
    def seed(self) -> Any:
        return self.config.get("seed", self.settings.get("seed"))

    @property
    def headline(self) -> Metric:
        return metrics_of(self.summary)[0]

    @property
    def scored_on(self) -> tuple[Any, ...]:
        """Two runs' scores can be compared only if this is the same."""
        dataset = self.config.get("dataset")
        return self.headline, self.figure("val_samples"), isinstance(dataset, dict) and dataset.get("kind")

    def figure(self, name: str) -> float | None:
        value = self.summary.get(name)
        return value if isinstance(value, int | float) else None


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """The run folders among and under `folders`, each once."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Give the folders of runs or sweeps, such as outputs.")
        for run in _runs_under(folder):
            found.setdefault(run.resolve(), run)
    return list(found.values())


def is_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (SUMMARY_FILE, METRICS_FILE, OVERRIDES_FILE))  # noqa: PTH113


def read_run(folder: Path) -> RunResult:
    overrides = read_overrides(folder)
    metrics = read_metrics(folder)
    summary = read_summary(folder)
    # A summary that is behind metrics.csv is from before a resume.
    if summary is None or 0 < (summary.get("steps") or 0) < (metrics[-1].get("step", 0) if metrics else 0):
        summary = _summary_so_far(metrics)
    elif summary.get("status") == UNFINISHED:
        summary |= _summary_so_far(metrics) | {"metrics": summary.get("metrics")}
    elif summary.get("status") != "completed":
        summary = _summary_so_far(metrics) | {key: value for key, value in summary.items() if value is not None}
    config = _read_yaml(folder / ".hydra/config.yaml", dict)
    return RunResult(folder, overrides, settings_of(overrides), config, summary, metrics)


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """The whole rows, without their empty cells. A run that is still writing may have left half a row."""
    try:
        text = (folder / METRICS_FILE).read_text(encoding="utf-8")
        rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())
        return [{column: float(cell) for column, cell in row.items() if cell} for row in rows]
    except (OSError, TypeError, ValueError):
        return []


def read_overrides(folder: Path) -> list[str]:
    overrides = map(str, _read_yaml(folder / OVERRIDES_FILE, list))
    return [override for override in overrides if not re.match(r"[+~]*(hydra[./]|resume=)", override)]


def settings_of(overrides: Sequence[str]) -> dict[str, Any]:
    """Each override's number or unquoted text. Lists and the like stay as they were typed."""
    parser = OverridesParser.create()
    settings = {}
    for override in overrides:
        key, _, typed = override.partition("=")
        try:
            value = parser.parse_override(override).value()
        except HydraException:
            value = None
        plain = isinstance(value, str | int | float) and not isinstance(value, bool)
        settings[key.lstrip("+")] = value if plain else typed
    return settings


def _runs_under(folder: Path) -> Iterator[Path]:
    def numbers_in_order(name: str) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]

    for parent, children, _ in os.walk(folder):
        children[:] = sorted((name for name in children if not name.startswith(".")), key=numbers_in_order)
        if is_run(Path(parent)):
            children.clear()
            yield Path(parent)


def _summary_so_far(metrics: Sequence[dict[str, float]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"status": UNFINISHED}
    if metrics:
        last = metrics[-1]
        summary |= {name: last[name] for name in last if re.fullmatch("(ema_)?val_.*(?<!_change)|sparsity", name)}
        if ACCURACY.key not in last:  # only a summary says what another task's headline is
            summary["metrics"] = [vars(LOSS)]
        counts = {"epochs": "epoch", "steps": "step", "params": "params"}
        summary |= {name: int(last[column]) for name, column in counts.items() if column in last}
        summary |= {name: sum(row.get(name, 0) for row in metrics) for name in ("train_seconds", "train_flops")}
    return summary


def _read_yaml(path: Path, kind: type) -> Any:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return kind()
    return content if isinstance(content, kind) else kind()
