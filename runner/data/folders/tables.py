"""Label files, however an editor or a spreadsheet saved them."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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
            for table, key in ((self._exact, name), (self._folded, fold(name))):
                table[key] = number if table.get(key, number) == number else None

    @classmethod
    def of(cls, names: Sequence[str]) -> "Names":
        return cls((name, number) for number, name in enumerate(names))

    def find(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._folded.get(fold(name))


def fold(name: str) -> str:
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")  # a file's, in an ASCII locale
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return name if (number := _ungrouped_number(name)) is None else str(number)


def _ungrouped_number(cell: str) -> int | None:
    if _SCIENTIFIC.fullmatch(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return int(value)
    return int(whole[1]) if (whole := _WHOLE.fullmatch(cell)) else None


def whole_number(cell: str) -> int | None:
    cell = unicodedata.normalize("NFKC", cell)  # full-width digits, and each kind of space
    grouped = _GROUPED.fullmatch(cell) and not _WHOLE.fullmatch(cell)
    return _ungrouped_number(re.sub(r"\D", "", cell) if grouped else cell)


def refuse_doubtful(cells: dict[int, str], source: Path) -> None:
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
            cells = (
                next(csv.reader([line], delimiter=delimiter.replace("\n", "\t"), skipinitialspace=True))
                if quoted
                else None
            )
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
        if pattern.fullmatch(cell) if pattern else whole_number(cell) is not None:
            values[number] = cell
        elif cell and values and not cell.startswith("#"):
            wanted = "a class id such as n01440764" if pattern else "a whole number"
            raise UserError(f"{source}, line {number}: expected {wanted} alone on the line, not {cell[:40]!r}.")
    refuse_doubtful(values, source)
    return [cell if pattern else str(whole_number(cell)) for cell in values.values()]


@dataclass(frozen=True)
class Table:
    """The rows that name an image."""

    source: Path
    file_column: int
    files: list[int]  # the image of each row
    rows: list[Row]
    headings: list[str]
    strays: list[str]  # what later rows have in place of an image

    @property
    def lines(self) -> list[int]:
        return [line for line, _ in self.rows]

    @property
    def width(self) -> int:
        return max(len(cells) for _, cells in self.rows)

    def column(self, at: int) -> list[str]:
        return [_class_part(cells[at]) if at < len(cells) else "" for _, cells in self.rows]

    def heading(self, at: int) -> str:
        return self.headings[at] if at < len(self.headings) else ""


def match_table(lines: list[str], files: Sequence[str], source: Path, bare_names: bool) -> Table | None:
    """None when no row names any of `files`, which may be paths. With `bare_names` a row needs no second cell.

    The delimiter and the column are the ones that match the files, so headings do not matter.
    """
    file_in = _file_finder(files)
    best: dict[int, list[tuple[int, Row]]] = {}
    most, all_rows = 0, []
    for delimiter, least in [(delimiter, 2) for delimiter in _DELIMITERS] + [("\n", 1)] * bare_names:
        rows = [row for row in _rows(lines, delimiter, source) if len(row[1]) >= least]
        for column in range(max((len(cells) for _, cells in rows[:50]), default=0)):
            # Past the first few, only a column that starts with an image: a one-hot table may have thousands.
            if column >= 8 and all(file_in(cells, column) is None or len(cells[column]) < 4 for _, cells in rows[:50]):
                continue
            matched = [(file, row) for row in rows if (file := file_in(row[1], column)) is not None]
            count = len({file for file, _ in matched})
            if count > most:
                best, most, all_rows = {}, count, rows
            if count and count == most and rows is all_rows:
                best.setdefault(column, matched)
        if most == len(files):
            break
    if not best:
        return None
    # 7.jpg names an image, where a bare 7 may be the row's number.
    best = {at: found for at, found in best.items() if whole_number(found[0][1][1][at]) is None} or best
    column, matched = next(iter(best.items()))
    if any(other != matched for other in best.values()):
        raise UserError(f"{source}: columns {_counted(best)} could each name the images. Keep only one of them.")
    found, first = {row[0] for _, row in matched}, matched[0][1]
    others = [(line, cells) for line, cells in all_rows if line not in found and any(cells[column : column + 1])]
    # Above the first image, a row without a digit or a dot in that column is no missing image.
    above = [cells for line, cells in others if line < first[0] and not re.search(r"[\d./]", cells[column])]
    headings = above[-1] if above else []
    strays = [cells[column] for _, cells in others if cells not in above and not cells[0].startswith("#")]
    return Table(source, column, [file for file, _ in matched], [row for _, row in matched], headings, strays)


def _file_finder(files: Sequence[str]) -> Callable[[list[str], int], int | None]:
    def spelled(paths: Iterable[str]) -> Names:
        return Names((name, number) for number, path in enumerate(paths) for name in (path, path.rpartition(".")[0]))

    paths = spelled(files)
    is_flat = not any("/" in file for file in files)
    names = paths if is_flat else spelled(file.rpartition("/")[2] for file in files)

    def file_in(cells: list[str], column: int) -> int | None:
        if column >= len(cells):
            return None
        parts = cells[column].replace("\\", "/").removeprefix("./").split("/")
        if is_flat or len(parts) == 1:
            return names.find(parts[-1])
        found = (paths.find("/".join(parts[start:])) for start in range(len(parts)))
        return next((file for file in found if file is not None), None)

    return file_in


def labels_in(table: Table, cells: list[str] | None, files: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Each file's label, or -1. Without `cells`, one for each row, the column is the one that matches the classes."""
    rows, column = table.rows, table.file_column
    if cells is not None:
        rows, column = [(line, ["", cell]) for line, cell in zip(table.lines, cells, strict=True)], 0
    labels = [-1] * len(files)
    for file, line, label in zip(table.files, table.lines, _labels(rows, column, classes, table.source), strict=True):
        if labels[file] not in (-1, label):
            raise UserError(f"{table.source}, line {line}: {files[file]} was given another label on an earlier line.")
        labels[file] = label
    return labels


def _labels(rows: list[Row], file_column: int, classes: Sequence[str], source: Path) -> list[int]:
    names = Names.of(classes)
    width = min(max(8, file_column + 1), max(len(cells) for _, cells in rows))
    columns = {
        column: [_class_part(cells[column]) if column < len(cells) else "" for _, cells in rows]
        for column in (*range(file_column + 1, width), *range(file_column))
    }
    columns = {column: cells for column, cells in columns.items() if any(cells)} or columns
    found = {column: [names.find(cell) for cell in cells] for column, cells in columns.items()}
    column = min(found, key=lambda column: found[column].count(None))
    cells = {line: cell for (line, _), cell in zip(rows, columns[column], strict=True)}
    if not set(cells.values()) <= set(classes):
        refuse_doubtful(cells, source)
    # Numbers count the sorted classes from 0, as in Caffe's val.txt, unless another column could be the classes.
    numbered = set(found[column]) == {None} and any(whole_number(cell) is not None for cell in cells.values())
    if numbered:
        positions: dict[int | None, int] = {number: number for number in range(len(classes))}
        found = {at: [positions.get(whole_number(cell)) for cell in columns[at]] for at in columns}
    complete = {at: tuple(labels) for at, labels in found.items() if None not in labels}
    if len(set(complete.values())) > 1:
        raise UserError(
            f"{source}: columns {_counted(complete)} could each hold the classes. Set dataset.label_column."
        )
    if column in complete:
        return [label for label in found[column] if label is not None]
    line, cell = list(cells.items())[found[column].index(None)]
    if numbered:
        number = whole_number(cell)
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
