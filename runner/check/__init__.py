"""`mode=check`: whether this machine's device trains correctly, and how fast.

This process never imports torch. The checks run in a worker, which is started again if one of them brings it down.
"""

import logging
import os
from typing import Any

from runner.check.catalog import chosen_checks
from runner.check.report import Report
from runner.check.supervisor import supervise
from runner.config.overrides import key_of
from runner.errors import UserError
from runner.hardware.startup import under_torchrun
from runner.reporting.summary import new_summary, write_summary
from runner.run.logs import logging_to
from runner.run.request import Request

log = logging.getLogger(__name__)

_HEEDED = ("mode", "device", "devices", "check", "seed", "config_dir", "hydra")


def run_check(request: Request) -> dict[str, Any]:
    """Returns summary.json's content. If a check failed, raises UserError once everything is written."""
    if under_torchrun() and os.environ["WORLD_SIZE"] != "1":
        raise UserError("mode=check starts its own ranks. Run it as one process, without torchrun or several tasks.")
    report = Report(request, chosen_checks(request.config.check.only))
    with logging_to(request.folder):
        if unused := [key for key in map(key_of, request.overrides) if key.partition(".")[0] not in _HEEDED]:
            log.warning("mode=check chooses its own models and settings, so it does not use %s.", ", ".join(unused))
        supervise(request, report)
        log.info("\n%s", report.text())
    failed = ", ".join(report.names("failed"))
    error = f"These checks failed: {failed}." if failed else None
    if not error and report.status == "failed":
        error = "The time ran out before every check had run. Run the rest with check.only=NAME."
    summary = new_summary(report.status, mode="check", error=error, device=report.kind, versions=report.versions)
    write_summary(request.folder, summary)
    if error and report.status == "failed":
        raise UserError(error)
    return summary
