"""MNIST's IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from runner.errors import UserError

MAX_BYTES = 2**31
_UNSIGNED_BYTE = 0x08
_CHUNK = 2**24


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of bytes, from a file that is gzipped or not, whatever its name says."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            shape = _shape(file.read(4 + 4 * dimensions), dimensions, path)
            size = math.prod(shape)
            # Memory follows what the file holds, not what its header claims.
            content = bytearray()
            while len(content) <= size and (chunk := file.read(min(_CHUNK, size + 1 - len(content)))):
                content += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Replace it with a complete copy.") from None
    if len(content) != size:
        found = f"is cut short at {len(content):,}" if len(content) < size else "holds more"
        raise UserError(f"{path} declares {size:,} bytes of data but {found}. Replace it with a complete copy.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def idx_bytes(array: np.ndarray) -> bytes:
    return struct.pack(f">2xBB{array.ndim}I", _UNSIGNED_BYTE, array.ndim, *array.shape) + array.tobytes()


def _shape(header: bytes, dimensions: int, path: Path) -> tuple[int, ...]:
    if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
        content = "labels" if dimensions == 1 else "images"
        raise UserError(f"{path} is not an IDX file of 8-bit {content}. Replace it with a complete copy.")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    if not 0 < math.prod(shape) <= MAX_BYTES:
        declared = " x ".join(f"{side:,}" for side in shape)
        raise UserError(f"{path} declares {declared} bytes; an IDX file must hold between 1 byte and 2 GiB.")
    return shape
