"""The look that all pictures share. pyplot is never used, so no figure outlives its drawing."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from runner.files import write_atomically

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed place saves a pass over every tick label
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "text.parse_math": False,  # labels hold the user's text
    "text.usetex": False,
}


@contextmanager
def picture(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure, sized in inches, that is saved to `path` when the block ends."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), dpi=110)
        yield figure
        content = io.BytesIO()
        figure.savefig(content, format="png", pil_kwargs={"compress_level": 3})
    write_atomically(path, content.getvalue())


def colours(count: int) -> list[Any]:
    """Distinct colours while they last, and beyond that a ramp that shows order."""
    if count <= 10:
        return [matplotlib.colormaps["tab10"](index) for index in range(count)]
    return [matplotlib.colormaps["turbo"](0.04 + 0.92 * index / (count - 1)) for index in range(count)]


def time_unit(longest_seconds: float) -> tuple[float, str]:
    """The length in seconds and the name of the unit for a time axis."""
    if longest_seconds > 3 * 3600:
        return 3600, "hours"
    return (60, "minutes") if longest_seconds > 600 else (1, "seconds")
