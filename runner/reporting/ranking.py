"""Gathers the runs that differ only in their seed, and ranks them."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.reporting.figures import Metric, metrics_of, objectives
from runner.reporting.results import RunResult
from runner.utils.units import MISSING


@dataclass(frozen=True)
class Group:
    """Completed runs with the same settings, or one run that did not complete."""

    labels: dict[str, str]  # what tells it from the other groups
    runs: list[RunResult]

    @property
    def status(self) -> str:
        return self.runs[0].status

    @property
    def is_flattered(self) -> bool:
        return any(run.figure("val_trained_on") for run in self.runs)

    def statistic(self, name: str) -> tuple[float, float | None] | None:
        """The mean and, with several runs, the sample standard deviation."""
        figures = [figure for run in self.runs if (figure := run.figure(name)) is not None]
        if len(figures) < len(self.runs) or not all(map(math.isfinite, figures)):
            return None
        return statistics.fmean(figures), statistics.stdev(figures) if len(figures) > 1 else None


def headlines(runs: Sequence[RunResult]) -> list[Metric]:
    """Those of the runs' tasks. A run that has not completed may not have named its own."""
    return list(dict.fromkeys(run.headline for run in [run for run in runs if run.status == "completed"] or runs))


def objective_of(runs: Sequence[RunResult]) -> str:
    """The figure that all the runs were asked to optimise, or else the headline."""
    asked = {str(run.config["objective"]) for run in runs if run.config.get("objective")}
    return asked.pop() if len(asked) == 1 else headlines(runs)[0].key


def ranked_groups(runs: Sequence[RunResult]) -> list[Group]:
    """Best first, then the runs that were validated on training samples, then those that did not complete."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "seed")
    varied = [key for key in keys if len({str(run.settings.get(key)) for run in runs}) > 1]
    members: dict[str, list[RunResult]] = {}
    for run in runs:
        settings = [run.settings.get(key) for key in varied]
        identity = (settings, _config_but_seed(run.config)) if run.status == "completed" else run.folder
        members.setdefault(repr(identity), []).append(run)
    groups = [Group({key: _shown(runs[0].settings.get(key)) for key in varied}, runs) for runs in members.values()]

    # The same command can give two configs, as when a recipe was edited between two runs.
    repeats = Counter(str(group.labels) for group in groups if group.status == "completed")
    if any(count > 1 for count in repeats.values()):
        groups = [Group({**group.labels, "folder": group.runs[0].folder.name}, group.runs) for group in groups]

    objective = objective_of(runs)
    is_minimised = any(objectives(metrics_of(run.summary)).get(objective) for run in runs)

    def rank(group: Group) -> tuple[bool, bool, float, float]:
        score, seconds = group.statistic(objective), group.statistic("train_seconds")
        badness = math.inf if score is None else score[0] if is_minimised else -score[0]
        return group.status != "completed", group.is_flattered, badness, seconds[0] if seconds else math.inf

    return sorted(groups, key=rank)


def _config_but_seed(config: dict[str, Any]) -> list[tuple[str, Any]]:
    rest = {key: value for key, value in config.items() if key not in ("seed", "resume", "workers")}
    if isinstance(device := rest.get("device"), dict):  # parallel jobs each get their own share of the machine
        rest["device"] = {key: value for key, value in device.items() if key not in ("index", "threads")}
    return sorted(rest.items())


def _shown(value: Any) -> str:
    if value is None:
        return MISSING
    return f"{value:.5g}" if isinstance(value, float) else str(value)
