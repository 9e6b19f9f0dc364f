"""Routes the package's messages to the console and to a run's train.log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.reporting.console import ConsoleHandler

_PACKAGE_LOG = logging.getLogger("runner")


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the checkpoint that fails."""


@contextmanager
def logging_to(folder: Path | None = None, *, quiet: bool = False) -> Iterator[None]:
    """Replaces the handlers while entered, so that uses may nest. A `quiet` rank shows and writes nothing."""
    handlers: list[logging.Handler] = [logging.NullHandler() if quiet else ConsoleHandler()]
    if folder is not None and not quiet:
        handlers.append(_LogFile(folder / "train.log", encoding="utf-8", errors="backslashreplace", delay=True))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    previous = _PACKAGE_LOG.handlers, _PACKAGE_LOG.level, _PACKAGE_LOG.propagate
    _PACKAGE_LOG.handlers, _PACKAGE_LOG.propagate = handlers, False
    _PACKAGE_LOG.setLevel(logging.INFO)
    try:
        yield
    finally:
        _PACKAGE_LOG.handlers, level, _PACKAGE_LOG.propagate = previous
        _PACKAGE_LOG.setLevel(level)
        for handler in handlers:
            with suppress(OSError):
                handler.close()


def append_to_log(folder: Path, text: str) -> None:
    """For what the console shows by another route."""
    with suppress(OSError), (folder / "train.log").open("a", encoding="utf-8", errors="backslashreplace") as file:
        print(text, file=file)
