"""Writing a file so that no reader or failure ever leaves half of it, and holding a lock."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields the place to write to, which becomes `path` if the block succeeds. `durable` also outlasts a power cut."""
    # One name for all attempts, so that the next one clears away what a killed process left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # it may be a second name of a file that must not be written through
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    """For a file that can be made again."""
    with replacing(path, durable=False) as partial:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def copy_file(source: Path, destination: Path) -> None:
    with replacing(destination) as partial:
        shutil.copyfile(source, partial)


def has_same_content(path: Path, other: Path) -> bool:
    return other.exists() and (path.samefile(other) or filecmp.cmp(path, other, shallow=False))


def share_file(source: Path, destination: Path) -> None:
    """Gives a file a second name, which takes no room. It suits files that are only ever replaced, never edited."""
    with replacing(destination) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:  # a file system without links
            shutil.copyfile(source, partial)


@contextmanager
def locked(path: Path, *, timeout: float = -1) -> Iterator[None]:
    """Raises TimeoutError if another holder keeps the lock for `timeout` seconds. The default waits for good."""
    import filelock  # it loads asyncio, which a quick refusal should not wait for

    with filelock.FileLock(path, timeout=timeout):
        yield
