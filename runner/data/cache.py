"""What is slow to work out from a dataset, kept outside it."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from runner.utils.files import locked, replacing

log = logging.getLogger(__name__)

Entry = dict[str, Any]  # arrays, and values that JSON can hold
_FORMAT = 3
UNWRITABLE = "Cannot write the data cache (%s), so starts stay slow. Set RUNNER_CACHE_DIR to another folder."


def cache_path(purpose: str, source: Path) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runner"
    key = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    return Path(os.environ.get("RUNNER_CACHE_DIR") or usual).expanduser() / f"{purpose}-{key}-v{_FORMAT}"


def cached(
    purpose: str, source: Path, version: object, build: Callable[[], Entry], is_fresh: Callable[[Entry], bool] = bool
) -> Entry:
    """One entry for each purpose and source, which stands while `version` is the same. One process builds it."""
    path, current = cache_path(purpose, source).with_suffix(".safetensors"), digest([version])

    def load() -> Entry | None:
        entry = _load(path)
        return entry if entry.get("version") == current and is_fresh(entry) else None

    if entry := load():
        return entry
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_suffix(".lock")))
        except (OSError, NotImplementedError) as error:
            log.warning(UNWRITABLE, error)
            return build()
        if not (entry := load()):
            _save(entry := build() | {"version": current}, path)
        return entry


def digest(values: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(repr(value).encode())
    return hashed.hexdigest()


def stamp(path: str | Path) -> tuple[int, int, int]:
    """With the change time, since tar, rsync and cp -p set the modification time back."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files takes seconds)
    except OSError:
        return -1, -1, -1
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def _save(entry: Entry, path: Path) -> None:
    arrays = {name: value for name, value in entry.items() if isinstance(value, np.ndarray)}
    others = json.dumps({name: value for name, value in entry.items() if name not in arrays})
    try:
        with replacing(path) as partial:
            save_file(arrays | {"json": np.frombuffer(others.encode(), np.uint8)}, partial)
    except (OSError, SafetensorError) as error:
        log.warning(UNWRITABLE, error)


def _load(path: Path) -> Entry:
    # Through torch, which maps the file: ranks and jobs then share one copy in memory.
    try:
        with safe_open(path, framework="pt") as file:
            arrays = {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118 (not a dict)
        return json.loads(arrays.pop("json").tobytes()) | arrays
    except (OSError, SafetensorError, ValueError):
        return {}
