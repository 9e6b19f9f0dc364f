"""The results so far: check.json, which is kept up to date and fit for a public bug report, and the closing tables."""

import getpass
import importlib.metadata
import itertools
import json
import logging
import os
import platform
import re
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from runner import __version__
from runner.check.session import Figures, Hardware
from runner.reporting.summary import UNFINISHED
from runner.reporting.tables import format_table
from runner.run.request import Request
from runner.utils.files import write_atomically

log = logging.getLogger(__name__)

CHECK_FILE = "check.json"
_WIDTH = 120
_LONGEST_CELL = 76
_MOST_SKIPPED_ROWS = 3
_CLEAR_GAIN = 1.1  # timings this short differ by several percent from run to run
_LEAST_GAIN_FROM_GROWTH = 1.5
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY|(^|_)(SK|AK|PASS|PAT)($|_)", re.IGNORECASE)
_SHORTEST_SECRET = 6  # shorter values are switches, such as TOKENIZERS_PARALLELISM=false
_COMMON_NAMES = ("", "root", "runner", "user", "localhost")  # they tell nothing, and messages use these words


class Report:
    def __init__(self, request: Request, names: list[str]) -> None:
        self.pending, self.status = list(names), UNFINISHED
        self.hardware: Hardware | None = None
        self.versions = {"runner": __version__, "system": platform.platform(), "python": platform.python_version()}
        for name in ("torch", "torchvision", "numpy", "torch_npu"):
            with suppress(importlib.metadata.PackageNotFoundError):
                self.versions[name] = importlib.metadata.version(name)
        self._request, self._began = request, time.monotonic()
        self._results: list[Figures] = []
        self._timings: list[Figures] = []

    def names(self, status: str) -> list[str]:
        return [result["name"] for result in self._results if result["status"] == status]

    def add(self, result: Figures) -> None:
        if result["status"] == "failed":
            result |= {key: anonymous(result[key]) for key in ("message", "traceback", "output") if key in result}
        elif "description" in result:
            self.hardware = Hardware(*(result[field] for field in Hardware._fields))
        elif "plain_step_seconds" in result:
            self._timings.append(result)
        self.pending.remove(result["name"])
        self._results.append(result | {"seconds": round(result["seconds"], 2)})
        if result["status"] != "skipped":
            done = len(self._results)
            log.info("[%d/%d] %s %s", done, done + len(self.pending), result["name"], result["status"])
        if not self.pending:
            self.status = "failed" if self.names("failed") else "completed"
        self._write()

    def skip_rest(self, reason: str, status: str) -> None:
        self._results += self._skipped(reason)
        self.pending, self.status = [], status
        self._write()

    def text(self) -> str:
        parts = [_wrapped(", ".join(f"{name}\N{NBSP}{version}" for name, version in self.versions.items()))]
        parts.append(format_table(["check", "status", "result"], self._rows()))
        parts += [speed_table(self._timings)] if self._timings else []
        in_full: dict[str, list[str]] = {}
        for result in self._results:
            if result["status"] == "failed" or len(result["message"]) > _LONGEST_CELL:
                in_full.setdefault(result["message"], []).append(result["name"])
        notes = [
            *(f"{', '.join(names)}: {message}" for message, names in in_full.items()),
            *advice(self._timings, self.hardware),
        ]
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

    def _skipped(self, reason: str) -> list[Figures]:
        return [{"name": name, "status": "skipped", "message": reason, "seconds": 0.0} for name in self.pending]

    def _write(self) -> None:
        content = {
            "status": self.status,
            "seconds": round(time.monotonic() - self._began, 1),
            "versions": self.versions,
            "device": vars(self._request.config.device),
            "seed": self._request.config.seed,
            "checks": self._results + self._skipped("not reached"),
            "advice": list(advice(self._timings, self.hardware)),
        }
        strict = json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no NaN
        write_atomically(self._request.folder / CHECK_FILE, json.dumps(strict, indent=2) + "\n")


