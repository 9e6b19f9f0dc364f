"""Downloading a dataset's published files, and reading archives."""

import hashlib
import http.client
import logging
import tarfile
import urllib.request
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from runner.errors import UserError, first_line
from runner.utils.files import locked, replacing

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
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


def fetch(site: str, md5_by_name: Mapping[str, str], folder: Path, allowed: bool) -> None:
    """Puts the files in `folder`. Several processes may ask at once; a file appears only whole and verified."""
    cure = f"Put {', '.join(md5_by_name)} (from {site}) in {folder}, or set dataset.root to where the data is."
    if not allowed:
        raise UserError(f"The data is missing and dataset.download is false. {cure}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".download.lock"):
            for name, md5 in md5_by_name.items():
                if not (folder / name).is_file():
                    _download(site + name, folder / name, md5)
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UserError(f"The data is missing and could not be downloaded ({reason}). {cure}") from None


def _download(url: str, path: Path, md5: str) -> None:
    log.info("Downloading %s to %s", url, path.parent)
    digest = hashlib.md5(usedforsecurity=False)
    with replacing(path) as partial:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
            while chunk := response.read(2**20):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != md5:
            raise OSError(f"{path.name} arrived with the wrong checksum")
