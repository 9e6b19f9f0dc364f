"""The look that all pictures share.

matplotlib is slow to load, so only drawing imports it. pyplot is never used, so no figure outlives its drawing.
"""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.utils.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Hydra sends every library's notes to the console, and matplotlib has one about its font cache on first use.
logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)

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
def picture(path: Path, width: float, height: float, fonts: Sequence[str] = ()) -> Iterator["Figure"]:
    """A figure, sized in inches, that is saved to `path` when the block ends. Its edges move to fit every label."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = _STYLE | {"font.family": [*matplotlib.rcParams["font.family"], *fonts]}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), dpi=110)
        yield figure
        content = io.BytesIO()
        figure.savefig(content, format="png", bbox_inches="tight", pil_kwargs={"compress_level": 3})
    write_atomically(path, content.getvalue())


def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The installed fonts that have the letters which the usual font lacks, and the letters that none has."""
    from matplotlib import font_manager, get_data_path

    def lacking(letters: set[str], family: list[str] | None) -> set[str]:
        file = font_manager.findfont(font_manager.FontProperties(family=family), rebuild_if_missing=False)
        return {letter for letter in letters if not font_manager.get_font(file).get_char_index(ord(letter))}

    fonts, missing = [], lacking(set(text), None)
    # matplotlib's own are for formulas, or draw a box for every letter.
    installed = (font for font in font_manager.fontManager.ttflist if get_data_path() not in font.fname)
    for name in sorted({font.name for font in installed if font.weight == 400 and font.style == "normal"}):
        with suppress(OSError, RuntimeError, ValueError):  # removed since matplotlib listed it, or damaged
            if missing and (left := lacking(missing, [name])) != missing:
                fonts.append(name)
                missing = left
    return fonts, missing


def colours(count: int) -> list[Any]:
    """Distinct colours while they last, and beyond that a ramp that shows order."""
    from matplotlib import colormaps

    if count <= 10:
        return [colormaps["tab10"](index) for index in range(count)]
    return [colormaps["turbo"](0.04 + 0.92 * index / (count - 1)) for index in range(count)]


def time_unit(longest_seconds: float) -> tuple[float, str]:
    """The length in seconds and the name of the unit for a time axis."""
    if longest_seconds > 3 * 3600:
        return 3600, "hours"
    return (60, "minutes") if longest_seconds > 600 else (1, "seconds")
