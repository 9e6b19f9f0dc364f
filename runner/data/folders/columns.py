"""Which column of a table holds the classes, and which classes those are."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from runner.data.folders.tables import Names, Table, fold, refuse_doubtful, whole_number
from runner.errors import UserError

_HEADING = re.compile(r"(label|class|category|target|species|breed|diagnosis)(e?s)?([ _]?(name|id))?")
_MISSING = re.compile(r"|nan|inf|#?n/a|null|-|\?|#[\w/]+[!?]", re.IGNORECASE)  # with a spreadsheet's errors
SIDE_OF = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SIDE_OF |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_CURE = "Set dataset.label_column to the heading or the number of the one that holds the classes."


def class_cells(table: Table, choice: str | int | None, classes: Sequence[str]) -> list[str] | None:
    """Each row's class, or None where no column gives it. With `classes`, None also leaves it to their content."""
    columns = {at: cells for at in range(table.width) if at != table.file_column and any(cells := table.column(at))}
    if choice is None and not classes:
        columns.pop(split_column(table), None)
    if choice is not None:
        return table.column(_chosen(table, choice)) if columns else None
    hinted = [at for at in columns if _HEADING.fullmatch(fold(table.heading(at)))]
    flags = [at for at in columns if table.heading(at) and set(map(_flag, set(columns[at]))) <= {0, 1}]
    if classes:
        names = Names.of(classes)
        if len(hinted) == 1 and None not in map(names.find, set(columns[hinted[0]])):
            return columns[hinted[0]]
        flags = [at for at in flags if names.find(table.heading(at)) is not None]
        return _one_hot(table, flags) if len(flags) > 1 else None
    if len(flags) > 1 and not hinted:
        return _one_hot(table, flags)
    # A column that never repeats a value is an index, and one that never changes says nothing.
    possible = hinted or [at for at in columns if 1 < len(set(columns[at])) < len(table.rows)] or list(columns)
    # A class's number beside its name is the same column twice.
    if len({_grouping(columns[at]) for at in possible}) > 1:
        listed = ", ".join(f"{at + 1} ({table.heading(at) or columns[at][0][:20]})" for at in possible[:8])
        raise UserError(f"{table.source}: columns {listed} could each hold the classes. {_CURE}")
    return min((columns[at] for at in possible), key=lambda cells: whole_number(cells[0]) is not None, default=None)


def split_column(table: Table) -> int:
    """The one that says which images are for training, or -1."""
    for at in range(table.width):
        cells = table.column(at)
        sides = {cell: SIDE_OF.get(fold(cell)) for cell in set(cells)}
        is_headed = fold(table.heading(at)) in ("split", "set", "subset", "partition")
        if "train" in sides.values() and (is_headed or {"val", "test"} & set(sides.values())):
            for line, cell in zip(table.lines, cells, strict=True):
                if sides[cell] is None:
                    raise UserError(
                        f"{table.source}, line {line}: column {at + 1} divides the images, but has {cell[:40]!r} here. "
                        "Make it train, val or test, or remove the row."
                    )
            return at
    return -1


def classes_in(table: Table, cells: list[str]) -> tuple[str, ...]:
    """Sorted. Spellings that differ in letter case or in a number's form are one class."""
    by_line = dict(zip(table.lines, cells, strict=True))
    refuse_doubtful(by_line, table.source)
    spellings = {fold(cell): cell for cell in sorted(set(cells), reverse=True)}
    numbers = [whole_number(cell) for cell in spellings.values()]
    for line, cell in by_line.items():
        if _MISSING.fullmatch(cell):
            raise UserError(f"{table.source}, line {line}: the image has no class. Give it one, or remove the row.")
    if None not in numbers:
        return tuple(map(str, sorted({number for number in numbers if number is not None})))
    if all(re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell) for cell in spellings) and len(spellings) > len(cells) / 2:
        raise UserError(f"{table.source}: values such as {cells[0]} are measurements, not classes. {_CURE}")
    _refuse_slips(by_line, table.source)
    return tuple(sorted(spellings.values()))


def _refuse_slips(cells: dict[int, str], source: Path) -> None:
    """A class on one row only is a slip if it is a word among numbers, or another class but for punctuation."""

    def letters(name: str) -> str:
        return re.sub(r"<\w+>|</\w+>|&\w+;|[\W_]", "", name)

    counts = Counter(map(fold, cells.values()))
    usual = {letters(name): name for name, count in counts.items() if count > 1 and letters(name)}
    are_numbers = bool(usual) and all(whole_number(name) is not None for name in counts if counts[name] > 1)
    for line, cell in cells.items():
        if counts[name := fold(cell)] == 1 and whole_number(name) is None and (are_numbers or letters(name) in usual):
            others = "numbers" if are_numbers else repr(usual[letters(name)])
            raise UserError(
                f"{source}, line {line}: only this row has the class {cell[:40]!r}, where others have {others}. "
                "Correct or remove it."
            )


def _chosen(table: Table, choice: str | int) -> int:
    headings = [table.heading(at) for at in range(table.width)]
    at = choice - 1 if isinstance(choice, int) else Names.of(headings).find(choice)
    if at is None or at >= table.width or at == table.file_column:
        listed = ", ".join(f"{at + 1} {heading}".strip() for at, heading in enumerate(headings[:12]))
        raise UserError(f"dataset.label_column={choice} is no column of classes in {table.source}, which has {listed}.")
    return at


def _flag(cell: str) -> int | None:
    return {"": 0, "false": 0, "true": 1}.get(cell.casefold(), whole_number(cell))


def _one_hot(table: Table, flags: list[int]) -> list[str]:
    cells = []
    for line, row in zip(table.lines, zip(*map(table.column, flags), strict=True), strict=True):
        marked = [table.heading(at) for at, cell in zip(flags, row, strict=True) if cell != "0" and _flag(cell)]
        if len(marked) != 1:
            raise UserError(
                f"{table.source}, line {line}: the image is marked as {' and '.join(marked[:3]) or 'no class'}, but "
                "needs exactly one class. Correct the row, or set dataset.label_column to the column of classes."
            )
        cells += marked
    return cells


def _grouping(cells: list[str]) -> tuple[int, ...]:
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(cell, len(numbers)) for cell in cells)
