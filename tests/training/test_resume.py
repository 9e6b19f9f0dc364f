"""A run is never lost."""

import errno
import os
import re
import shlex
import signal
import subprocess
import time

import filelock
import pytest
import torch

from runner.training import loop
from runner.training.evaluation import Scores
from runner.training.live import LiveStage
from tests.support import ROOT, TINY, assert_same_tensors, start_process

AUGMENTED = (*TINY, "dataset.augment.crop=padded", "dataset.augment.padding=1", "dataset.augment.flip=true")
GROWING = (*AUGMENTED, "sparse=width", "sparse.epochs_each_stage=[1,1,-1]", "ema.decay=0.9")
WITH_DROPOUT = (*(override for override in GROWING if not override.startswith("model.")), "model=swishnet")
TIMINGS = ("train_seconds", "images_per_second", "data_wait_seconds")


@pytest.fixture
def stop_at(monkeypatch):
    """Sends this process SIGTERM during each of the given steps."""

    def arm(*steps):
        train_step = LiveStage.train_step

        def signalling(self, *arguments):
            if self._state.progress.step + 1 in steps:
                signal.raise_signal(signal.SIGTERM)
            return train_step(self, *arguments)

        monkeypatch.setattr(LiveStage, "train_step", signalling)

    return arm


def assert_same_run(first, second):
    ours, theirs = first.checkpoint(), second.checkpoint()
    for part in ("state_dict", "ema", "masks"):
        assert_same_tensors(ours[part] or {}, theirs[part] or {})
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0)
    assert untimed(first.metrics) == untimed(second.metrics)


def untimed(rows):
    return [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows]


@pytest.mark.parametrize(
    "overrides",
    [
        WITH_DROPOUT,
        (*GROWING, "sparse=depth", "optimizer=adamw", "amp=O1", "accumulate=2"),
        (*AUGMENTED, "sparse=prune", "dataset.augment.mixup=0.2", "ema.decay=0.9"),
    ],
    ids=["width", "depth", "prune"],
)
@pytest.mark.slow
def test_stopped_before_at_and_after_a_stage_change_ends_the_same(run_cli, stop_at, overrides):
    unbroken = run_cli(*overrides)
    stop_at(3, 4, 5, 12)
    run = run_cli(*overrides)
    for step in (3, 4, 5, 12):
        assert (run.code, run.summary["status"], run.checkpoint()["step"]) == (130, "interrupted", step)
        run = run_cli(f"resume={run.folder}")
    assert (run.code, run.summary["status"]) == (0, "completed")
    assert_same_run(run, unbroken)


@pytest.mark.slow
def test_resuming_from_an_earlier_file_repeats_the_run_and_keeps_the_later_one(run_cli):
    unbroken, run = run_cli(*GROWING), run_cli(*GROWING)
    assert_same_run(run_cli(f"resume={run.folder / 'stage_0.pth.tar'}"), unbroken)
    assert run.checkpoint("superseded_1/checkpoint.pth.tar")["step"] == 12


@pytest.mark.slow
def test_resuming_into_another_folder_leaves_the_first_alone(run_cli, tmp_path):
    first = run_cli(*GROWING)
    before = (first.folder / "checkpoint.pth.tar").read_bytes()
    assert_same_run(run_cli(f"resume={first.folder / 'stage_1.pth.tar'}", folder=tmp_path / "branch"), first)
    assert (first.folder / "checkpoint.pth.tar").read_bytes() == before


def wait_for_epochs(process, count):
    for line in process.stdout:
        if re.match(rf"epoch +{count}/", line):
            return
    pytest.fail("the run ended early")


@pytest.mark.slow
def test_killed_then_interrupted_in_real_processes_ends_the_same(run_cli, tmp_path):
    overrides = (*GROWING, "epochs=25", "checkpoint_every=0.0002")
    folder = tmp_path / "a run (é)"
    with start_process(*overrides, f"hydra.run.dir={folder}") as killed:
        wait_for_epochs(killed, 1)
        time.sleep(0.02)
        killed.kill()
    with start_process(f"resume={folder}") as interrupted:
        wait_for_epochs(interrupted, 12)
        interrupted.send_signal(signal.SIGINT)
        command = interrupted.stdout.read().splitlines()[-1]
    assert interrupted.returncode == 130
    assert "runner" in shlex.split(command)
    pasted = subprocess.run(command, shell=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False)
    assert pasted.returncode == 0
    assert_same_run(run_cli(f"resume={folder}"), run_cli(*overrides))


def test_best_file_survives_a_restart(run_cli, monkeypatch):
    scores = iter([50.0, 90.0, 70.0])
    monkeypatch.setattr(
        loop, "score_split", lambda *_: Scores({"loss": 1.0, "acc1": next(scores), "samples": 20}, None, None)
    )
    run = run_cli(f"resume={run_cli(*TINY, 'epochs=2').folder}", "epochs=3")
    best = run.checkpoint("model_best.pth.tar")
    assert (best["epoch"], best["best_acc1"], run.checkpoint()["best_acc1"], run.summary["best_acc1"]) == (
        2,
        90,
        90,
        90,
    )


