"""Figures as people read them."""

import math

MISSING = "-"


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


def si(value: float) -> str:
    """Three digits and a prefix: 25.6M."""
    prefixes = ["", "k", "M", "G", "T", "P", "E", "Z"]
    power = int(math.log10(float(f"{value:.3g}")) // 3) if 1 <= value < math.inf else 0
    power = min(power, len(prefixes) - 1)
    return f"{value / 1000**power:.3g}{prefixes[power]}"
