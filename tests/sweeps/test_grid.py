import gc
import multiprocessing
import re
import statistics
import subprocess
import sys
import threading

import pytest
import torch
from tensorboard.plugins.hparams import plugin_data_pb2

from runner.cli import main, report
from tests.reporting.samples import board_values
from tests.support import TINY, assert_same_tensors
from tests.sweeps.kit import TRIPPING, best_arguments, job, log_of, results, statuses, weights


def test_a_sweep_ends_with_a_ranked_table_a_csv_and_a_plot(run_cli, capfd):
    sweep = run_cli("-m", *TINY, "sparse=none,width", "seed=0,1")
    assert sweep.code == 0, sweep.output
    rows = results(sweep.folder)
    assert [(row["folder"], row["sparse"], row["seed"], row["status"]) for row in rows] == [
        (f"{number:02}_sparse={sparse}_seed={seed}", sparse, seed, "completed")
        for number, (sparse, seed) in enumerate((sparse, seed) for sparse in ("none", "width") for seed in "01")
    ]
    assert float(rows[2]["train_flops"]) < float(rows[0]["train_flops"])
    scores = {"none": [float(row["val_acc1"]) for row in rows[:2]], "width": [float(r["val_acc1"]) for r in rows[2:]]}
    table = [line for line in sweep.output.splitlines() if " 0,1 " in line]
    means = [statistics.mean(scores[line.split()[0]]) for line in table]
    assert len(means) == 2 and means[0] >= means[1]
    for line in table:
        group = scores[line.split()[0]]
        assert f"{statistics.mean(group):.2f} +- {statistics.stdev(group):.2f}" in line
    assert (sweep.folder / "results.png").read_bytes().startswith(b"\x89PNG")

    assert report.main([str(sweep.folder)]) == 0
    assert set(table) < set(capfd.readouterr().out.splitlines())
    assert results(sweep.folder) == rows


def test_a_refused_and_a_failed_job_show_their_errors_at_once_and_do_not_stop_the_others(run_cli, monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.stdout)  # keeps the lines in order
    sweep = run_cli("-m", *TRIPPING, "+case=fine,refused,crashing,also_fine")
    assert sweep.code == 1
    assert statuses(sweep.folder) == ["completed", "failed", "failed", "completed"]
    for number, reason in ((1, "optimizer.lr=-1 is not valid"), (2, "the model broke")):
        assert sweep.output.index(reason) < sweep.output.index(f"== Job {number + 1:02}")
        assert reason in log_of(job(sweep.folder, number))
        assert reason in results(sweep.folder)[number]["error"]
    assert sweep.output.count("Traceback") == 1  # the crash has one, and the refusal none
    table = [line.split() for line in sweep.output.splitlines() if re.search("[^ ]  +(completed|failed) ", line)]
    assert [row[2] for row in table] == ["completed", "completed", "failed", "failed"]
    assert "2 of 4 jobs completed" in sweep.output


@pytest.mark.slow
def test_a_job_equals_the_same_run_alone_and_leaves_nothing_behind(run_cli):
    def alive():
        gc.collect()
        tensors = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
        return tensors, set(threading.enumerate()), multiprocessing.active_children(), torch.get_num_threads()

    alone = run_cli(*TRIPPING)
    before = alive()
    sweep = run_cli("-m", *TRIPPING, "model.crash=true,false", "amp=O1,O0", "workers=1")
    assert statuses(sweep.folder) == ["failed", "failed", "completed", "completed"]
    assert alive() == before
    assert_same_tensors(weights(job(sweep.folder, 3)), weights(alone.folder))


@pytest.mark.slow
def test_a_jobs_thread_count_does_not_reach_the_next(run_cli):
    threads = torch.get_num_threads()
    sweep = run_cli("-m", *TINY, "epochs=1", f"device.threads={threads + 1},null")
    assert f" {threads + 1} thread" in log_of(job(sweep.folder, 0))
    assert f" {threads} thread" in log_of(job(sweep.folder, 1))


