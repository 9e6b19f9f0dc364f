"""Makes a run's checkpoints appear in another folder, where a script's users look for them."""

import itertools
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NAMES = ("checkpoint.pth.tar", "model_best.pth.tar")


@contextmanager
def linked_into(place: Path, run_folder: Path) -> Iterator[None]:
    """Links each file once it exists, so that a killed run is found too. A real file in the way is renamed."""
    pending = {place / name: (run_folder / name).resolve() for name in _NAMES}
    finished = threading.Event()

    def link_those_written() -> None:
        for link, target in list(pending.items()):
            with suppress(OSError):
                if target.exists():
                    _link(link, target)
                    del pending[link]

    def watch() -> None:
        while pending and not finished.wait(1):
            link_those_written()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
        link_those_written()
        for link, target in pending.items():
            if target.exists():
                _copy(target, link)


def _link(link: Path, target: Path) -> None:
    if link.resolve() == target:
        return
    if link.is_symlink():
        link.unlink()
    elif link.exists():
        backup = next(path for count in itertools.count(1) if not (path := Path(f"{link}.{count}")).exists())
        link.rename(backup)
        print(f"The earlier {link.name} is now {backup.name}.", flush=True)
    link.symlink_to(os.path.relpath(target, link.parent.resolve()))


def _copy(target: Path, destination: Path) -> None:
    """For file systems without links."""
    try:
        with target.open("rb") as source, destination.open("xb") as file:
            shutil.copyfileobj(source, file)
    except OSError as error:
        print(f"Could not write {destination} ({error.strerror}); the file is {target}.", file=sys.stderr)
