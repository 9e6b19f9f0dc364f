"""Label files, however an editor or a spreadsheet saved them."""

import codecs
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from runner.errors import UserError, suggest

MAX_BYTES = 2**28
WNID = re.compile(r"n\d{8}", re.IGNORECASE | re.ASCII)
_DELIMITERS = (",", ";", "\t", "|", " ")
_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,]00?)?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?e\+\d\d", re.IGNORECASE | re.ASCII)  # as numpy.savetxt writes
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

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
    if _SCIENTIFIC.fullmatch(name) and (number := whole_number(name)) is not None:
        return str(number)
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(name)) else name


def whole_number(cell: str) -> int | None:
    if re.fullmatch(r"\d{1,3}([,.' \u00a0\u202f]\d{3})+", cell, re.ASCII):
        cell = re.sub(r"\D", "", cell)
    if _SCIENTIFIC.fullmatch(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return int(value)
    return int(whole[1]) if (whole := _WHOLE.fullmatch(cell)) else None


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than 256 MiB, which is too large for a label file.")
    return path.read_bytes()


def lines_of(content: bytes, source: Path) -> list[str]:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{source} is a workbook or an archive, not text. Save or unpack it as CSV.")
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8")
    if encoding == "utf-8" and content.count(0) > len(content) / 4:
        encoding = "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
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
    values: list[str] = []
    for number, line in enumerate(lines, start=1):
        cell = _bare(line.strip().strip(",;|\t ").strip('"'))
        whole = whole_number(cell)
        if pattern.fullmatch(cell) if pattern else whole is not None:
            values.append(cell if pattern else str(whole))
        elif cell and values and not cell.startswith("#"):
            wanted = "a class id such as n01440764" if pattern else "a whole number"
            raise UserError(f"{source}, line {number}: expected {wanted} alone on the line, not {cell[:40]!r}.")
    return values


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
    complete = {
        column: [label for label in labels if label is not None]
        for column, labels in found.items()
        if None not in labels
    }
    if len({tuple(labels) for labels in complete.values()}) > 1:
        raise UserError(f"{source}: columns {_counted(complete)} could each hold the classes. Keep only one of them.")
    if complete:
        return next(iter(complete.values()))

    hits = Counter({column: len(rows) - labels.count(None) for column, labels in found.items()})
    column, count = hits.most_common(1)[0]
    numeric = {column: [whole_number(cell) for cell in cells] for column, cells in columns.items()}
    numeric = {column: numbers for column, numbers in numeric.items() if None not in numbers}
    # Numbers count the sorted classes from 0, as in Caffe's val.txt, unless another column could be the classes.
    if count == 0 and column in numeric:
        usable = {
            column: [number or 0 for number in numbers]
            for column, numbers in numeric.items()
            if all((number or 0) < len(classes) for number in numbers)
        }
        if len(usable) > 1:
            raise UserError(f"{source}: columns {_counted(usable)} could each hold the classes. Keep only one of them.")
        if column in usable:
            return usable[column]
        line, number = max(
            zip((line for line, _ in rows), columns[column], strict=True), key=lambda at: whole_number(at[1]) or 0
        )
        raise UserError(
            f"{source}, line {line}: class number {number} is out of range. Numbers count the sorted class folders "
            f"from 0 to {len(classes) - 1}; class names work too."
        )
    first = found[column].index(None)
    raise unknown_class(columns[column][first], classes, f"{source}, line {rows[first][0]}")


def _class_part(cell: str) -> str:
    """Kaggle's PredictionString is the class and then its boxes."""
    return cell[:9] if WNID.match(cell) and cell[9:10].isspace() else cell


def _counted(columns: Iterable[int]) -> str:
    return " and ".join(str(column + 1) for column in sorted(columns))


def unknown_class(name: str, classes: Sequence[str], where: object) -> UserError:
    hint = "" if WNID.fullmatch(name) else suggest(name[:80], classes)
    return UserError(f"{where}: {name[:80]!r} is not one of the {len(classes):,} training classes. {hint}".rstrip())
