"""Label files, however an editor or a spreadsheet saved them."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from runner.errors import UserError, suggest

MAX_BYTES = 2**28
WNID = re.compile(r"n\d{8}", re.IGNORECASE | re.ASCII)
_DELIMITERS = (",", ";", "\t", "|", " ")
_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,]0+)?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?e\+\d\d", re.IGNORECASE | re.ASCII)  # as numpy.savetxt writes
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' ]\d{3})+", re.ASCII)
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]

Row = tuple[int, list[str]]  # the line's number and its cells


class Names:
    """Finds a name as written or, where that is unambiguous, despite letter case, Unicode form or leading zeros."""

    def __init__(self, spellings: Iterable[tuple[str, int]]) -> None:
        self._exact: dict[str, int | None] = {}
        self._folded: dict[str, int | None] = {}
        for name, number in spellings:
            for table, key in ((self._exact, name), (self._folded, _fold(name))):
                table[key] = number if table.get(key, number) == number else None

    @classmethod
    def of(cls, names: Sequence[str]) -> "Names":
        return cls((name, number) for number, name in enumerate(names))

    def find(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._folded.get(_fold(name))


def _fold(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return name if (number := _ungrouped_number(name)) is None else str(number)


def _ungrouped_number(cell: str) -> int | None:
    if _SCIENTIFIC.fullmatch(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return int(value)
    return int(whole[1]) if (whole := _WHOLE.fullmatch(cell)) else None


def _whole_number(cell: str) -> int | None:
    cell = unicodedata.normalize("NFKC", cell)  # full-width digits, and each kind of space
    grouped = _GROUPED.fullmatch(cell) and not _WHOLE.fullmatch(cell)
    return _ungrouped_number(re.sub(r"\D", "", cell) if grouped else cell)


def _refuse_doubtful(cells: dict[int, str], source: Path) -> None:
    """`2.000` is 2 in a column that has three decimals throughout. In any other it may be two thousand."""
    if not all(cell.endswith((".000", ",000")) for cell in cells.values()):
        for line, cell in cells.items():
            if few := re.fullmatch(r"([1-9]\d{0,2})[.,]000", unicodedata.normalize("NFKC", cell)):
                raise UserError(f"{source}, line {line}: {cell} could be {few[1]} or {few[1]}000. Write one of those.")


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than 256 MiB, which is too large for a label file.")
    return path.read_bytes()


def lines_of(content: bytes, source: Path) -> list[str]:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{source} is a workbook or an archive, not text. Save or unpack it as CSV.")
    # Names are no prose, so no reading is too odd (threshold), and the ranking can put UTF-8 Chinese below cp1252.
    readings = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1)
    if not readings:
        raise UserError(f"{source} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as CSV in UTF-8.")
    text = str(min(readings, key=lambda reading: reading.encoding != "utf_8"))
    return re.split(r"\r*\n|\r", re.sub("[\ufeff\u200b\0\x1a]", "", text))


def _rows(lines: list[str], delimiter: str, source: Path) -> list[Row]:
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    rows = []
    # A line at a time, so that a stray quote cannot swallow the rest of the file.
    for number, line in enumerate(lines, start=1):
        try:
            quoted = '"' in line
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if quoted else None
        except csv.Error as error:
            raise UserError(f"{source}, line {number}: {error}.") from None
        cells = [_bare(cell) for cell in cells or line.split(delimiter)]
        if any(cells):
            rows.append((number, cells))
    return rows


def _bare(cell: str) -> str:
    cell = cell.strip()
    if cell.startswith('="') and cell.endswith('"'):  # a spreadsheet's way to keep text as text
        return cell[2:-1]
    return cell[1:].removesuffix("'") if cell.startswith("'") else cell


def single_column(lines: list[str], source: Path, pattern: re.Pattern[str] | None = None) -> list[str]:
    """The whole numbers, or the values matching `pattern`, that stand one to a line under any heading."""
    values: dict[int, str] = {}
    for number, line in enumerate(lines, start=1):
        cell = _bare(line.strip().strip(",;|\t ").strip('"'))
        if pattern.fullmatch(cell) if pattern else _whole_number(cell) is not None:
            values[number] = cell
        elif cell and values and not cell.startswith("#"):
            wanted = "a class id such as n01440764" if pattern else "a whole number"
            raise UserError(f"{source}, line {number}: expected {wanted} alone on the line, not {cell[:40]!r}.")
    _refuse_doubtful(values, source)
    return [cell if pattern else str(_whole_number(cell)) for cell in values.values()]


def labels_by_name(lines: list[str], files: Sequence[str], classes: Sequence[str], source: Path) -> list[int] | None:
    """Each file's label, from rows that name it. None when no row names any of them.

    The delimiter and the columns are the ones that match the files and classes, so headings do not matter.
    """
    names = Names((name, number) for number, file in enumerate(files) for name in (file, file.rpartition(".")[0]))

    def file_in(cells: list[str], column: int) -> int | None:
        return names.find(cells[column].replace("\\", "/").rpartition("/")[2]) if column < len(cells) else None

    best: dict[int, list[tuple[int, Row]]] = {}
    most = 0
    for delimiter in _DELIMITERS:
        rows = [row for row in _rows(lines, delimiter, source) if len(row[1]) > 1]
        for column in range(min(8, max((len(cells) for _, cells in rows), default=0))):
            matched = [(file, row) for row in rows if (file := file_in(row[1], column)) is not None]
            count = len({file for file, _ in matched})
            if count > most:
                best, most = {}, count
            if count and count == most:
                best.setdefault(column, matched)
        if most == len(files):
            break
    if not best:
        return None
    if not classes:
        raise UserError(
            f"The weights carry no class names, and {source} alone does not give their order. "
            "Set dataset.root to a folder that also holds the train folder."
        )
    column, matched = next(iter(best.items()))
    if any(other != matched for other in best.values()):
        raise UserError(f"{source}: columns {_counted(best)} could each name the images. Keep only one of them.")

    labels: dict[int, int] = {}
    for (file, (line, _)), label in zip(
        matched, _labels([row for _, row in matched], column, classes, source), strict=True
    ):
        if labels.setdefault(file, label) != label:
            raise UserError(f"{source}, line {line}: {files[file]} was given another label on an earlier line.")
    if missing := [file for number, file in enumerate(files) if number not in labels]:
        raise UserError(f"{source} has no label for {len(missing):,} of {len(files):,} images, such as {missing[0]}.")
    return [labels[number] for number in range(len(files))]


def _labels(rows: list[Row], file_column: int, classes: Sequence[str], source: Path) -> list[int]:
    names = Names.of(classes)
    width = min(8, max(len(cells) for _, cells in rows))
    columns = {
        column: [_class_part(cells[column]) if column < len(cells) else "" for _, cells in rows]
        for column in (*range(file_column + 1, width), *range(file_column))
    }
    columns = {column: cells for column, cells in columns.items() if any(cells)} or columns
    found = {column: [names.find(cell) for cell in cells] for column, cells in columns.items()}
    column = min(found, key=lambda column: found[column].count(None))
    cells = {line: cell for (line, _), cell in zip(rows, columns[column], strict=True)}
    if not set(cells.values()) <= set(classes):
        _refuse_doubtful(cells, source)
    # Numbers count the sorted classes from 0, as in Caffe's val.txt, unless another column could be the classes.
    numbered = set(found[column]) == {None} and any(_whole_number(cell) is not None for cell in cells.values())
    if numbered:
        positions: dict[int | None, int] = {number: number for number in range(len(classes))}
        found = {at: [positions.get(_whole_number(cell)) for cell in columns[at]] for at in columns}
    complete = {at: tuple(labels) for at, labels in found.items() if None not in labels}
    if len(set(complete.values())) > 1:
        raise UserError(f"{source}: columns {_counted(complete)} could each hold the classes. Keep only one of them.")
    if column in complete:
        return [label for label in found[column] if label is not None]
    line, cell = list(cells.items())[found[column].index(None)]
    if numbered:
        number = _whole_number(cell)
        fault = f"{cell[:40]!r} is not a class number" if number is None else f"class number {number} is out of range"
        raise UserError(
            f"{source}, line {line}: {fault}. Numbers count the sorted class folders "
            f"from 0 to {len(classes) - 1}; class names work too."
        )
    raise unknown_class(cell, classes, f"{source}, line {line}")


def _class_part(cell: str) -> str:
    """Kaggle's PredictionString is the class and then its boxes."""
    return cell[:9] if WNID.match(cell) and cell[9:10].isspace() else cell


def _counted(columns: Iterable[int]) -> str:
    return " and ".join(str(column + 1) for column in sorted(columns))


def unknown_class(name: str, classes: Sequence[str], where: object) -> UserError:
    hint = "" if WNID.fullmatch(name) else suggest(name[:80], classes)
    return UserError(f"{where}: {name[:80]!r} is not one of the {len(classes):,} training classes. {hint}".rstrip())
