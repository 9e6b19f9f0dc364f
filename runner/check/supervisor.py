"""Starts the worker, reads its news, and starts another when it dies or hangs."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.check.catalog import CHECKS
from runner.check.report import Report
from runner.check.worker import NEWS, ORDER, STEPPED_DOWN, Order
from runner.run.request import Request
from runner.utils.signals import on_stop_signal

# Both are many times what a healthy machine needs. The first is for one part of a check, such as a run.
SILENCE_SECONDS = 180.0
TOTAL_SECONDS = 900.0
_POLL_SECONDS = 0.1
_OUTPUT_LINES = 60


def supervise(request: Request, report: Report) -> None:
    """Gives every check of the report a result."""
    stop, deadline = threading.Event(), time.monotonic() + TOTAL_SECONDS
    with on_stop_signal(lambda *_: stop.set()), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        while report.pending:
            if stop.is_set():
                report.give_up("interrupted before it ended", status="interrupted")
            elif "device" in report.names("failed"):
                report.give_up("needs a working device", status="failed")
            elif time.monotonic() > deadline:
                report.give_up(
                    f"the {TOTAL_SECONDS / 60:g} minutes were over; run it with check.only=NAME", status="failed"
                )
            else:
                _run_worker(request, report, Path(tempfile.mkdtemp(dir=scratch)), stop, deadline)


def _run_worker(request: Request, report: Report, folder: Path, stop: threading.Event, deadline: float) -> None:
    checks = {name: CHECKS[name] for name in report.pending}
    order = Order(request.values, checks, report.hardware, SILENCE_SECONDS)
    (folder / ORDER).write_bytes(pickle.dumps(order))
    output, output_read, heard_at = folder / "output", 0, time.monotonic()
    began, is_probing = heard_at, False
    with (folder / NEWS).open("w+b") as news, _worker(folder, output) as worker:
        while True:
            code = worker.poll()  # before the news is read, so that none of a dead worker's is missed
            while (line := news.readline()).endswith(b"\n"):
                heard_at, item = time.monotonic(), json.loads(line)
                report.learn(item.get("versions", {}), item.get("hardware"))
                is_probing = item.get("is_probing", is_probing)
                if "result" in item:
                    report.add(item["result"], _tail(output, output_read, item["output_size"]))
                    began, output_read = heard_at, item["output_size"]
            news.seek(-len(line), os.SEEK_CUR)
            now = time.monotonic()
            if stop.is_set() or now > deadline or code == STEPPED_DOWN or not report.pending:
                return
            if (hangs := now - heard_at > SILENCE_SECONDS) or code is not None:
                break
            time.sleep(_POLL_SECONDS)
    if is_probing:  # the check that left the device in this state has its result, and the next has not begun
        return
    message = f"It hung: nothing happened for {SILENCE_SECONDS:g} s." if hangs else _death(code or 0)
    result = {"name": report.pending[0], "status": "failed", "message": message, "seconds": now - began}
    report.add(result, _tail(output, output_read, output.stat().st_size))


@contextmanager
def _worker(folder: Path, output: Path) -> Iterator[subprocess.Popen[bytes]]:
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    environment["PYTHONPATH"] = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    command = [sys.executable, "-P", "-u", "-c", "from runner.check.worker import main; main()", str(folder)]
    # In a session of its own, it is spared the terminal's Ctrl-C, which would look like a failed check.
    with output.open("wb") as file:
        worker = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield worker
    finally:
        worker.kill()  # its ranks and data workers follow by themselves
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot be ended
            worker.communicate(timeout=10)


def _death(code: int) -> str:
    if code >= 0:
        return f"The process exited with code {code}."
    name = signal.Signals(-code).name
    return f"The process was killed by {name}." + " That often means that memory ran out." * (name == "SIGKILL")


def _tail(output: Path, start: int, end: int) -> str:
    return "\n".join(output.read_bytes()[start:end].decode(errors="replace").splitlines()[-_OUTPUT_LINES:])
