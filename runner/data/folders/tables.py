"""Label files, however an editor or a spreadsheet saved them: their text, their rows and the images that those name."""

import csv
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.errors import UserError, suggest

log = logging.getLogger(__name__)

WNID = re.compile(r"n\d{8}", re.IGNORECASE | re.ASCII)
CLASS_HEADING = re.compile(r"(label|class|category|target|species|breed|diagnosis)(e?s)?([ _]?(name|id))?")
_MAX_BYTES = 2**28
_DELIMITERS = (",", ";", "\t", "|", " ")
_NO_DELIMITER = "\x1f"  # for a list with a name on each line
_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,]0+)?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?e\+\d\d", re.IGNORECASE | re.ASCII)  # as numpy.savetxt writes
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' ]\d{3})+", re.ASCII)
_OPEN_QUOTE = re.compile(r'(^|[,;\t|]) *"[^"]*$')

Rows = dict[int, list[str]]  # the cells of each, by the line on which it starts


class Names:
    """Finds a name as written or, where that is unambiguous, despite letter case, Unicode form or leading zeros."""

    def __init__(self, numbered: Iterable[tuple[int, str]]) -> None:
        self._exact: dict[str, int | None] = {}
        self._folded: dict[str, int | None] = {}
        for number, name in numbered:
            for table, key in ((self._exact, unicodedata.normalize("NFC", name)), (self._folded, fold(name))):
                table[key] = number if table.get(key, number) == number else None

    def find(self, name: str) -> int | None:
        name = unicodedata.normalize("NFC", name)
        return self._exact[name] if name in self._exact else self._folded.get(fold(name))


def fold(name: str) -> str:
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")  # a file's, in an ASCII locale
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return name if (number := whole_number(name)) is None else str(number)


