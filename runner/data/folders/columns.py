"""Which column of a table holds the classes, and the label that it gives each image."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.data.cache import Entry, cached
from runner.data.folders.tables import (
    CLASS_HEADING,
    Names,
    Table,
    fold,
    match_table,
    refuse_doubtful,
    sort_classes,
    spelling,
    unknown_class,
    whole_number,
)
from runner.errors import UserError

log = logging.getLogger(__name__)

TRAIN, VAL, TEST = range(3)
_SIDES = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
_SIDES |= dict.fromkeys(("val", "valid", "validation", "dev"), VAL)
_MISSING = re.compile(r"|nan|inf|#?n/a|null|-|\?|#[\w/]+[!?]", re.IGNORECASE)  # with a spreadsheet's errors
_STRAY_SHARE = 0.02  # of the rows that have a class's usual spelling
_CURE = "Set dataset.label_column to the heading or the number of the one that holds the classes."

Columns = dict[int, list[str]]


class TableLabels(NamedTuple):
    labels: np.ndarray  # for each file, or -1
    classes: Sequence[str]
    strays: Sequence[str] = ()  # what other rows have in place of an image
    sides: np.ndarray | None = None  # TRAIN, VAL, TEST or -1 for each file, if a column divides them


def read_table(
    lines: list[str],
    files: Sequence[str],
    classes: Sequence[str],
    source: Path,
    column: str | int | None,
    is_list: bool,
) -> TableLabels | None:
    """None when it labels no file. Without `classes`, they are those that it has.

    A list may give paths alone, which their folders label. Cached, since matching 50,000 rows takes over a second.
    """

    def match() -> Entry:
        table = match_table(lines, files, source, bare_names=is_list)
        if table is not None and not classes and not is_list:
            raise UserError(
                f"The weights carry no class names, and {source} alone does not give their order. "
                "Set dataset.root to a folder that also holds the train folder."
            )
        found = table and _label_files(table, files, classes, column, is_list)
        return found._asdict() | {"notices": table.notices} if table and found else {}

    entry = cached("labels", source, [lines, files, classes, column, is_list], match)
    for notice in entry.get("notices", ()):
        log.info("%s: %s", source, notice)
    return TableLabels(*(entry[key] for key in TableLabels._fields)) if "labels" in entry else None


def _label_files(
    table: Table, files: Sequence[str], classes: Sequence[str], choice: str | int | None, is_list: bool
) -> TableLabels | None:
    columns, sides = table.columns(), None
    chosen = {at: columns.pop(at) for at in [_chosen(table, columns, choice)]} if choice and columns else None
    if is_list and (at := _split_column(table, columns)) is not None:
        sides = np.full(len(files), -1)
        sides[table.files] = [_SIDES[fold(cell)] for cell in columns.pop(at)]
    if not chosen and not columns:
        columns = {-1: [files[file].rpartition("/")[0].partition("/")[0] for file in table.files]}
        if not is_list or not any(columns[-1]):
            return None
    columns = chosen or _class_columns(table, columns, classes)
    if not classes:
        [(at, cells)] = columns.items()
        classes, columns[at] = _classes_in(table, cells)
        table.notices += [f"the classes come from column {_titled(table, [at])}."] * (at >= 0)
    labels = np.full(len(files), -1)
    for file, line, label in zip(table.files, table.rows, _row_labels(table, columns, classes), strict=True):
        if labels[file] not in (-1, label):
            raise UserError(f"{table.source}, line {line}: {files[file]} was given another label on an earlier line.")
        labels[file] = label
    return TableLabels(labels, classes, table.strays, sides)


def _chosen(table: Table, columns: Columns, choice: str | int) -> int:
    at = choice - 1 if isinstance(choice, int) else Names(enumerate(table.headings)).find(choice)
    if at is None or at not in columns:
        raise UserError(
            f"dataset.label_column={choice} is no column of classes in {table.source}, which has "
            f"{_titled(table, list(columns))}."
        )
    return at


def _split_column(table: Table, columns: Columns) -> int | None:
    """The one that says which images are for training."""
    for at, cells in columns.items():
        sides = {cell: _SIDES.get(fold(cell)) for cell in set(cells)}
        is_headed = fold(table.heading(at)) in ("split", "set", "subset", "partition")
        if TRAIN in sides.values() and (is_headed or {VAL, TEST} & set(sides.values())):
            for line, cell in zip(table.rows, cells, strict=True):
                if sides[cell] is None:
                    raise UserError(
                        f"{table.source}, line {line}: column {at + 1} divides the images, but has {cell[:40]!r} here. "
                        "Make it train, val or test, or remove the row."
                    )
            return at
        if is_headed:
            table.notices.append(f"column {_titled(table, [at])} does not divide the images, since no row says train.")
    return None


def _class_columns(table: Table, columns: Columns, classes: Sequence[str]) -> Columns:
    """One column, or with known `classes` all that their content must decide among."""
    names = Names(enumerate(classes))
    hinted = [at for at in columns if CLASS_HEADING.fullmatch(fold(table.heading(at)))]
    flags = [at for at in columns if table.heading(at) and set(map(_flag, set(columns[at]))) <= {0, 1}]
    if classes:
        if len(hinted) == 1 and None not in map(names.find, set(columns[hinted[0]])):
            return {hinted[0]: columns[hinted[0]]}
        flags = [at for at in flags if names.find(table.heading(at)) is not None]
    if len(flags) > 1 and (classes or not hinted):
        return {-1: _one_hot(table, {table.heading(at): columns[at] for at in flags})}
    if classes:
        return dict(sorted(columns.items(), key=lambda column: column[0] < table.file_column)[:8])
    # A column that never repeats a value is an index, and one that never changes says nothing.
    possible = hinted or [at for at in columns if 1 < len(set(columns[at])) < len(table.rows)] or list(columns)
    # A class's number beside its name is the same column twice.
    if len({_grouping(columns[at]) for at in possible}) > 1:
        raise UserError(f"{table.source}: columns {_titled(table, possible)} could each hold the classes. {_CURE}")
    at = min(possible, key=lambda at: whole_number(columns[at][0]) is not None)
    return {at: columns[at]}


def _classes_in(table: Table, cells: list[str]) -> tuple[tuple[str, ...], list[str]]:
    """The classes, sorted, and each row's. A rare spelling of a common class is taken for it."""
    by_line = dict(zip(table.rows, cells, strict=True))
    refuse_doubtful(by_line, table.source)
    for line, cell in by_line.items():
        if _MISSING.fullmatch(cell):
            raise UserError(f"{table.source}, line {line}: the image has no class. Give it one, or remove the row.")
        if re.search("[\n\x1b]", cell):
            raise UserError(f"{table.source}, line {line}: the class {cell[:40]!r} has a control character. Remove it.")
    if None not in map(whole_number, distinct := set(cells)):
        cells = list(map(spelling, cells))
    elif all(re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell) for cell in distinct) and len(distinct) > len(cells) / 2:
        raise UserError(f"{table.source}: values such as {cells[0]} are measurements, not classes. {_CURE}")
    else:
        _refuse_slips(by_line, table.source)
    cells = [unicodedata.normalize("NFC", cell) for cell in cells]
    counts, usual_of, class_of = Counter(cells), dict[str, str](), {}
    for name, count in counts.most_common():
        usual = usual_of.setdefault(fold(name), name)
        is_stray = count < counts[usual] and count <= max(1, _STRAY_SHARE * counts[usual])
        class_of[name] = usual if is_stray else name
        if name != usual:
            verdict = "is taken for" if is_stray else "is a class of its own beside"
            table.notices.append(f"{name!r}, on {count:,} row(s), {verdict} {usual!r}.")
    return sort_classes(set(class_of.values())), [class_of[cell] for cell in cells]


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


