"""Gathers the runs that differ only in their seed, ranks them, and tells a lead from noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.reporting.figures import Metric, metrics_of, objectives
from runner.reporting.results import RunResult

# Student's t for a two-sided test at 95%, for 1 to 10 degrees of freedom. The last is on the safe side for more.
_CRITICAL_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


@dataclass(frozen=True)
class Group:
    """Completed runs with the same settings, or one run that did not complete."""

    settings: dict[str, Any]  # its overrides, but for those that all groups share
    runs: list[RunResult]

    @property
    def status(self) -> str:
        return self.runs[0].status

    @property
    def has_leak(self) -> bool:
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


def ranked_groups(runs: Sequence[RunResult], objective: str) -> list[Group]:
    """Best first, then the runs that were validated on training samples, then those that did not complete."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "seed")
    varied = [key for key in keys if len({str(run.settings.get(key)) for run in runs}) > 1]
    groups: dict[str, Group] = {}
    for run in runs:
        settings = {key: run.settings[key] for key in varied if key in run.settings}
        # The same command can give two configs, as when a recipe was edited between two runs.
        identity = (settings, _config_but_seed(run.config)) if run.status == "completed" else run.folder
        groups.setdefault(repr(identity), Group(settings, [])).runs.append(run)
    is_minimised = any(objectives(metrics_of(run.summary)).get(objective) for run in runs)

    def rank(group: Group) -> tuple[bool, bool, float, float]:
        score, seconds = group.statistic(objective), group.statistic("train_seconds")
        badness = math.inf if score is None else score[0] if is_minimised else -score[0]
        return group.status != "completed", group.has_leak, badness, seconds[0] if seconds else math.inf

    return sorted(groups.values(), key=rank)


def is_within_noise(first: Group, other: Group, objective: str) -> bool:
    """Whether chance explains the gap, at 95%: by the spread over seeds, or else by the number of samples scored."""
    one, two = first.statistic(objective), other.statistic(objective)
    if one is None or two is None:
        return False
    gap, sizes = abs(one[0] - two[0]), (len(first.runs), len(other.runs))
    if squares := (sizes[0] - 1) * (one[1] or 0) ** 2 + (sizes[1] - 1) * (two[1] or 0) ** 2:
        freedom = sum(sizes) - 2
        error = math.sqrt(squares / freedom * (1 / sizes[0] + 1 / sizes[1]))
        return gap <= _CRITICAL_T[min(freedom, len(_CRITICAL_T)) - 1] * error
    run = first.runs[0]
    shares = [metric.name for metric in metrics_of(run.summary) if metric.percent]
    if objective.removeprefix("ema_").partition("_")[2] in shares and (samples := run.figure("val_samples")):
        variance = sum(max(percent * (100 - percent), 0) / samples for percent in (one[0], two[0]))  # binomial
        return gap <= 1.96 * math.sqrt(variance)
    return gap == 0


def _config_but_seed(config: dict[str, Any]) -> list[tuple[str, Any]]:
    rest = {key: value for key, value in config.items() if key not in ("seed", "resume", "workers")}
    if isinstance(device := rest.get("device"), dict):  # parallel jobs each get their own share of the machine
        rest["device"] = {key: value for key, value in device.items() if key not in ("index", "threads")}
    if rest.get("time") is not None:  # each run has worked these out from its own speed
        rest |= {"steps": None, "scheduler": rest["scheduler"] | {"warmup_epochs": None}}
        rest["dataset"] = rest["dataset"] | {"augment": None}
    return sorted(rest.items())
