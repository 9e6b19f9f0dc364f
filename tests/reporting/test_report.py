import csv
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.cli import report
from runner.reporting.tables import as_text
from tests.reporting.samples import drawn_texts, leave_run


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
    results = {"none": [(80, 10), (82, 20), (84, 30)], "width": [(87, 4), (87, 5), (90, 6)]}
    (tmp_path / "sweep.json").write_text("{}")
    for sparse, runs in results.items():
        for seed, (accuracy, seconds) in enumerate(runs):
            overrides = ["epochs=3", f"sparse={sparse}", f"seed={seed}"]
            figures = {"val_acc1": accuracy, "train_seconds": seconds, "train_flops": 2e12, "sparsity": 0.0}
            leave_run(tmp_path / f"{sparse}{seed}", overrides, config={"seed": seed}, **figures)
    table, rows, output = show()
    same = {"seeds": "0,1,2", "FLOPs": "2T", "sparsity": "0.0%"}
    assert table == [
        {"sparse": "width", "val acc": "88.00 +- 1.73", "time": "5.0s +- 1.0s", **same},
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


@pytest.mark.parametrize(
    ("first", "second", "samples", "is_clear"),
    [
        ([78.29, 79.03, 79.77], [77.96, 78.65, 79.34], 10_000, False),  # 79.03 +- 0.74 against 78.65 +- 0.69
        ([81.2, 82.2, 83.2], [79, 80, 81], 10_000, False),  # t = 2.69, and 4 degrees of freedom need 2.78
        ([81.3, 82.3, 83.3], [79, 80, 81], 10_000, True),  # t = 2.82
        ([90, 91], [85], 10_000, False),  # t = 6.35, and 1 degree needs 12.71
        ([100 * 19 / 21], [100 * 17 / 21], 21, False),
        ([80.5], [79.5], 10_000, False),  # z = 1.77
        ([80.6], [79.4], 10_000, True),  # z = 2.12
        ([100, 100], [100, 100], 50, False),
    ],
)
def test_no_verdict_within_noise(tmp_path, show, first, second, samples, is_clear):
    for model, scores in (("a", first), ("b", second), ("c", [10, 10.1, 10.2])):
        for seed, score in enumerate(scores):
            overrides = [f"model={model}", f"seed={seed}"]
            leave_run(tmp_path / f"{model}{seed}", overrides, val_acc1=score, val_samples=samples)
    table, _, output = show()
    assert [row.get("rank") for row in table] == ([None] * 3 if is_clear else ["1=", "1=", "3"])
    assert ("Best:" in output, "No clear best" in output) == (is_clear, not is_clear)
    assert f"{'Best' if is_clear else 'First row'}: python -m runner model=a" in output


def test_the_picture_gives_the_verdict_and_the_ranks(tmp_path, show):
    for model, scores in (("a", (81, 83)), ("b", (80, 81)), ("c", (10, 11))):
        for seed, score in enumerate(scores):
            leave_run(tmp_path / f"{model}{seed}", [f"model={model}", f"seed={seed}"], epochs=2, val_acc1=score)
    with drawn_texts(tmp_path / "report/results.png") as texts:
        show()
    assert "The first row leads the second by 1.5 in val_acc1." in texts
    assert {"1=  b0 (+1) model=b", "3  c0 (+1) model=c"} <= set(texts)
    assert any(text.startswith("No clear best") for text in texts)


def test_a_verdict_from_one_seed_says_so(tmp_path, show):
    for name, loss in (("a", 0.5), ("b", 0.49)):
        leave_run(tmp_path / name, [f"model={name}"], config={"objective": "val_loss"}, val_loss=loss, val_samples=9)
    assert "another seed may change the order. Try seed=0,1,2.\nBest: python -m runner model=b" in show()[2]


def test_unlike_runs_are_named_by_their_folders_and_none_is_called_best(tmp_path, show):
    photos = ["dataset=folder", f"dataset.root=/data/{'photos/' * 12}"]
    commands = {
        "cifar": ["recipe=cifar10_quick"],
        "pets/tuned": [*photos, "model=timm", "model.name=resnet18.a1_in1k", "optimizer.lr=0.001"],
        "pets/cut": [*photos, "weights=outputs/pets/tuned", "sparse=channels", "sparse.flops=0.5"],
        "_grown": ["sparse=width", "sparse.epochs_each_stage=[1,1,-1]"],
        "plain": [],
    }
    for at, (name, overrides) in enumerate(commands.items()):
        leave_run(tmp_path / name, overrides, epochs=2, val_acc1=90 - 10 * at, val_samples=100 + at, train_seconds=3)
    with drawn_texts(tmp_path / "report/results.png") as texts:
        table, _, output = show()
    assert [row["folder"] for row in table] == list(commands)
    assert {f"{at}  {name}" for at, name in enumerate(commands, start=1)} <= set(texts)
    assert len(output.splitlines()[1]) <= 80
    assert "\n_grown: sparse=width sparse.epochs_each_stage=[1,1,-1]\n" in output
    assert "Best:" not in output and "not all scored on the same data" in output