def _row_labels(table: Table, columns: Columns, classes: Sequence[str]) -> list[int]:
    """From the column that matches the classes."""
    names = Names(enumerate(classes))
    found = {at: list(map(names.find, cells)) for at, cells in columns.items()}
    best = min(found, key=lambda at: found[at].count(None))
    cells = dict(zip(table.rows, columns[best], strict=True))
    if not set(cells.values()) <= set(classes):
        refuse_doubtful(cells, table.source)
    # Numbers count the sorted classes from 0, as in Caffe's val.txt, unless another column could be the classes.
    numbered = set(found[best]) == {None} and any(whole_number(cell) is not None for cell in cells.values())
    if numbered:
        positions: dict[int | None, int] = {number: number for number in range(len(classes))}
        found = {at: [positions.get(whole_number(cell)) for cell in columns[at]] for at in columns}
    complete = [at for at in found if None not in found[at]]
    if any(found[at] != found[complete[0]] for at in complete):
        raise UserError(f"{table.source}: columns {_titled(table, complete)} could each hold the classes. {_CURE}")
    if best in complete:
        return [label for label in found[best] if label is not None]
    line, cell = list(cells.items())[found[best].index(None)]
    if not numbered:
        raise unknown_class(cell, classes, f"{table.source}, line {line}")
    number = whole_number(cell)
    fault = f"{cell[:40]!r} is not a class number" if number is None else f"class number {number} is out of range"
    raise UserError(
        f"{table.source}, line {line}: {fault}. Numbers count the sorted class folders "
        f"from 0 to {len(classes) - 1}; class names work too."
    )


def _flag(cell: str) -> int | None:
    return {"": 0, "false": 0, "true": 1}.get(cell.casefold(), whole_number(cell))


def _one_hot(table: Table, flags: dict[str, list[str]]) -> list[str]:
    cells = []
    for line, row in zip(table.rows, zip(*flags.values(), strict=True), strict=True):
        marked = [name for name, cell in zip(flags, row, strict=True) if cell != "0" and _flag(cell)]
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


def _titled(table: Table, columns: list[int]) -> str:
    return ", ".join(f"{at + 1} ({table.heading(at)})".removesuffix(" ()") for at in sorted(columns)[:12])
