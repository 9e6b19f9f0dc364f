"""Figures as people read them."""

import math
import re

MISSING = "-"
# A step's time grows as about this power of its FLOPs, because small layers leave the hardware partly idle.
STEP_TIME_POWER = 0.7
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_PART = r"([0-9]+(?:\.[0-9]+)?)([smhd])"


def duration(seconds: float) -> str:
    """0.42s, 12.3s, 4m05s, 3h20m, 2d04h."""
    if seconds < 59.95:
        return f"{seconds:.2f}s" if seconds < 0.995 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def seconds_in(time: str | float) -> float:
    """Of 90s, 20m, 1h30m or a bare number. NaN for anything else."""
    if not isinstance(time, str):
        return time
    parts = re.findall(_PART, time) if re.fullmatch(f"(?:{_PART})+", time) else []
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) if parts else math.nan


def si(value: float) -> str:
    """Three digits and a prefix: 25.6M."""
    prefixes = ["", "k", "M", "G", "T", "P", "E", "Z"]
    power = int(math.log10(float(f"{value:.3g}")) // 3) if 1 <= value < math.inf else 0
    power = min(power, len(prefixes) - 1)
    return f"{value / 1000**power:.3g}{prefixes[power]}"
