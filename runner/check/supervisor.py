"""Starts the worker, reads its news, and starts another when it dies or hangs."""

import json
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from runner.check.catalog import CHECKS
from runner.check.report import Report
from runner.check.worker import NEWS, STEPPED_DOWN, Order, main
from runner.run.request import Request
from runner.utils.processes import POLL_SECONDS, child_process, describe_exit
from runner.utils.signals import on_stop_signal

# Both are many times what a healthy machine needs. The first is for one part of a check, such as a run.
SILENCE_SECONDS = 180.0
TOTAL_SECONDS = 900.0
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
    output, output_read, heard_at = folder / "output", 0, time.monotonic()
    began, is_probing = heard_at, False
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    with (
        (folder / NEWS).open("w+b") as news,
        output.open("wb") as file,
        child_process(partial(main, order, folder), environment, file) as worker,
    ):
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
            time.sleep(POLL_SECONDS)
    if is_probing:  # the check that left the device in this state has its result, and the next has not begun
        return
    message = (
        f"It hung: nothing happened for {SILENCE_SECONDS:g} s." if hangs else f"The process {describe_exit(code or 0)}."
    )
    result = {"name": report.pending[0], "status": "failed", "message": message, "seconds": now - began}
    report.add(result, _tail(output, output_read, output.stat().st_size))


def _tail(output: Path, start: int, end: int) -> str:
    return "\n".join(output.read_bytes()[start:end].decode(errors="replace").splitlines()[-_OUTPUT_LINES:])
