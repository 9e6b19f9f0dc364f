import csv
import io
import logging
import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tensorboard.plugins.hparams import plugin_data_pb2

from runner.reporting import run
from runner.reporting.console import ConsoleHandler, seconds_left
from runner.reporting.logger import Logger
from runner.reporting.run import RunReporter
from runner.reporting.summary import new_summary
from runner.sparse.pruning.lottery import draw_lottery
from tests.reporting.samples import OUTLINE, board_values, drawn_texts, epoch, run_info
from tests.support import TINY


@pytest.fixture
def no_curves(monkeypatch):
    drawn = []
    monkeypatch.setattr(run, "draw_curves", lambda path, outline, history, *_: drawn.append(len(history)))
    return drawn


@pytest.fixture(autouse=True)
def console():
    logger, handler = logging.getLogger("runner.reporting"), ConsoleHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield
    logger.removeHandler(handler)
    logger.setLevel(level)


def start(folder, step=0, hparams=None, pictures=None):
    reporter = RunReporter(Logger(), pictures or {})
    reporter.start(run_info(folder, step // 5, step, hparams))
    return reporter


def train(reporter, first, last, **changes):
    """Steps first+1 to last, whose loss is their number."""
    for step in range(first + 1, last + 1):
        number = (step + 4) // 5
        if step == first + 1 or step % 5 == 1:
            reporter.console.begin_epoch(number, (number - 1) // 2, 5, (step - 1) % 5, True)
        reporter.console.advance(8)
        reporter.log({"stage": (number - 1) // 2, "train_loss": float(step), "lr": 0.5, "loss_scale": 1.0}, step)
        if step % 5 == 0:
            reporter.log(epoch(number, **changes), step)
    return reporter


def stage(name, sparsity=0.0, val_acc1=90.0, **more):
    scores = {"val_acc1": val_acc1, "best_val_acc1": val_acc1, "val_acc1_at_entry": None, "test_acc1": None}
    sizes = {"epochs": 2, "params": 1000, "sparsity": sparsity, "train_seconds": 3.0, "train_flops": 2e9}
    return {"name": name, **sizes, **scores, "is_control": False, **more}


def metrics(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def test_a_run_leaves_rows_curves_and_a_picture(tmp_path):
    reporter = train(start(tmp_path), 0, 30)
    reporter.finish(new_summary("completed", val_acc1=56.0, steps=30))
    reporter.close()

    rows = metrics(tmp_path)
    assert [(row["epoch"], row["stage"], row["val_acc1"], row["val_acc5"]) for row in rows[3:5]] == [
        ("4", "1", "54.0", ""),
        ("5", "2", "55.0", ""),
    ]
    runs = board_values(tmp_path / "tensorboard")
    assert list(runs) == [".", "stage_0_width_1of4", "stage_1_width_1of2", "stage_2_full"]
    assert runs["stage_1_width_1of2"]["by_stage/val_acc1"] == [(15, 53.0), (20, 54.0)]
    assert runs["."]["accuracy/val_acc1_vs_train_ms"][:2] == [(1500, 51.0), (3000, 52.0)]
    assert {"train/lr", "train/loss_scale", "model/params", "model/stage", "train/images_per_second"} < set(runs["."])
    with Image.open(tmp_path / "curves.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(2**24)}
    assert {(31, 119, 180), (255, 127, 14), (44, 160, 44)} <= colours  # a stage each
    assert not (tmp_path / "lottery.png").exists()


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=2, max_size=2).map(sorted), st.integers(0, 9))
def test_a_killed_and_resumed_run_shows_what_an_unbroken_one_does(tmp_path_factory, steps, torn_bytes):
    saved, killed = steps
    whole, broken = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("broken")
    train(start(whole), 0, 30).close()
    train(train(start(broken), 0, saved), saved, killed, val_acc1=1.0, train_seconds=99.0).close()
    if killed > saved:
        for path in broken.rglob("*tfevents*"):
            os.truncate(path, path.stat().st_size - torn_bytes)
    train(start(broken, saved), saved, 30).close()

    assert metrics(broken) == metrics(whole)
    expected, found = board_values(whole), board_values(broken)
    for runs in (expected, found):
        runs["tensorboard"] = {tag: values for tag, values in runs["tensorboard"].items() if "hparams" not in tag}
    assert found == expected
    assert found["tensorboard"]["train/loss"] == [(step, step) for step in range(1, 31)]
    assert [step for step, _ in found["tensorboard"]["train/lr"]] == list(range(1, 31))


def test_a_grown_stage_starts_at_the_growth_and_the_results_sort_first(tmp_path, no_curves):
    reporter = train(train(start(tmp_path), 0, 10), 10, 15, val_acc1_after_change=40.0)
    reporter.finish(new_summary("completed", val_acc1=53.0, train_seconds=4.5, train_flops=3e9, steps=15))
    reporter.close()
    runs = board_values(tmp_path / "tensorboard")
    assert runs["stage_1_width_1of2"]["by_stage/val_acc1"] == [(10, 40.0), (15, 53.0)]
    assert runs["stage_1_width_1of2"]["by_stage/val_acc1_vs_train_ms"] == [(3000, 40.0), (4500, 53.0)]
    shown_in_hparams = sorted(tag for tag in runs["."] if "hparams" not in tag)[:5]
    assert [runs["."][tag][-1][1] for tag in shown_in_hparams] == [53.0, 53.0, 53.0, 3e9, 4.5]


def test_in_a_sweep_a_job_is_one_run_and_its_overrides_are_hparams(tmp_path):
    (tmp_path / "sweep.json").write_text("{}")
    folder = tmp_path / "00_momentum=0.5"
    (folder / ".hydra").mkdir(parents=True)
    (folder / ".hydra/overrides.yaml").write_text("- optimizer.momentum=0.5\n- sparse.widths=[0.5,1]\n")
    train(start(folder, hparams={"model": "toy", "steps": None}), 0, 30).close()

    runs = board_values(tmp_path)
    assert list(runs) == ["00_momentum=0.5/tensorboard"]
    [(_, content)] = runs["00_momentum=0.5/tensorboard"]["_hparams_/session_start_info"]
    session = plugin_data_pb2.HParamsPluginData.FromString(content).session_start_info
    assert session.group_name == "00_momentum=0.5"
    assert session.hparams["optimizer.momentum"].number_value == 0.5
    assert session.hparams["sparse.widths"].string_value == "[0.5,1]"
    assert session.hparams["model"].string_value == "toy"


def test_the_closing_tables_of_a_pruned_run(tmp_path, capsys, no_curves):
    by_layer = {"fc1.weight": {"weights": 2000, "zeros": 1900}, "fc2.weight": {"weights": 500, "zeros": 100}}
    reporter = start(tmp_path)
    summary = new_summary("completed", sparsity=0.8, sparsity_by_layer=by_layer, stages=[stage("prune", 0.8)])
    reporter.console.show_stages(summary)
    reporter.close()
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines()]
    assert ["0", "prune", "2", "1,000", "80.0%", "20.0%", "90.00", "90.00", "3.0s", "2G"] in rows
    assert ["fc1.weight", "2,000", "1,900", "100", "95.00%"] in rows
    assert ["total", "2,500", "2,000", "500", "80.00%"] in rows
    assert "Masks do not make dense kernels faster" in output


def test_the_lottery_picture_has_a_line_for_the_tickets_and_each_control(tmp_path, monkeypatch, no_curves):
    from matplotlib.axes import Axes

    lines, plot = {}, Axes.plot

    def spy(axes, xs, ys, **style):
        lines[style["label"]] = list(zip(xs, ys, strict=True))
        return plot(axes, xs, ys, **style)

    monkeypatch.setattr(Axes, "plot", spy)
    stages = [stage("round 0", 0, 98), stage("round 1", 0.5, 99), stage("round 2", 0.75, 97)]
    stages += [stage("reinit 2", 0.75, 90, is_control=True), stage("random 1", 0.5, 80, is_control=True)]
    reporter = train(start(tmp_path, pictures={"lottery.png": draw_lottery}), 0, 5)
    reporter.finish(new_summary("completed", stages=stages))
    reporter.close()
    assert lines == {
        "winning ticket": [(100, 98), (50, 99), (25, 97)],
        "re-initialised": [(25, 90)],
        "random mask": [(50, 80)],
    }
    assert (tmp_path / "lottery.png").read_bytes().startswith(b"\x89PNG")


def test_a_diverged_run_is_still_drawn(tmp_path, capsys):
    reporter = train(start(tmp_path), 0, 5, train_loss=float("inf"), val_loss=float("nan"))
    reporter.finish(new_summary("failed"))
    reporter.close()
    assert (tmp_path / "curves.png").exists()
    assert capsys.readouterr().err == ""


def test_a_picture_that_cannot_be_saved_does_not_end_the_run(tmp_path, monkeypatch, capsys, no_curves):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    reporter = train(start(tmp_path, pictures={"lottery.png": full_disk}), 0, 5)
    reporter.finish(new_summary("completed", stages=[stage("round 0"), stage("round 1", 0.2)]))
    reporter.close()
    assert "No space left" in capsys.readouterr().err


def test_curves_are_redrawn_by_the_clock_and_not_each_epoch(tmp_path, monkeypatch, no_curves):
    reporter = train(start(tmp_path), 0, 20)
    assert no_curves == []
    monkeypatch.setattr(run, "SECONDS_BETWEEN_PICTURES", -1)
    train(reporter, 20, 25).close()
    assert no_curves == [5]


def test_off_a_terminal_a_long_epoch_gets_plain_lines(tmp_path, monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr("runner.reporting.console.monotonic", lambda: now[0])
    reporter = start(tmp_path)
    reporter.console.begin_epoch(1, 0, 5, 0, True)
    for _ in range(5):
        now[0] += 10
        reporter.console.advance(200)
    reporter.close()
    output = capsys.readouterr()
    # 7 steps of this stage, then 10 of 4 times the FLOPs and 10 of 16 times: (7 + 10 * 4**0.7 + 10 * 16**0.7) * 10 s.
    assert output.out == "epoch 1/6  stage 0 (width 1/4)  step 3/5  20 img/s  ~17m10s left  (30.0s so far)\n"
    assert output.err == ""


def test_the_time_left_learns_how_much_slower_a_growth_made_a_step():
    # Four times the FLOPs doubled the time, so the last stage's 10 steps will take 4 s each.
    assert seconds_left(OUTLINE, 1, 15, {0: 1.0, 1: 2.0}) == pytest.approx(5 * 2 + 10 * 4)


def test_on_a_terminal_lines_never_share_a_row_with_the_bar(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    threads = set(threading.enumerate())
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", terminal)
        patch.setattr("sys.stderr", terminal)
        reporter = train(start(tmp_path), 0, 10)
        reporter.close()
        reporter.close()

    def on_screen(row):
        shown = ""
        for rewrite in row.split("\r"):
            shown = rewrite + shown[len(rewrite) :]
        return shown.rstrip()

    assert "stage 0 (width 1/4)  step 1/5" in terminal.getvalue()
    first, second, last = map(on_screen, terminal.getvalue().split("\n"))
    assert first.startswith("epoch 1/6") and "val acc 51.00%" in first and first.endswith(" left")
    assert second.startswith("epoch 2/6") and "|" not in first + second
    assert last == ""
    assert set(threading.enumerate()) <= threads


def test_reference_points_are_shown_at_the_epochs_that_they_are_for(run_cli, tmp_path):
    points = "reference=[{epoch:2,train_loss:3.84,score:31.5},{epoch:3,score:40},{epoch:90,score:75}]"
    with drawn_texts(tmp_path / "run/curves.png") as texts:
        done = run_cli(*TINY, points, folder=tmp_path / "run", pictures=True)
    lines = (line for line in (done.folder / "train.log").read_text().splitlines() if "  lr " in line)
    notes = [line.partition("(reference: ")[2].partition(")")[0] for line in lines]
    assert notes == [
        "",
        "loss 3.84, 31.50%",
        "40.00%",
    ]
    assert board_values(done.folder / "tensorboard")["reference"]["accuracy/val_acc1"] == [(8, 31.5), (12, 40)]
    assert "the reference run" in texts
