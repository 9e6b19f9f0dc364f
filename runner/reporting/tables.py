"""Plain-text tables."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from runner.reporting import units
from runner.reporting.records import StageSummary

MASKS_NOTE = "Masks do not make dense kernels faster: a pruned model trains and runs at the dense model's speed."

_FIGURE = re.compile(r"-?$|[-+~]?\d[^=\s]*( \+- \S+| [a-zA-Z]{1,3})?$")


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


def sparsity_table(by_layer: Mapping[str, Mapping[str, int]]) -> str:
    """Each layer's `weights` and `zeros`, and their totals."""
    counts = [(name, layer["weights"], layer["zeros"]) for name, layer in by_layer.items()]
    counts.append(("total", sum(count[1] for count in counts), sum(count[2] for count in counts)))
    rows = [
        [name, f"{weights:,}", f"{zeros:,}", f"{weights - zeros:,}", f"{zeros / max(weights, 1):.2%}"]
        for name, weights, zeros in counts
    ]
    return format_table(["layer", "weights", "zeros", "left", "sparsity"], rows)


def stage_table(stages: Sequence[StageSummary]) -> str:
    """A row a stage, without the columns that no stage fills."""
    pruned = any(stage.sparsity for stage in stages)
    cells: dict[str, Callable[[StageSummary], str]] = {
        "name": lambda stage: stage.name,
        "epochs": lambda stage: str(stage.epochs),
        "params": lambda stage: f"{stage.params:,}",
        "sparsity": lambda stage: f"{stage.sparsity:.1%}" if pruned else units.MISSING,
        "weights left": lambda stage: f"{1 - stage.sparsity:.1%}" if pruned else units.MISSING,
        "acc at entry": lambda stage: units.accuracy(stage.val_acc1_at_entry),
        "val acc": lambda stage: units.accuracy(stage.val_acc1),
        "best": lambda stage: units.accuracy(stage.best_val_acc1),
        "test acc": lambda stage: units.accuracy(stage.test_acc1),
        "time": lambda stage: units.duration(stage.train_seconds),
        "FLOPs": lambda stage: units.si(stage.train_flops),
    }
    totals = {
        "name": "total",
        "epochs": str(sum(stage.epochs for stage in stages)),
        "time": units.duration(sum(stage.train_seconds for stage in stages)),
        "FLOPs": units.si(sum(stage.train_flops for stage in stages)),
    }
    titles = [title for title, cell in cells.items() if any(cell(stage) != units.MISSING for stage in stages)]
    rows = [[str(index), *(cells[title](stage) for title in titles)] for index, stage in enumerate(stages)]
    if len(stages) > 1:
        rows.append(["", *(totals.get(title, "") for title in titles)])
    return format_table(["stage", *titles], rows)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