def test_best_is_never_a_smaller_stage(run_cli, monkeypatch):
    scores = iter([99.0, 98.0, 97.0, 96.0, 40.0])
    monkeypatch.setattr(
        loop, "score_split", lambda *_: Scores({"loss": 1.0, "acc1": next(scores), "samples": 20}, None, None)
    )
    run = run_cli(*TINY, "sparse=depth", "sparse.epochs_each_stage=[1,1,1]")
    assert run.checkpoint("model_best.pth.tar")["best_acc1"] == 40


def test_changed_epochs_and_lr_are_applied_and_announced(run_cli):
    first = run_cli(*TINY, "scheduler=constant", "sparse=width", "sparse.epochs_each_stage=[1,1,1]")
    run = run_cli(f"resume={first.folder}", "epochs=5", "optimizer.lr=0.01")
    assert "epochs=5 (it was 3)" in run.output
    assert "optimizer.lr=0.01 (it was 0.1)" in run.output
    assert [(row["stage"], row["lr"]) for row in run.metrics][2:] == [("2", "0.1"), ("2", "0.01"), ("2", "0.01")]
    assert len(run_cli(f"resume={first.folder}").metrics) == 5


@pytest.mark.slow
def test_repeating_the_first_command_with_resume_is_no_change(run_cli, stop_at):
    stop_at(2)
    run = run_cli(*GROWING, f"resume={run_cli(*GROWING).folder}")
    assert run.code == 0
    assert "it was" not in run.output


def test_changes_that_cannot_apply_are_refused_and_cost_nothing(run_cli):
    first = run_cli(*TINY)
    kept = ("checkpoint.pth.tar", "summary.json", "metrics.csv", ".hydra/config.yaml")
    before = [(first.folder / name).read_bytes() for name in kept]
    for change, expected in {
        "model=toy": "cannot resume with model=toy",
        "model.width=32": "model.width=16",
        "sparse=width": "cannot resume with sparse=width",
        "optimizer=adam": "cannot resume with optimizer=adam",
        "batch_size=8": "batch_size=16",
        "seed=1": "seed=0",
        "recipe=toy_width": "keeps its recipe",
        "epochs=2": "too short",
        "optimizer.lrr=1": "Did you mean optimizer.lr?",
        "mode=eval": "weights=",
    }.items():
        run = run_cli(f"resume={first.folder}", change)
        assert run.code == 1, change
        assert expected in run.output, change
    assert [(first.folder / name).read_bytes() for name in kept] == before


def test_unusable_checkpoints_are_errors_and_never_a_fresh_start(run_cli, tmp_path):
    run = run_cli(*TINY, "epochs=1")
    path, content = run.folder / "checkpoint.pth.tar", run.checkpoint()
    assert "does not exist" in run_cli(f"resume={tmp_path / 'typo'}").output
    assert "no checkpoint.pth.tar" in run_cli(f"resume={tmp_path}").output
    path.write_bytes(path.read_bytes()[:5000])
    assert "truncated" in run_cli(f"resume={run.folder}").output
    torch.save(content | {"format_version": 99}, path)
    assert "newer" in run_cli(f"resume={run.folder}").output
    torch.save(content["state_dict"], path)
    assert "weights=" in run_cli(f"resume={run.folder}").output
    assert len(run.metrics) == 1


@pytest.mark.slow
def test_full_disk_leaves_the_previous_checkpoint(run_cli, monkeypatch):
    save = torch.save

    def fill_in_second_epoch(content, file):
        if content["epoch"] < 2:
            return save(content, file)
        file.write(b"half a checkpoint")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_in_second_epoch)
        run = run_cli(*GROWING)
    assert run.code == 1
    assert "No space left" in run.output
    assert not list(run.folder.glob(".*partial"))
    assert_same_run(run_cli(f"resume={run.folder}"), run_cli(*GROWING))


def test_used_folder_is_refused_with_nothing_overwritten(run_cli):
    first = run_cli(*TINY, "epochs=1")
    before = {path: path.read_bytes() for path in first.folder.rglob("*") if path.is_file()}
    second = run_cli(*TINY, "seed=1", folder=first.folder)
    assert second.code == 1
    assert "resume=" in second.output
    assert {path: path.read_bytes() for path in first.folder.rglob("*") if path.is_file()} == before


def test_folder_in_use_is_refused(run_cli, tmp_path):
    with filelock.FileLock(tmp_path / "busy" / ".lock"):
        assert "Another run is using" in run_cli(*TINY, folder=tmp_path / "busy").output


def test_requeued_job_resumes(run_cli, stop_at, monkeypatch):
    stop_at(6)
    first = run_cli(*TINY)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run = run_cli(*TINY, folder=first.folder)
    assert "Resuming at step 6" in run.output
    assert run.summary["steps"] == 12


@pytest.mark.slow
def test_runs_started_in_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    from runner import cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "run_job", lambda *_, **__: {"status": "completed"})
    for _ in range(4):
        assert cli.main([]) == 0
    assert len(list((tmp_path / "outputs").iterdir())) == 4
