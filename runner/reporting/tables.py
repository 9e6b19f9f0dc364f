"""Tables, as plain text and as CSV, and text that is safe to put in them."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from runner.reporting.figures import Figures, Metric
from runner.utils import units

MASKS_NOTE = "Masks do not make dense kernels faster: a pruned model trains and runs at the dense model's speed."

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_FIGURE = re.compile(r"-?$|[-+~]?\d[^=_\s]*( \+- \S+| [a-zA-Z]{1,3})?$")


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns of figures are set to the right, and the others to the left."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        to_right = all(_FIGURE.match(cell) for cell in cells)
        texts = [printable(text) for text in (title, *cells)]
        width = max(map(_width, texts))
        texts.insert(1, "-" * width)
        gaps = [" " * (width - _width(text)) for text in texts]
        columns.append([gap + text if to_right else text + gap for text, gap in zip(texts, gaps, strict=True)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out so that a terminal does not obey them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def shortened(text: str, longest: int) -> str:
    """Cuts out the middle, because long names often differ only at one end."""
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[3 - (longest + 1) // 2 :]}"


def sparsity_table(by_layer: Mapping[str, Mapping[str, int]]) -> str:
    """Each layer's `weights` and `zeros`, and their totals."""
    counts = [(name, layer["weights"], layer["zeros"]) for name, layer in by_layer.items()]
    counts.append(("total", sum(count[1] for count in counts), sum(count[2] for count in counts)))
    rows = [
        [name, f"{weights:,}", f"{zeros:,}", f"{weights - zeros:,}", f"{zeros / max(weights, 1):.2%}"]
        for name, weights, zeros in counts
    ]
    return format_table(["layer", "weights", "zeros", "left", "sparsity"], rows)


def stage_table(stages: Sequence[Figures], headline: Metric) -> str:
    """A row a stage, without the columns that no stage fills."""
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {"name": ("name", str), "epochs": ("epochs", str)}
    columns["params"] = "params", "{:,}".format
    if any(stage["sparsity"] for stage in stages):
        columns["sparsity"] = "sparsity", "{:.1%}".format
        columns["weights left"] = "sparsity", lambda sparsity: f"{1 - sparsity:.1%}"
    name, key = headline.short_title, headline.key
    scores = {f"{name} at entry": f"{key}_at_entry", f"val {name}": key, "best": f"best_{key}"}
    scores[f"test {name}"] = f"test_{headline.name}"
    for title, figure in scores.items():
        if any(stage[figure] is not None for stage in stages):
            columns[title] = figure, headline.number
    columns |= {"time": ("train_seconds", units.duration), "FLOPs": ("train_flops", units.si)}
    rows = [
        [str(index), *(units.MISSING if stage[key] is None else show(stage[key]) for key, show in columns.values())]
        for index, stage in enumerate(stages)
    ]
    if len(stages) > 1:
        totals: Figures = {
            key: sum(stage[key] for stage in stages) for key in ("epochs", "train_seconds", "train_flops")
        }
        totals["name"] = "total"
        rows.append(["", *(show(totals[key]) if key in totals else "" for key, show in columns.values())])
    return format_table(["stage", *columns], rows)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def as_text(cell: object) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    text = "" if cell is None else str(cell)
    risky = text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{text}" if risky and not _NUMBER.fullmatch(text) else text
