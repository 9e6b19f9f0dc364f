"""What is known so far: check.json, which is kept up to date, and the tables."""

import itertools
import json
import logging
import textwrap
import time
from operator import itemgetter
from typing import Any

from runner.check.advice import advice, speed_table
from runner.check.outcome import Figures
from runner.check.privacy import anonymous
from runner.check.session import Hardware
from runner.check.versions import installed_versions
from runner.reporting.summary import UNFINISHED
from runner.reporting.tables import format_table
from runner.run.request import Request
from runner.utils.files import write_atomically

log = logging.getLogger(__name__)

CHECK_FILE = "check.json"
_WIDTH = 120
_LONGEST_CELL = 76
_MOST_SKIPPED_ROWS = 3


class Report:
    def __init__(self, request: Request, names: list[str]) -> None:
        self.pending, self.versions = list(names), installed_versions()
        self.hardware: Hardware | None = None
        self._request, self._began = request, time.monotonic()
        self._results: list[Figures] = []
        self._cut_short: str | None = None  # the status, if checks were left out that should have run

    @property
    def kind(self) -> str | None:
        return self.hardware.kind if self.hardware else None

    @property
    def status(self) -> str:
        if self.pending:
            return UNFINISHED
        return self._cut_short or ("failed" if self.names("failed") else "completed")

    def names(self, status: str) -> list[str]:
        return [result["name"] for result in self._results if result["status"] == status]

    def learn(self, versions: dict[str, str], hardware: dict[str, Any] | None) -> None:
        self.versions |= versions
        self.hardware = Hardware(**hardware) if hardware else self.hardware

    def add(self, result: Figures, output: str) -> None:
        """`output` is what the check printed, which is kept if it failed."""
        if result["status"] == "failed":
            result = _anonymous(result | {"output": output})
        self.pending.remove(result["name"])
        self._results.append(result | {"seconds": round(result["seconds"], 2)})
        if result["status"] != "skipped":
            done = len(self._results)
            log.info("[%d/%d] %s %s", done, done + len(self.pending), result["name"], result["status"])
        self._write()

    def give_up(self, reason: str, status: str) -> None:
        self._results += [_skipped(name, reason) for name in self.pending]
        self.pending, self._cut_short = [], status
        self._write()

    def text(self) -> str:
        parts = [_wrapped(", ".join(f"{name}\N{NBSP}{version}" for name, version in self.versions.items()))]
        parts.append(format_table(["check", "status", "result"], self._rows()))
        parts += [speed_table(self._timings())] if self._timings() else []
        in_full: dict[str, list[str]] = {}
        for result in self._results:
            if result["status"] == "failed" or len(result["message"]) > _LONGEST_CELL:
                in_full.setdefault(result["message"], []).append(result["name"])
        notes = [*(f"{', '.join(names)}: {message}" for message, names in in_full.items()), *self._advice()]
        parts += ["\n".join(map(_wrapped, notes))] if notes else []
        counts = ", ".join(f"{len(self.names(status))} {status}" for status in ("passed", "failed", "skipped"))
        seconds, path = time.monotonic() - self._began, self._request.folder / CHECK_FILE
        return "\n\n".join([*parts, f"{counts} in {seconds:.0f} s. For a bug report, attach {path}"])

    def _rows(self) -> list[list[str]]:
        rows = []
        for (status, message), group in itertools.groupby(self._results, itemgetter("status", "message")):
            names = [result["name"] for result in group]
            if status == "skipped" and len(names) > _MOST_SKIPPED_ROWS:
                names = [f"{names[0]} and {len(names) - 1} more"]
            cell = "see below" if status == "failed" or len(message) > _LONGEST_CELL else message
            rows += [[name, status.upper() if status == "failed" else status, cell] for name in names]
        return rows

    def _timings(self) -> list[Figures]:
        return [result for result in self._results if "plain_step_seconds" in result]

    def _advice(self) -> list[str]:
        return list(advice(self._timings(), self.hardware)) if self.hardware else []

    def _write(self) -> None:
        content = {
            "status": self.status,
            "seconds": round(time.monotonic() - self._began, 1),
            "versions": self.versions,
            "device": vars(self._request.config.device),
            "seed": self._request.config.seed,
            "checks": [*self._results, *(_skipped(name, "not reached") for name in self.pending)],
            "advice": self._advice(),
        }
        strict = json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no NaN
        write_atomically(self._request.folder / CHECK_FILE, json.dumps(strict, indent=2) + "\n")


def _skipped(name: str, reason: str) -> Figures:
    return {"name": name, "status": "skipped", "message": reason, "seconds": 0.0}


def _anonymous(result: Figures) -> Figures:
    """Only these parts hold text from outside."""
    clean = {key: anonymous(result[key]) for key in ("message", "traceback", "output") if key in result}
    if "findings" in result:
        return result | clean | {"findings": [it | {"text": anonymous(it["text"])} for it in result["findings"]]}
    return result | clean


def _wrapped(text: str) -> str:
    lines = textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return lines.replace("\N{NBSP}", " ")
