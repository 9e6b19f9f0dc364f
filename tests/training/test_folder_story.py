"""Whatever is done to a run, its folder's files and its report tell one story."""

import contextlib
import json
import random
import shutil
from unittest import mock

import pytest

from runner.cli import report
from runner.reporting.results import read_run
from runner.training.live import LiveStage
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.reporting.samples import board_values
from tests.support import TINY, Run, assert_same_tensors

SMALL = (*(it for it in TINY if not it.startswith("model.")), "model=mlp_bn", "dataset.train_samples=40", "log_every=1")
# Two steps an epoch, once a fifth is held out.
GROWING = (*SMALL, "dataset.val_fraction=0.2", "sparse=width", "sparse.epochs_each_stage=[1,-1]", "optimizer.lr=0.01")


class Killed(BaseException):
    pass


def killed_at(step, run_cli, *arguments, folder):
    """As under SIGKILL, the folder is left as it was at that moment, with nothing written on the way out."""
    train_step, frozen = LiveStage.train_step, folder.with_name("frozen")

    def dying(self, *arguments):
        if self._state.progress.step + 1 == step:
            shutil.copytree(folder, frozen)
            raise Killed
        return train_step(self, *arguments)

    with mock.patch.object(LiveStage, "train_step", dying), contextlib.suppress(Killed):
        run_cli(*arguments, folder=None if arguments[0].startswith("resume=") else folder)
    if was_killed := frozen.exists():
        shutil.rmtree(folder)
        frozen.rename(folder)
    return was_killed


def rows_in(checkpoint):
    return json.loads(checkpoint["progress"]["history"])


def assert_one_story(folder, status, lr):
    run, result = Run(0, "", folder), read_run(folder)
    latest = run.checkpoint()
    rows = rows_in(latest)
    assert [float(row["val_loss"]) for row in run.metrics] == [row["val_loss"] for row in rows]
    assert [row["epoch"] for row in rows] == list(range(1, latest["epoch"] + 1))
    logged = board_values(folder / "tensorboard")["."].get("val/loss", [])
    assert [step for step, _ in logged] == [row["step"] for row in rows]
    assert result.status == status
    assert not (folder / "summary.json").exists() or run.summary["status"] == status
    assert (
        result.settings["optimizer.lr"] == result.config["optimizer"]["lr"] == latest["config"]["optimizer"]["lr"] == lr
    )
    if rows:
        assert (result.figure("val_acc1"), result.figure("epochs")) == (rows[-1]["val_acc1"], len(rows))
    for path in folder.glob("*.pth.tar"):
        theirs = rows_in(run.checkpoint(path.name))
        assert theirs == rows[: len(theirs)], path.name
    if (folder / "model_best.pth.tar").exists():
        best = max(row["val_acc1"] for row in rows if row["stage"] == 1)
        assert rows_in(run.checkpoint("model_best.pth.tar"))[-1]["val_acc1"] == latest["best_acc1"] == best
    is_over = latest["epoch"] == latest["config"]["epochs"]
    assert (folder / "stage_1.pth.tar").exists() == is_over
    if status == "completed":
        assert is_over and run.summary["test_acc1"] is not None
        assert_same_tensors(run.checkpoint("stage_1.pth.tar")["state_dict"], latest["state_dict"])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_after(1)
def test_any_sequence_of_stops_kills_and_resumes(run_cli, tmp_path, seed):
    dice, folder, lr = random.Random(seed), tmp_path / "run", 0.01
    arguments, step = [*GROWING], 0
    for _ in range(5):
        fate, when = dice.choice(["finish", "stop", "kill"]), step + dice.randint(1, 3)
        if fate == "kill":
            status = "unfinished" if killed_at(when, run_cli, *arguments, folder=folder) else "completed"
        else:
            with stopping_at(when if fate == "stop" else -1):
                run = run_cli(*arguments, folder=None if arguments[0].startswith("resume=") else folder)
            status = {0: "completed", 130: "interrupted"}[run.code]
        assert_one_story(folder, status, lr)

        source = dice.choice(sorted(folder.glob("*.pth.tar")))
        saved = Run(0, "", folder).checkpoint(source.name)
        step, lr = saved["step"], dice.choice([0.01, 0.02, 0.5])
        epochs = max(saved["config"]["epochs"] + dice.randint(-1, 1), saved["epoch"] + 1, 2)
        arguments = [f"resume={source}", f"epochs={epochs}", f"optimizer.lr={lr}"]


@pytest.mark.slow
def test_a_budget_cut_to_what_is_done_ends_the_run_properly(run_cli, tmp_path):
    folder = tmp_path / "run"
    assert killed_at(7, run_cli, *GROWING, "epochs=6", folder=folder)
    completed(run_cli(f"resume={folder}", "epochs=3", "optimizer.lr=5"))
    assert_one_story(folder, "completed", 0.01)


def test_a_finished_run_stands_whatever_a_resume_asks(run_cli):
    run = completed(run_cli(*GROWING))
    before = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
    assert "This run is complete" in completed(run_cli(f"resume={run.folder}", "amp=O3", "optimizer.lr=5")).output
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_a_sweep_shows_and_accepts_the_settings_that_a_job_was_resumed_with(run_cli, tmp_path):
    sweep = run_cli("-m", *SMALL, "optimizer.lr=0,1e30")
    [diverged] = sweep.folder.glob("01*")
    assert (sweep.code, read_run(diverged).status) == (1, "failed")
    completed(run_cli(f"resume={diverged}", "optimizer.lr=0.05"))
    assert run_cli(f"resume={sweep.folder}").code == 0
    best = report.report([sweep.folder]).partition("Best:")[2]
    assert " optimizer.lr=0.05" in best and "1e" not in best.splitlines()[0]


@pytest.mark.parametrize(
    ("first", "then", "epochs"),
    [
        (("dataset.train_samples=66", "epochs=8"), ("devices=2",), 8),
        (
            ("steps=9", "sparse=width", "sparse.batch_sizes=[8,32]", "sparse.epochs_each_stage=[1,-1]"),
            ("steps=null", "epochs=5"),
            5,
        ),
        (("sparse=width", "sparse.batch_sizes=[8,32]", "sparse.epochs_each_stage=[1,-1]"), ("epochs=5",), 5),
    ],
)
@pytest.mark.slow
def test_a_resumed_run_trains_the_epochs_asked_for(run_cli, first, then, epochs):
    with stopping_at(6):
        run = interrupted(run_cli(*SMALL, *first), 6)
    assert completed(run_cli(f"resume={run.folder}", *then)).summary["epochs"] == epochs


def test_the_best_and_the_stage_share_a_file_that_writing_over_the_latest_leaves_alone(run_cli):
    folder = completed(run_cli(*SMALL, "epochs=1")).folder
    best = (folder / "model_best.pth.tar").read_bytes()
    (folder / "checkpoint.pth.tar").write_bytes(b"another")
    assert (folder / "model_best.pth.tar").samefile(folder / "stage_0.pth.tar")
    assert (folder / "model_best.pth.tar").read_bytes() == best


def test_without_links_they_are_copies(run_cli):
    with mock.patch("os.link", side_effect=PermissionError):
        run = completed(run_cli(*SMALL, "epochs=1"))
    assert len({path.read_bytes() for path in run.folder.glob("*.pth.tar")}) == 1
