"""Downloading a dataset's published files, and reading archives."""

import atexit
import hashlib
import http.client
import logging
import shutil
import stat
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, cast

from runner.data.cache import UNWRITABLE, cache_path, digest, stamp
from runner.errors import UserError, first_line
from runner.utils.files import locked, replacing

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_MAX_UNPACKED_BYTES, _MAX_UNPACKED_FILES = 2**40, 20_000_000
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip")
_LATIN = ("windows-1250", "windows-1252", "windows-1254", "windows-1257", "windows-1258")
_LINK = "{} has the link {}, which cannot be followed to a file. Pack it again with tar -h, or with zip without -y."


def stem_of(name: str) -> str:
    return next((name[: -len(suffix)] for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix)), name)


def unpacked(archive: Path) -> Path:
    """A folder in the cache with the archive's files. It is made once, and again if the archive changes."""
    home = cache_path("unpacked", archive)
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        home.with_suffix(".lock").touch()
    except OSError as error:
        log.warning(UNWRITABLE, error)
        home = Path(tempfile.mkdtemp(prefix="runner-")) / "unpacked"
        atexit.register(shutil.rmtree, home.parent, ignore_errors=True)
    current, unfinished = home / digest([stamp(archive)])[:8], home / "unfinished"
    with locked(home.with_suffix(".lock")):
        if not current.is_dir():
            log.info("Unpacking %s into %s; later starts reuse it.", archive, current)
            shutil.rmtree(home, ignore_errors=True)
            try:
                _unpack(archive, unfinished / (stem_of(archive.name) or "data"))
                unfinished.rename(current)
            except (UserError, MemoryError):
                raise
            except Exception as error:  # each kind of compression has errors of its own
                cure = "Replace it with a complete copy, or unpack it yourself"
                raise UserError(f"Cannot read {archive}: {first_line(error)}. {cure}.") from None
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return next(current.iterdir())


def _unpack(archive: Path, folder: Path) -> None:
    """Writes plain files only, and so no link that a later name could lead through."""
    folder.mkdir(parents=True)
    room, total = shutil.disk_usage(folder).free, 0
    for count, (name, size, open_member) in enumerate(_members(archive), start=1):
        path = PureWindowsPath(name.lstrip("/"))  # which knows both separators
        if path.anchor or ".." in path.parts:
            raise UserError(f"{archive} has a file that lies outside it, {name}. Pack the folder again from above it.")
        if (total := total + size) > _MAX_UNPACKED_BYTES or count > _MAX_UNPACKED_FILES:
            raise UserError(f"{archive} holds more than 1 TiB or 20 million files. Unpack it, and name the folder.")
        if total > room:
            raise UserError(f"There is no room to unpack {archive} in {folder}. Set RUNNER_CACHE_DIR to a larger disk.")
        (target := folder.joinpath(*path.parts)).parent.mkdir(parents=True, exist_ok=True)
        with open_member() as member, target.open("wb") as file:
            shutil.copyfileobj(member, file)


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes]]]]:
    """Each file's name, its size and a way to open it. A link inside a tar gives the file that it points to."""
    if archive.suffix.lower() == ".zip":
        from chardetng_py import detect

        with zipfile.ZipFile(archive) as packed:
            # Names without the flag for UTF-8 are in the encoding of the computer that packed them.
            names = b"\n".join(it.orig_filename.encode("cp437") for it in packed.infolist() if not it.flag_bits & 0x800)
        # The detector does not know the Latin code page of DOS, which zips use, and takes it for one of Windows'.
        encoding = "cp850" if (detected := detect(names, allow_utf8=True)) in _LATIN else detected
        if encoding.lower() != "utf-8":
            log.warning("Reading the names in %s as %s. If they look wrong, unpack it yourself.", archive, encoding)
        with zipfile.ZipFile(archive, metadata_encoding=encoding) as packed:
            for entry in packed.infolist():
                if stat.S_ISLNK(entry.external_attr >> 16):
                    raise UserError(_LINK.format(archive, entry.filename))
                if not entry.filename.endswith(("/", "\\")):
                    yield entry.filename, entry.file_size, partial(packed.open, entry)
        return
    with tarfile.open(archive, encoding="utf-8") as tar:
        for member in tar:
            try:
                file = tar.extractfile(member)
            except (KeyError, RecursionError):  # a link to nothing, or a circle of links
                file = None
            if file:
                yield member.name, file.raw.size, lambda file=file: file  # type: ignore[attr-defined,misc]
            elif member.issym() or member.islnk():
                raise UserError(_LINK.format(archive, member.name))
        # tarfile takes a damaged header for the end. Reading on shows that, and checks the compression's checksum.
        stream = cast(IO[bytes], tar.fileobj)
        stream.seek(max(stream.tell(), tar.offset))
        if stream.read(2**24).strip(b"\0"):
            raise ValueError(f"it breaks off at byte {tar.offset:,}")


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
    hashed = hashlib.md5(usedforsecurity=False)
    with replacing(path) as unfinished:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, unfinished.open("wb") as file:
            while chunk := response.read(2**20):
                hashed.update(chunk)
                file.write(chunk)
        if hashed.hexdigest() != md5:
            raise OSError(f"{path.name} arrived with the wrong checksum")
