"""Arrays that are slow to work out from a dataset, kept outside it."""

import hashlib
import logging
import os
import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from runner.utils.files import locked, replacing

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
_FORMAT = 2


def cache_folder() -> Path:
    if folder := os.environ.get("RUNNER_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runner"


def cached(purpose: str, source: Path, is_fresh: Callable[[Arrays], bool], build: Callable[[], Arrays]) -> Arrays:
    """One entry for each purpose and source. Of several processes that find it stale, one builds it."""
    key = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    path = cache_folder() / f"{purpose}-{key}-v{_FORMAT}.safetensors"
    if (arrays := _load(path)) is not None and is_fresh(arrays):
        return arrays
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_suffix(".lock")))
        except (OSError, NotImplementedError) as error:
            _warn(error)
            return build()
        if (arrays := _load(path)) is not None and is_fresh(arrays):
            return arrays
        arrays = build()
        try:
            with replacing(path) as partial:
                save_file(arrays, partial)
        except (OSError, SafetensorError) as error:
            _warn(error)
        return arrays


def cached_from_files(purpose: str, source: Path, files: Iterable[str], build: Callable[[], Arrays]) -> Arrays:
    """An entry that stands until one of `files` changes, or the list of them does."""
    digest, prefix = hashlib.sha256(), os.fsencode(source)
    for file in files:
        digest.update(os.fsencode(file).removeprefix(prefix) + struct.pack("3q", *stamp(file)))
    return cached_version(purpose, source, digest.digest(), build)


def cached_version(purpose: str, source: Path, digest: bytes, build: Callable[[], Arrays]) -> Arrays:
    """An entry that stands while `digest` is the same."""
    version = np.frombuffer(bytearray(digest), np.uint8)
    return cached(
        purpose,
        source,
        lambda arrays: np.array_equal(arrays["version"], version),
        lambda: {**build(), "version": version},
    )


def stamp(path: str) -> tuple[int, int, int]:
    """With the change time, since tar, rsync and cp -p set the modification time back."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files takes seconds)
    except OSError:
        return -1, -1, -1
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def pack(strings: Iterable[str]) -> np.ndarray:
    return np.frombuffer(bytearray(os.fsencode("".join(f"{string}\0" for string in strings))), np.uint8)


def unpack(packed: np.ndarray) -> list[str]:
    return os.fsdecode(packed.tobytes()).split("\0")[:-1]


def _load(path: Path) -> Arrays | None:
    # Through torch, which maps the file: ranks and jobs then share one copy in memory.
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError):
        return None


def _warn(error: Exception) -> None:
    log.warning("Cannot write the data cache (%s), so starts stay slow. Set RUNNER_CACHE_DIR to another folder.", error)