def _wrapped(text: str) -> str:
    lines = textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return lines.replace("\N{NBSP}", " ")


def speed_table(timings: list[Figures]) -> str:
    rows = []
    for timing in timings:
        plain = timing["stages"][-1] | {"width": "full, plain script", "step_seconds": timing["plain_step_seconds"]}
        for stage in (*timing["stages"], plain):
            flops, seconds, batch_size = stage["step_flops"], stage["step_seconds"], timing["batch_size"]
            setting = timing["dtype"], timing["layout"], stage["width"], str(timing["image_size"]), str(batch_size)
            speed = f"{1000 * seconds:,.1f} ms", f"{flops / 1e9:,.2f}", f"{batch_size / seconds:,.1f}"
            rows.append([*setting, *speed])
    return format_table(["type", "layout", "ResNet-50's width", "image", "batch", "step", "GFLOPs", "images/s"], rows)


def advice(timings: list[Figures], hardware: Hardware | None) -> Iterator[str]:
    if not timings or hardware is None:
        return
    # After a restart, or when memory has run out, sizes may differ, and such timings do not compare.
    alike = [it for it in timings if all(it[key] == timings[0][key] for key in ("batch_size", "image_size"))]
    usual_type, usual_layout = (*hardware.fast_types, "float32")[0], hardware.layouts[0]
    usual = next((it for it in alike if (it["dtype"], it["layout"]) == (usual_type, usual_layout)), None)
    best = min(alike, key=_full_seconds)
    if usual and (gain := _full_seconds(usual) / _full_seconds(best)) > _CLEAR_GAIN:
        settings = [f"amp.dtype={best['dtype']}"] * (best["dtype"] != usual_type)
        settings += [f"device.channels_last={usual_layout == 'contiguous'}".lower()] * (best["layout"] != usual_layout)
        yield f"{' '.join(settings)} is {gain:.2f} times as fast as the default, {usual_type} and {usual_layout}."
    quarter = best["stages"][0]
    if (gain := _full_seconds(best) / quarter["step_seconds"]) < _LEAST_GAIN_FROM_GROWTH:
        share = quarter["step_flops"] / best["stages"][-1]["step_flops"]
        yield (
            f"A quarter of the width has {share:.0%} of the FLOPs but takes {1 / gain:.0%} of the time, so at this "
            "batch size growth in width saves little. Try larger sparse.batch_sizes, or sparse=depth, with mode=plan."
        )
    if (loss := _full_seconds(best) / min(it["plain_step_seconds"] for it in alike)) > _CLEAR_GAIN:
        yield f"The runner's step takes {loss:.2f} times as long as the plain script's. Please report that."
    if timings[0]["image_size"] < 224:
        yield "The timed images are smaller than ImageNet's 224 pixels, which would take too long on this device."


def _full_seconds(timing: Figures) -> float:
    return timing["stages"][-1]["step_seconds"]


def anonymous(text: str) -> str:
    """Without secrets, the names of the user and the host, and their folders."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    text = re.sub(r"(?<=://)[^/\s]+@", "<secret>@", text)
    code = (*sys.path, "", sys.prefix, str(Path(__file__).parents[2]))
    places = {str(Path(entry).absolute()): "..." for entry in code} | {tempfile.gettempdir(): "<tmp>"}
    names = dict.fromkeys((platform.node(), platform.node().partition(".")[0]), "<host>")
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have neither
        places[str(Path.home())] = "~"
        names[getpass.getuser()] = "<user>"
    for place in sorted(places, key=len, reverse=True):
        if Path(place).name and not place.startswith("/usr"):  # the system's own, which cures refer to
            text = re.sub(rf"(?<![\w.~>]){re.escape(place)}(?![\w-])", places[place], text)
    for name, stand_in in names.items():
        if name not in _COMMON_NAMES:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text