@pytest.mark.slow
def test_lists_and_paths_give_flat_folders_and_one_board_run_a_job(run_cli, tmp_path):
    paths = [tmp_path / "my models" / name for name in ("first (é)", "second")]
    for path in paths:
        path.mkdir(parents=True)
    start = run_cli(*TINY, "epochs=1")
    for path in paths:
        (path / "checkpoint.pth.tar").write_bytes((start.folder / "checkpoint.pth.tar").read_bytes())
    lists = ("scheduler=multistep", "scheduler.milestones=[1],[1,2]")
    sweep = run_cli("-m", *TINY, *lists, f"weights={paths[0]},{paths[1]}")
    assert sweep.code == 0, sweep.output
    names = [
        f"{number:02}_milestones={milestones}_weights={path}"
        for number, (milestones, path) in enumerate((m, p) for m in ("1", "1_2") for p in ("first_é", "second"))
    ]
    assert [row["folder"] for row in results(sweep.folder)] == names
    runs = board_values(sweep.folder)
    assert list(runs) == [f"{name}/tensorboard" for name in names]
    sessions = [
        plugin_data_pb2.HParamsPluginData.FromString(tags["_hparams_/session_start_info"][0][1]).session_start_info
        for tags in runs.values()
    ]
    assert len({frozenset(session.hparams) for session in sessions}) == 1
    assert sessions[2].hparams["weights"].string_value == str(paths[0])


@pytest.mark.slow
def test_text_stays_text_in_the_csv_and_the_best_command_runs(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = run_cli(*TINY, "epochs=1")
    name = "=SUM(A1) $(x) 'y'"
    start.folder.rename(name)
    sweep = run_cli("-m", *TINY, "epochs=1", f"weights={name}", "optimizer.lr=0.1,0.01")
    assert sweep.code == 0, sweep.output
    assert [row["weights"] for row in results(sweep.folder)] == [f"'{name}"] * 2
    again = run_cli(*best_arguments(sweep.output))
    assert again.summary["val_acc1"] == max(float(row["val_acc1"]) for row in results(sweep.folder))


@pytest.mark.slow
def test_an_interrupted_sweep_continues_by_its_printed_command_in_another_folder(tmp_path, wires, run_cli, capfd):
    alone = run_cli(*TRIPPING, "seed=1")
    folder = tmp_path / "it's a sweep (é), $HOME"
    (wires / "1").write_text("SIGINT")
    sweep = run_cli("-m", *TRIPPING, "seed=0,1,2", folder=folder)
    assert sweep.code == 130
    assert statuses(folder) == ["completed", "interrupted"]
    finished = (job(folder, 0) / "checkpoint.pth.tar").stat().st_mtime_ns
    commands = [line for line in sweep.output.splitlines() if "resume=" in line]

    assert len(commands) == 1  # the sweep's, and not also the job's
    pasted = subprocess.run(["/bin/sh", "-c", commands[-1]], cwd=wires, capture_output=True, text=True)
    assert pasted.returncode == 0, pasted.stderr
    assert statuses(folder) == ["completed"] * 3
    assert (job(folder, 0) / "checkpoint.pth.tar").stat().st_mtime_ns == finished
    assert "Resuming at step 6" in log_of(job(folder, 1))
    assert_same_tensors(weights(job(folder, 1)), weights(alone.folder))
    assert not any(wires.iterdir())


@pytest.mark.slow
def test_a_used_folder_takes_only_its_own_sweep(run_cli):
    first = run_cli("-m", *TINY, "epochs=1", "seed=0")
    rows = results(first.folder)
    other = run_cli("-m", *TINY, "epochs=1", "seed=1", folder=first.folder)
    assert other.code == 1 and "holds another sweep" in other.output
    changed = run_cli(f"resume={first.folder}", "epochs=2")
    assert changed.code == 1 and "resume=FOLDER alone" in changed.output
    in_a_run = run_cli("-m", *TINY, folder=job(first.folder, 0))
    assert in_a_run.code == 1 and "already holds other runs" in in_a_run.output
    same = run_cli("-m", *TINY, "epochs=1", "seed=0", folder=first.folder)
    assert same.code == 0 and "Already completed" in same.output
    assert results(first.folder) == rows


@pytest.mark.parametrize(
    ("override", "message"),
    [("sparse=none,widht", "Did you mean width?"), ("epocs=1,2", "epochs"), ("seed=interval(0,1)", "search")],
)
def test_a_sweep_that_cannot_be_composed_is_refused_and_leaves_nothing(override, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["-m", override]) == 1
    error = capfd.readouterr().err
    assert message in error and len(error.splitlines()) <= 2
    assert list(tmp_path.glob("outputs/*")) == []
