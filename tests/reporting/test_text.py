import json
import logging
import subprocess
import sys

import pytest

from runner.reporting.console import ConsoleHandler
from runner.reporting.summary import new_summary, read_summary, write_summary
from runner.reporting.tables import format_table
from runner.utils import units


def test_figures_go_right_text_goes_left_and_control_characters_are_spelled_out():
    rows = [["a\x1b[2J", "9.50 +- 0.10"], ["模型", "100.00"], ["b", "-"]]
    assert format_table(["name", "acc"], rows).splitlines() == [
        "name               acc",
        "--------  ------------",
        r"a\x1b[2J  9.50 +- 0.10",
        "模型            100.00",
        "b                    -",
    ]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.424, "0.42s"), (12.34, "12.3s"), (59.97, "1m00s"), (245, "4m05s"), (12000, "3h20m"), (187200, "2d04h")],
)
def test_durations(seconds, text):
    assert units.duration(seconds) == text


@pytest.mark.parametrize(("value", "text"), [(0, "0"), (999, "999"), (999_900, "1M"), (25_557_032, "25.6M")])
def test_prefixes(value, text):
    assert units.si(value) == text


def test_the_summary_is_strict_json(tmp_path):
    stage = {"name": "dense", "val_acc1": float("nan")}
    write_summary(tmp_path, new_summary("failed", val_loss=float("inf"), val_acc1=12.5, stages=[stage]))
    content = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (content["val_loss"], content["val_acc1"], content["stages"][0]["val_acc1"]) == (None, 12.5, None)
    assert read_summary(tmp_path) == content
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]


@pytest.mark.parametrize("content", [None, '{"status": "comp', "[]"])
def test_a_missing_or_damaged_summary_is_none(tmp_path, content):
    if content is not None:
        (tmp_path / "summary.json").write_text(content)
    assert read_summary(tmp_path) is None


def test_warnings_go_to_stderr(capsys):
    handler = ConsoleHandler()
    handler.handle(logging.makeLogRecord({"msg": "notice", "levelno": logging.INFO}))
    handler.handle(logging.makeLogRecord({"msg": "trouble", "levelno": logging.WARNING}))
    assert capsys.readouterr() == ("notice\n", "trouble\n")


def test_what_the_command_line_loads_first_is_light():
    code = (
        "import sys, runner.report, runner.reporting.console, runner.sweeps.job, runner.sweeps.sweep;"
        "print(sorted({'torch', 'matplotlib', 'tensorboard'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
