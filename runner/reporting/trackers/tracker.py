"""The logger behind every tracking service. It posts to the worker process, and waits for it only at the end."""

import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from numbers import Real
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from runner.errors import require_extra
from runner.reporting.figures import Figures
from runner.reporting.logger import Logger, RunInfo
from runner.reporting.results import SWEEP_FILE
from runner.reporting.tables import printable
from runner.reporting.trackers import worker
from runner.reporting.trackers.client import Client, Job, Picture, Point
from runner.reporting.trackers.mlflow_client import MlflowClient
from runner.reporting.trackers.options import MlflowOptions, TrackerOptions, WandbOptions
from runner.reporting.trackers.redaction import redacted_config
from runner.reporting.trackers.wandb_client import WandbClient
from runner.utils.signals import on_stop_signal

log = logging.getLogger(__name__)

_SILENT_WAIT = 3.0  # seconds


def build_tracker(options: WandbOptions | MlflowOptions) -> Logger:
    """Starts nothing, so a missing extra is refused before any work."""
    require_extra(options.kind, f"logger={options.kind}")
    return Tracker(options, WandbClient(options) if isinstance(options, WandbOptions) else MlflowClient(options))


class Tracker(Logger):
    def __init__(self, options: TrackerOptions, client: Client) -> None:
        self._options, self._client = options, client
        self._process: subprocess.Popen[bytes] | None = None
        self._status = "failed"

    def start(self, run: RunInfo) -> None:
        folder, self._step = run.folder.resolve(), run.step
        job = Job(
            folder,
            launched_in=_launch_folder(),
            name=printable(self._options.run_name or folder.name),
            sweep=printable(folder.parent.name) if (folder.parent / SWEEP_FILE).is_file() else None,
            config=redacted_config(run.config),
            history=[_point(row, row["step"]) for row in run.history],
        )
        self._messages: SimpleQueue[tuple[int, str]] = SimpleQueue()
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)  # so that no call here waits
        # Not utils.processes' child, which ends with its parent: this one must live to say that the run was killed.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a client's own messages may hold a password
            start_new_session=True,  # with no terminal to prompt on, or to get Ctrl-C from
        )
        self._reader.submit(worker.receive, self._process.stdout, self._messages)
        self._post((self._options, self._client, job))

    def log(self, figures: Figures, step: int) -> None:
        self._step = step
        self._post(_point(figures, step))

    def log_picture(self, path: Path) -> None:
        self._post(Picture(path.absolute(), self._step))

    def finish(self, summary: Figures) -> None:
        self._status = summary["status"]
        texts = {name: value for name, value in summary.items() if isinstance(value, str)}
        self._post({"error": ""} | _numbers(summary) | redacted_config(texts))  # clears an earlier attempt's error

    def close(self) -> None:
        if (process := self._process) is None:
            return
        try:
            if process.poll() is None:
                self._writer.submit(_write, process.stdin, self._status)
                # Either signal ends the wait as Ctrl-C does, which still leaves a summary.
                with on_stop_signal(signal.default_int_handler):
                    self._wait(process)
            if code := process.returncode:
                log.warning("The run goes on without %s, whose process ended with code %d.", self._options.kind, code)
        finally:
            self._end(process)

    def _post(self, message: object) -> None:
        self._show_messages()
        if (process := self._process) is None:
            return
        if process.poll() is None:
            self._writer.submit(_write, process.stdin, message)
        else:
            self.close()

    def _wait(self, process: subprocess.Popen[bytes]) -> None:
        kind = self._options.kind
        seconds = self._options.timeout / (8 if self._status == "interrupted" else 1)  # a scheduler kills soon after
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(seconds, _SILENT_WAIT))
            if process.returncode is None and seconds > _SILENT_WAIT:
                self._show_messages()
                log.info("Waiting for %s, %gs at most", kind, seconds)
            process.wait(max(seconds - _SILENT_WAIT, 0))
        except subprocess.TimeoutExpired:
            log.warning(
                "Gave up on %s after %gs, so the tracked run may be incomplete. The run's folder has everything. "
                "logger.timeout sets the wait.",
                *(kind, seconds),
            )

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        self._process = None
        process.kill()
        self._writer.shutdown(cancel_futures=True)
        self._reader.shutdown()
        with suppress(OSError), process:  # closes the pipes
            process.wait()
        self._show_messages()

    def _show_messages(self) -> None:
        while not self._messages.empty():
            log.log(*self._messages.get())


def _launch_folder() -> Path:
    """Where the command was given, even with hydra.job.chdir."""
    if not HydraConfig.initialized():
        return Path.cwd()
    runtime: Any = OmegaConf.to_container(HydraConfig.get().runtime)  # unresolved: a folder's name may hold ${
    return Path(runtime["cwd"])


def _write(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe is not None
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _point(figures: Figures, step: int) -> Point:
    """A row keeps the names of metrics.csv. The others get their own, because both come at an epoch's last step."""
    prefix = "" if "epoch" in figures else "running/"
    named = {prefix + name: value for name, value in _numbers(figures).items() if name != "step"}
    return Point(named, step, time.time())


def _numbers(figures: Figures) -> dict[str, float]:
    """Infinity becomes NaN, because MLflow would chart it as 1.8e308."""
    numbers = {name: value for name, value in figures.items() if isinstance(value, Real)}
    return {
        printable(name): value if isinstance(value, int) else float(value) if math.isfinite(value) else math.nan
        for name, value in numbers.items()
    }
