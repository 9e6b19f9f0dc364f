"""`mode=check`: whether this machine's device trains correctly, and how fast.

This process never imports torch. The checks run in a worker, which is started again if one of them brings it down.
"""

import faulthandler
import gc
import json
import logging
import os
import pkgutil
import tempfile
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from runner.check.catalog import CHECKS, Check, chosen_checks
from runner.check.report import Report
from runner.check.session import CheckError, Figures, Session
from runner.config.overrides import key_of
from runner.errors import UserError
from runner.hardware.startup import prepare_process, under_torchrun
from runner.reporting.summary import new_summary, write_summary
from runner.run.logs import logging_to
from runner.run.request import Request
from runner.utils.processes import POLL_SECONDS, child_process, describe_exit
from runner.utils.signals import on_stop_signal

log = logging.getLogger(__name__)

# Both are many times what a healthy machine needs. The first is for one part of a check, such as a run.
SILENCE_SECONDS = 180.0
TOTAL_SECONDS = 900.0
_HEEDED = ("mode", "device", "devices", "check", "seed", "config_dir", "hydra")
_MESSAGES, _OUTPUT = "messages", "output"  # the worker's files: lines of JSON, and what its present check has printed
_OUTPUT_LINES = 60


def run_check(request: Request) -> dict[str, Any]:
    """Returns summary.json's content. If a check failed, raises UserError once everything is written."""
    if under_torchrun() and os.environ["WORLD_SIZE"] != "1":
        raise UserError("mode=check starts its own ranks. Run it as one process, without torchrun or several tasks.")
    report = Report(request, chosen_checks(request.config.check.only))
    stop, deadline = threading.Event(), time.monotonic() + TOTAL_SECONDS
    with logging_to(request.folder), on_stop_signal(lambda *_: stop.set()):
        if unused := [key for key in map(key_of, request.overrides) if key.partition(".")[0] not in _HEEDED]:
            log.warning("mode=check chooses its own models and settings, so it does not use %s.", ", ".join(unused))
        while report.pending:
            if stop.is_set():
                report.skip_rest("interrupted before it ended", "interrupted")
            elif "device" in report.names("failed"):
                report.skip_rest("needs a working device", "failed")
            elif time.monotonic() > deadline:
                report.skip_rest(f"the {TOTAL_SECONDS / 60:g} minutes were over; run it with check.only=NAME", "failed")
            else:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    _supervise(request, report, Path(folder), stop, deadline)
        log.info("\n%s", report.text())
    failed = ", ".join(report.names("failed"))
    error = f"These checks failed: {failed}." if failed else None
    if not error and report.status == "failed":
        error = "The time ran out before every check had run. Run the rest with check.only=NAME."
    kind = report.hardware.kind if report.hardware else None
    summary = new_summary(report.status, mode="check", error=error, device=kind, versions=report.versions)
    write_summary(request.folder, summary)
    if report.status == "failed":
        raise UserError(error)
    return summary


def _supervise(request: Request, report: Report, folder: Path, stop: threading.Event, deadline: float) -> None:
    """Follows one worker to its end. If it dies or hangs in a check, that check has failed."""
    checks = {name: CHECKS[name] for name in report.pending}
    work = partial(_work, checks, Session(request.values, folder, report.hardware), folder, SILENCE_SECONDS)
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    running: str | None = report.pending[0]
    began = heard_at = time.monotonic()
    with (
        (folder / _MESSAGES).open("w+b") as messages,
        (folder / _OUTPUT).open("ab") as output,
        child_process(work, environment, output) as worker,
    ):
        while True:
            code = worker.poll()  # before the messages are read, so that none of a dead worker's is missed
            while (line := messages.readline()).endswith(b"\n"):
                heard_at, message = time.monotonic(), json.loads(line)
                report.versions |= message.get("versions", {})
                running = message.get("running", running)
                if "result" in message:
                    report.add(message["result"])
                    began, running = heard_at, None
            messages.seek(-len(line), os.SEEK_CUR)
            now = time.monotonic()
            if stop.is_set() or now > deadline or not report.pending:
                return
            if code is not None or now - heard_at > SILENCE_SECONDS:
                break
            time.sleep(POLL_SECONDS)
    if running:
        hung = f"It hung: nothing happened for {SILENCE_SECONDS:g} s."
        cause = hung if code is None else f"The process {describe_exit(code)}."
        report.add({"name": running, "status": "failed", "message": cause, "seconds": now - began} | _output(folder))


def _work(checks: dict[str, Check], session: Session, folder: Path, silence_seconds: float) -> NoReturn:
    """The worker's life. It ends early where the remaining checks need a new process."""

    def send(**message: Any) -> None:
        faulthandler.dump_traceback_later(0.9 * silence_seconds)  # shows where it hangs, before it is killed
        with (folder / _MESSAGES).open("a", encoding="utf-8") as file:
            print(json.dumps(message), file=file)

    faulthandler.enable(all_threads=False)
    session.send = send
    prepare_process([session.asked["device"].get("kind"), "cpu"])
    for number, (name, check) in enumerate(checks.items()):
        # A card in exclusive mode serves one process at a time, and this one holds it by now.
        if name == "ranks" and number and session.hardware.cards > 1:
            break
        os.truncate(folder / _OUTPUT, 0)
        send(running=name)
        result = run_one(session, name, check)
        has_failed = result["status"] == "failed"
        send(result=result | _output(folder) if has_failed else result)
        # After some errors a card refuses all further work from the same process.
        if has_failed and name != "versions" and (name == "device" or not _still_works(session)):
            break
    os._exit(0)  # a broken back end may hang in an orderly exit


def run_one(session: Session, name: str, check: Check) -> Figures:
    start = time.perf_counter()
    try:
        message, figures = pkgutil.resolve_name(check.function)(session, *check.arguments)
        status = "passed"
    except CheckError as error:
        status, message, figures = error.status, str(error), error.figures
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        message = cause if isinstance(error, UserError) else f"{type(error).__name__}: {cause}"
        status, figures = "failed", {"traceback": traceback.format_exc()}
    gc.collect()  # an error's frames may hold a model on the card
    gc.freeze()  # or each later collection would walk all of torch
    return {"name": name, "status": status, "message": message, "seconds": time.perf_counter() - start, **figures}


def _still_works(session: Session) -> bool:
    return run_one(session, "device", CHECKS["device"])["status"] == "passed"


def _output(folder: Path) -> Figures:
    lines = (folder / _OUTPUT).read_text(errors="replace").splitlines()
    return {"output": "\n".join(lines[-_OUTPUT_LINES:])}
