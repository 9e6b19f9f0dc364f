"""What each `mode=` does. A mode is a function of one rank's `Run`."""

import gc
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from runner.hardware.launch import run_on_ranks
from runner.run.request import Request

_MODES = {
    "train": "runner.modes.train:train",
    "eval": "runner.modes.evaluate:evaluate",
    "plan": "runner.modes.plan:plan",
    "predict": "runner.modes.predict:predict",
    "export": "runner.modes.export:export",
}


def run_mode(request: Request) -> dict[str, Any]:
    """Runs the request's mode on each of its ranks, and returns the summary."""
    return run_on_ranks(partial(_on_rank, request), request.config.devices)


def _on_rank(request: Request) -> dict[str, Any]:
    # Imported late, so that a wrong config is refused without waiting for torch.
    with _importing_torch():
        from runner.run.rank import run_rank

        mode = pkgutil.resolve_name(_MODES[request.config.mode])
    return run_rank(request, mode)


@contextmanager
def _importing_torch() -> Iterator[None]:
    """Its million objects live for good, so the collector is kept from walking them, now and in every later pass."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
