"""Short flat folder names for jobs, such as 03_sparse=width_seed=0."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig

from runner.config.overrides import key_of
from runner.reporting.results import settings_of

_LONGEST_VALUE = 20
_LONGEST_NAME = 72


def swept_overrides(sweep_overrides: Sequence[str], job_overrides: Sequence[str]) -> list[str]:
    """The job's overrides, without those that the sweep's command gives every job alike."""
    counts = _choice_counts(sweep_overrides)
    return [override for override in job_overrides if counts.get(key_of(override)) != 1]


def grid_size(sweep_overrides: Sequence[str]) -> float:
    """The number of jobs in a grid; infinite where only Hydra can tell."""
    return math.prod(_choice_counts(sweep_overrides).values())


def swept_values(sweep_overrides: Sequence[str], key: str) -> list[str]:
    """Those that the command lists for `key`: none where it is not swept, or only Hydra can tell."""
    if not 1 < _choice_counts(sweep_overrides).get(key, 0) < math.inf:
        return []
    last = next(override for override in reversed(sweep_overrides) if key_of(override) == key)
    return list(OverridesParser.create().parse_override(last).sweep_string_iterator())


def job_name(sweep_overrides: Sequence[str], *, _root_: DictConfig) -> str:
    """An OmegaConf resolver. The number alone makes the name unique; the rest is for people."""
    settings = settings_of(swept_overrides(sweep_overrides, _root_.hydra.overrides.task))
    leaves = Counter(key.rpartition(".")[2] for key in settings)
    parts = [f"{_root_.hydra.job.num:02}"]
    for key, value in settings.items():
        leaf = key.rpartition(".")[2]
        text = f"{value:.3g}" if isinstance(value, float) else str(value)
        if "/" in text:  # a path's end says the most
            path = PurePosixPath(text)
            text = path.parent.name if path.name.endswith(".pth.tar") and path.parent.name else path.name
        parts.append(f"{_plain(leaf if leaves[leaf] == 1 else key)}={_plain(text)[-_LONGEST_VALUE:]}")
    return "_".join(parts)[:_LONGEST_NAME].rstrip(".")


def _plain(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")


def _choice_counts(overrides: Sequence[str]) -> dict[str, float]:
    counts: dict[str, float] = {}
    parser = OverridesParser.create()
    for override in overrides:
        try:
            parsed = parser.parse_override(override)
            counts[key_of(override)] = sum(1 for _ in parsed.sweep_iterator()) if parsed.is_sweep_override() else 1
        except HydraException:  # an interval or a glob
            counts[key_of(override)] = math.inf
    return counts