def whole_number(cell: str) -> int | None:
    cell = unicodedata.normalize("NFKC", cell)  # full-width digits, and each kind of space
    if whole := _WHOLE.fullmatch(cell):
        return int(whole[1])
    if _SCIENTIFIC.fullmatch(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return int(value)
    return int(re.sub(r"\D", "", cell)) if _GROUPED.fullmatch(cell) and len(cell) < 24 else None


def spelling(number: str) -> str:
    """Without what a spreadsheet adds, as in 2.0. Leading zeros are the user's own, and stay."""
    return number if number.isascii() and number.isdigit() else str(whole_number(number))


def sort_classes(names: Collection[str]) -> tuple[str, ...]:
    are_numbers = all(re.fullmatch(r"[0-9]+", name) for name in names)
    return tuple(sorted(names, key=lambda name: (int(name) if are_numbers else 0, name)))


def unknown_class(name: str, classes: Sequence[str], where: object) -> UserError:
    hint = "" if WNID.fullmatch(name) else suggest(name[:80], classes)
    return UserError(f"{where}: {name[:80]!r} is not one of the {len(classes):,} training classes. {hint}".rstrip())


def refuse_doubtful(cells: dict[int, str], source: Path) -> None:
    """`2.000` is 2 in a column that has three decimals throughout. In any other it may be two thousand."""
    if not all(cell.endswith((".000", ",000")) for cell in cells.values()):
        for line, cell in cells.items():
            if few := re.fullmatch(r"([1-9]\d{0,2})[.,]000", unicodedata.normalize("NFKC", cell)):
                raise UserError(f"{source}, line {line}: {cell} could be {few[1]} or {few[1]}000. Write one of those.")


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is larger than 256 MiB, which is too large for a label file.")
    return path.read_bytes()


def read_lines(source: Path, content: bytes | None = None, reader_version: int = 2) -> list[str]:
    """Given its `content`, `source` is only the file's name."""
    content = read_bytes(source) if content is None else content
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{source} is a workbook or an archive, not text. Save or unpack it as CSV.")
    encoding: str = json.detect_encoding(content)  # which a byte-order mark declares
    if encoding == "utf-8" and not content.isascii():
        from chardetng_py import detect

        encoding = detect(content, allow_utf8=True)
        if reader_version == 1 and encoding.lower() != "utf-8":
            encoding = "cp1252"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        raise UserError(f"{source} is not text in {encoding} throughout. Save it as CSV in UTF-8.") from None
    if not encoding.lower().startswith("utf") and source.is_file():
        log.info("Reading %s as %s. If its names look wrong, save it in UTF-8.", source, encoding)
    lines = re.split(r"\r*\n|\r", re.sub("[\ufeff\u200b\0\x1a]", "", text))
    if reader_version == 1:  # a quoted cell ends with its line
        return [line + '"' if line.count('"') % 2 and _OPEN_QUOTE.search(line) else line for line in lines]
    return lines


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


@dataclass
class Table:
    """The rows that name an image."""

    source: Path
    file_column: int
    files: list[int]  # the image of each row
    rows: Rows
    headings: list[str]
    strays: list[str]  # what other rows have in place of an image
    notices: list[str] = field(default_factory=list)  # for the user, on how it was read

    def columns(self) -> dict[int, list[str]]:
        """The other columns, if they are not empty."""
        width = max(map(len, self.rows.values()))
        columns = {at: [_cell(cells, at) for cells in self.rows.values()] for at in range(width)}
        return {at: cells for at, cells in columns.items() if at != self.file_column and any(cells)}

    def heading(self, at: int) -> str:
        return _cell(self.headings, at)


def match_table(lines: list[str], files: Sequence[str], source: Path, bare_names: bool) -> Table | None:
    """None when no row names any of `files`, which may be paths. With `bare_names` a row needs no second cell.

    The delimiter and the column are the ones that match the files, so a table needs no headings.
    """
    find_file, tables, most = _file_finder(files), [], 0
    for delimiter in _DELIMITERS + (_NO_DELIMITER,) * bare_names:
        rows = _rows(lines, delimiter, source)
        first_rows, found = list(rows.values())[:50], list[Table]()
        for at in range(max(map(len, first_rows), default=0)):
            # Past the first few, only a column that starts with an image: a one-hot table may have thousands.
            if at < 8 or any(len(cell := _cell(row, at)) > 3 and find_file(cell) is not None for row in first_rows):
                found += filter(None, [_matched(rows, at, find_file, source)])
        if (count := max((len(set(table.files)) for table in found), default=0)) > most:
            tables, most = [table for table in found if 2 * len(set(table.files)) >= count], count
        if most == len(files):
            break
    if not tables:
        return None
    table = max(tables, key=_likelihood)
    rivals = [other for other in tables if _likelihood(other) == _likelihood(table)]
    if any(other.files != table.files for other in rivals):
        columns = " and ".join(str(other.file_column + 1) for other in rivals)
        raise UserError(f"{source}: columns {columns} could each name the images. Keep only one of them.")
    return table


def _rows(lines: list[str], delimiter: str, source: Path) -> Rows:
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for cells in reader:
            if any(cells := list(map(_bare, cells))) and (len(cells) > 1 or delimiter == _NO_DELIMITER):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{source}, line {line}: {error}. Is a quote there never closed?") from None
    # CSV lets a quoted cell hold line breaks. Whole rows in one are what a stray quote leaves.
    for line, cells in rows.items():
        inner = (part for cell in cells if "\n" in cell for part in cell.split("\n")[1:])
        if any(re.search(r"\w\.(jpe?g|png)\b", part, re.IGNORECASE) and delimiter in part for part in inner):
            raise UserError(f"{source}, line {line}: a quote that opens here takes in later rows. Close or remove it.")
    return rows


def _bare(cell: str) -> str:
    cell = cell.strip()
    if cell.startswith('="') and cell.endswith('"'):  # a spreadsheet's way to keep text as text
        return cell[2:-1]
    if WNID.match(cell) and cell[9:10].isspace():  # Kaggle's PredictionString is the class and then its boxes
        return cell[:9]
    return cell[1:].removesuffix("'") if cell.startswith("'") else cell


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if 0 <= at < len(cells) else ""


def _matched(rows: Rows, at: int, find_file: Callable[[str], int | None], source: Path) -> Table | None:
    """The table, if column `at` is taken to name the images."""
    files = {line: file for line, cells in rows.items() if (file := find_file(_cell(cells, at))) is not None}
    if not files:
        return None
    first, others = next(iter(files)), {line: cells for line, cells in rows.items() if line not in files}
    # Above the first image, a row without a digit or a dot in that column is no missing image.
    above = [
        cells
        for line, cells in others.items()
        if line < first and not re.match(r"(?!Unnamed: ).*[\d./]", _cell(cells, at))
    ]
    headings = next((cells for cells in reversed(above) if sum(map(bool, cells)) > 1 or _cell(cells, at)), [])
    strays = [_cell(cells, at) for cells in others.values() if cells not in above and not cells[0].startswith("#")]
    matched = {line: rows[line] for line in files}
    return Table(source, at, list(files.values()), matched, headings, [*filter(None, strays)])


def _likelihood(table: Table) -> tuple[int, ...]:
    """That this column names the images. 7.jpg does, where a bare 7 may be the row's number or its class."""
    cell, heading = next(iter(table.rows.values()))[table.file_column], fold(table.heading(table.file_column))
    is_index = re.fullmatch(r"|unnamed: \d+|index|row|no\.?|#", heading) is not None
    is_class = CLASS_HEADING.fullmatch(heading) is not None
    is_image = re.search("image|img|file|photo|path", heading) is not None
    return whole_number(cell) is None, not is_class, not is_index, is_image, len(set(table.files))


def _file_finder(files: Sequence[str]) -> Callable[[str], int | None]:
    def spelled(paths: Iterable[str]) -> Names:
        return Names((number, name) for number, path in enumerate(paths) for name in (path, path.rpartition(".")[0]))

    paths = spelled(files)
    is_flat = not any("/" in file for file in files)
    names = paths if is_flat else spelled(file.rpartition("/")[2] for file in files)

    def find_file(cell: str) -> int | None:
        parts = cell.replace("\\", "/").removeprefix("./").split("/")
        if is_flat or len(parts) == 1:
            return names.find(parts[-1])
        found = (paths.find("/".join(parts[start:])) for start in range(len(parts)))
        return next((file for file in found if file is not None), None)

    return find_file
