"""Just enough of MATLAB's level 5 format to read the ImageNet devkit's meta.mat.

scipy.io.loadmat trusts the file: a few damaged bytes can make it crash the process or ask for gigabytes.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from runner.errors import UserError

_HEADER_BYTES = 128
_MAX_BYTES = 2**26
_MATRIX, _COMPRESSED = 14, 15
_NUMBERS = {1: "b", 2: "B", 3: "h", 4: "H", 5: "i", 6: "I", 7: "f", 9: "d", 12: "q", 13: "Q"}

Element = tuple[int, bytes]  # type and content


def read_synsets(content: bytes, source: Path) -> dict[int, str]:
    """The WordNet id for each of the devkit's class numbers."""
    try:
        if content[_HEADER_BYTES - 2 : _HEADER_BYTES] != b"IM":
            raise ValueError
        for kind, data in _elements(content[_HEADER_BYTES:]):
            if kind == _COMPRESSED:
                kind, data = next(_elements(zlib.decompressobj().decompress(data, _MAX_BYTES)))
            parts = list(_elements(data)) if kind == _MATRIX else []
            if parts and parts[2][1] == b"synsets":
                return _synsets(parts[3:])
    except (ValueError, LookupError, OverflowError, StopIteration, struct.error, zlib.error):
        pass
    raise UserError(
        f"{source} is damaged or is not the ILSVRC-2012 devkit's meta.mat. Replace it with a complete copy."
    )


def _synsets(parts: list[Element]) -> dict[int, str]:
    (_, length), (_, names), *values = parts
    (step,) = struct.unpack("<i", length)
    fields = [names[start : start + step].split(b"\0")[0] for start in range(0, len(names), step)]
    numbers, wnids = (values[fields.index(field) :: len(fields)] for field in (b"ILSVRC2012_ID", b"WNID"))
    synsets = {}
    for (_, number), (_, wnid) in zip(numbers, wnids, strict=True):
        kind, data = list(_elements(number))[3]
        # The id is ASCII, in one byte a letter or two.
        text = list(_elements(wnid))[3][1].replace(b"\0", b"").decode("ascii")
        synsets[int(struct.unpack(f"<{_NUMBERS[kind]}", data)[0])] = text
    return synsets


def _elements(content: bytes) -> Iterator[Element]:
    at = 0
    while at < len(content):
        kind, size = struct.unpack_from("<II", content, at)
        if kind >> 16:  # up to four bytes share the tag's eight
            yield kind & 0xFFFF, content[at + 4 : at + 4 + (kind >> 16)]
            at += 8
            continue
        if at + 8 + size > len(content):
            raise ValueError
        yield kind, content[at + 8 : at + 8 + size]
        at += 8 + size + (0 if kind == _COMPRESSED else -size % 8)
