import csv
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.cli import report
from runner.reporting.tables import as_text
from tests.reporting.samples import leave_run


@pytest.fixture
def show(tmp_path, capsys):
    def run(*folders):
        assert report.main([*map(str, folders or [tmp_path]), "--out", str(tmp_path / "report")]) == 0
        output = capsys.readouterr().out
        header, _, *rows = (re.split(r"\s{2,}", line.strip()) for line in output.split("\n\n")[0].splitlines())
        with (tmp_path / "report/results.csv").open(newline="") as file:
            return [dict(zip(header, row, strict=True)) for row in rows], list(csv.DictReader(file)), output

    return run


def test_seeds_are_averaged_and_the_best_comes_first(tmp_path, show):
    results = {"none": [(80, 10), (82, 20), (84, 30)], "width": [(85, 4), (85, 5), (88, 6)]}
    for sparse, runs in results.items():
        for seed, (accuracy, seconds) in enumerate(runs):
            overrides = ["epochs=3", f"sparse={sparse}", f"seed={seed}"]
            figures = {"val_acc1": accuracy, "train_seconds": seconds, "train_flops": 2e12, "sparsity": 0.0}
            leave_run(tmp_path / f"{sparse}{seed}", overrides, config={"seed": seed}, **figures)
    table, rows, output = show()
    same = {"seeds": "0,1,2", "FLOPs": "2T", "sparsity": "0.0%"}
    assert table == [
        {"sparse": "width", "val acc": "86.00 +- 1.73", "time": "5.0s +- 1.0s", **same},
        {"sparse": "none", "val acc": "82.00 +- 2.00", "time": "20.0s +- 10.0s", **same},
    ]
    assert "Best: python -m runner epochs=3 sparse=width\n" in output
    assert len(rows) == 6
    wanted = {"sparse": "none", "seed": "1", "epochs": "3", "summary.epochs": "0", "status": "completed"}
    assert wanted.items() < rows[1].items() and rows[1]["val_acc1"] == "82"


def test_runs_that_did_not_complete_are_listed_last_and_kept_out_of_the_mean(tmp_path, show):
    leave_run(tmp_path / "a", ["seed=0"], val_acc1=40.0, epochs=2, steps=10)
    leave_run(tmp_path / "b", ["seed=1"], status="failed", error="out of\nmemory")
    killed = leave_run(tmp_path / "c", ["seed=2"], status=None, epochs=2)
    with (killed / "metrics.csv").open("a") as file:
        file.write("3,15,1,100,0.0,0.1,2.0,2.5,9")
    leave_run(tmp_path / "d", ["seed=3"], status="interrupted", val_acc1=51.0, steps=7, epochs=3)  # since resumed
    table, rows, output = show()
    assert [(row["seeds"], row["status"], row["val acc"]) for row in table] == [
        ("0", "completed", "40.00"),
        ("3", "unfinished", "53.00"),
        ("2", "unfinished", "52.00"),
        ("1", "failed", "-"),
    ]
    assert [row["time"] for row in table[2:]] == ["3.0s", "-"]
    assert (rows[2]["epochs"], rows[2]["train_seconds"]) == ("2", "3.0")
    assert "Failed: b: out of memory" in output
    assert (tmp_path / "report/results.png").read_bytes().startswith(b"\x89PNG")


def test_the_objective_decides_the_order(tmp_path, show):
    for name, accuracy, loss in (("a", 90.0, 0.5), ("b", 80.0, 0.25)):
        leave_run(
            tmp_path / name, [f"model={name}"], config={"objective": "val_loss"}, val_acc1=accuracy, val_loss=loss
        )
    assert [(row["model"], row["val_loss"]) for row in show()[0]] == [("b", "0.2500"), ("a", "0.5000")]


def test_one_command_with_two_configs_is_not_averaged(tmp_path, show):
    for name, epochs in (("before", 5), ("after", 50)):
        leave_run(tmp_path / name, ["recipe=mine"], config={"epochs": epochs}, val_acc1=float(epochs))
    assert [(row["folder"], row["val acc"]) for row in show()[0]] == [("after", "50.00"), ("before", "5.00")]


def test_a_run_named_twice_counts_once_and_numbers_sort_as_numbers(tmp_path, show):
    for name in ("100_a", "20_a"):
        leave_run(tmp_path / "report" / name, [], val_acc1=1.0)
    assert [row["folder"] for row in show(tmp_path, tmp_path / "report/20_a")[1]] == ["20_a", "100_a"]


def test_text_stays_text_in_the_csv_the_plot_and_the_command(tmp_path, show):
    overrides = ['+note="=SUM(A1), $(x) $\\frac$"', "+shift=-1", "dataset.root='/my data/图'"]
    leave_run(tmp_path / "@a", overrides, val_acc1=2.0, epochs=1, steps=5)
    leave_run(tmp_path / "b", [], val_acc1=1.0)
    _, rows, output = show()
    assert (rows[0]["note"], rows[0]["shift"]) == ("'=SUM(A1), $(x) $\\frac$", "-1")
    assert rows[0]["dataset.root"] == "/my data/图"
    assert shlex.split(re.search("Best: (.*)", output)[1]) == ["python", "-m", "runner", *overrides]


@settings(max_examples=200, derandomize=True)
@given(st.text("=+-@\t\r 1.e(A"))
def test_no_cell_starts_a_formula_and_none_loses_text(text):
    cell = as_text(text)
    assert cell in (text, f"'{text}")
    if cell.lstrip(" ")[:1] in tuple("=+-@\t\r"):
        float(cell)  # a number, or this raises


def test_bad_folders_get_a_message(tmp_path, capsys):
    assert report.main([str(tmp_path / "missing")]) == 1
    assert "missing is not a folder" in capsys.readouterr().err
    assert report.main([str(tmp_path)]) == 1
    assert "No runs in" in capsys.readouterr().err
