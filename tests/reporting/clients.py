"""A client that records its calls and misbehaves on request, and an environment that keeps the real ones local."""

import json
import os
import random
import signal
import socket
import sys
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


class FakeClient:
    """`faults` has, for a call's name, what it does instead on its first uses."""

    def __init__(self, path, place="here", **faults):
        self.path, self.place, self.faults = Path(path), place, faults

    def note(self, call, *entry):
        if self.faults.get(call):
            FAULTS[self.faults[call].pop(0)]()
        with self.path.open("a") as file:
            print(json.dumps([call, *entry]), file=file)

    def read(self, call=None):
        entries = map(json.loads, self.path.read_text().splitlines() if self.path.exists() else ())
        return [entry[1:] if call else entry for entry in entries if call in (None, entry[0])]

    def create(self, job):
        self.id = uuid.uuid4().hex
        self.note("create", self.id, job.name, job.sweep)
        return self.id

    def reopen(self, job, run_id, entries):
        self.id = run_id
        self.note("reopen", run_id, entries)
        return True

    def address(self):
        return self.id

    def send_config(self, config):
        self.note("config", config)

    def send_figures(self, points):
        for point in points:
            self.note("figures", self.id, point.step, point.figures)

    def send_picture(self, picture):
        self.note("picture", picture.path.name, picture.step)

    def send_summary(self, summary):
        self.note("summary", summary)

    def close(self, status):
        self.note("close", status)


def _raise():
    raise ConnectionError(f"no way to https://me:hunter2@example.invalid with {os.environ.get('WANDB_API_KEY')}")


def _meddle():
    print("noise", flush=True)
    os.write(2, b"noise")
    random.seed(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


FAULTS = {
    "raise": _raise,
    "exit": lambda: sys.exit(3),
    "crash": lambda: os._exit(7),
    "prompt": lambda: input("Paste your key: "),
    "hang": lambda: threading.Event().wait(),
    "meddle": _meddle,
}


@contextmanager
def kept_local(folder):
    """Yields the address of a closed port, which stands in for every host that a client might think of."""
    with socket.socket() as closed, mock.patch.dict(os.environ):
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            del os.environ[name]
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_BASE_URL=nowhere)
        os.environ.update(WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=nowhere)
        os.environ.update({f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")})
        os.environ.update({f"WANDB_{kind}_DIR": str(folder / "wandb_home") for kind in ("CONFIG", "CACHE", "DATA")})
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_TRACKING_URI=nowhere)
        yield nowhere
