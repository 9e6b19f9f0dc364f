"""Small files inside a tar archive, read without unpacking anything to disk."""

import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from runner.errors import UserError, first_line

MAX_MEMBER_BYTES = 2**28


def read_members(archive: Path, names: Collection[str]) -> dict[str, bytes]:
    """The content of those of `names` that the archive holds, in whichever of its folders."""
    found = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := tar.extractfile(member)):
                    if member.size > MAX_MEMBER_BYTES:
                        raise tarfile.TarError(f"{name} is larger than 256 MiB")
                    found[name] = file.read()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        reason = first_line(error)
        raise UserError(f"Cannot read {archive}: {reason}. Replace it with a complete copy.") from None
    return found
