import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest
from omegaconf import OmegaConf

from runner.cli import main
from runner.sweeps import parallel, plugins
from runner.sweeps.status_files import Launch, StatusFiles
from tests.support import TINY, assert_same_tensors
from tests.sweeps.kit import TRIPPING, best_arguments, job, log_of, results, statuses, weights


def needs(plugin):
    return pytest.importorskip(f"hydra_plugins.{plugin}", reason="an extra")


@pytest.mark.slow
def test_the_shipped_search_tries_rates_and_growth_schedules(run_cli):
    needs("hydra_optuna_sweeper")
    sweep = run_cli("-m", "search=lr_growth", *TINY, "epochs=8", "limit_train_batches=1", "hydra.sweeper.n_trials=3")
    assert sweep.code == 0, sweep.output
    rows = results(sweep.folder)
    assert len({row["optimizer.lr"] for row in rows}) == 3
    assert all(0.01 <= float(row["optimizer.lr"]) <= 0.5 and row["test_acc1"] for row in rows)
    for row in rows:
        stages = OmegaConf.load(sweep.folder / row["folder"] / "summary.json").stages
        assert [stage.epochs for stage in stages[:2]] == OmegaConf.create(row["sparse.epochs_each_stage"])[:2]
    found = OmegaConf.load(sweep.folder / "optimization_results.yaml")
    assert found.best_value == max(float(row["val_acc1"]) for row in rows)
    again = run_cli(*best_arguments(sweep.output))
    assert again.code == 0 and again.summary["val_acc1"] == found.best_value, again.output


@pytest.mark.slow
def test_a_search_needs_no_flag(tmp_path):
    needs("hydra_optuna_sweeper")
    short = ("epochs=8", "limit_train_batches=1", "hydra.sweeper.n_trials=1")
    assert main(["search=lr_growth", *TINY, *short, f"hydra.sweep.dir={tmp_path / 'search'}"]) == 0
    assert statuses(tmp_path / "search") == ["completed"]


def test_a_search_outlives_failed_trials_minimises_a_loss_and_continues(run_cli, wires):
    needs("hydra_optuna_sweeper")
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.n_startup_trials=2")
    space = ("optimizer.lr=interval(0.01,0.1)", "model.crash=false,true", "objective=val_loss")
    (wires / "0").write_text("SIGTERM")
    first = run_cli("-m", *TRIPPING, *search, *space)
    assert first.code == 130 and statuses(first.folder)[-1] == "interrupted", first.output
    stopped_in = results(first.folder)[-1]["folder"]

    sweep = run_cli(f"resume={first.folder}")
    rows = results(sweep.folder)
    assert sweep.code == 1 and len(rows) == 5, sweep.output
    assert {(row["model.crash"].lower(), row["status"]) for row in rows} == {("true", "failed"), ("false", "completed")}
    assert "Resuming at step 6" in log_of(sweep.folder / stopped_in)
    best = min(float(row["val_loss"]) for row in rows if row["status"] == "completed")
    assert OmegaConf.load(sweep.folder / "optimization_results.yaml").best_value == best


@pytest.mark.slow
def test_searches_add_their_trials_to_a_study_in_sqlite(run_cli, tmp_path):
    needs("hydra_optuna_sweeper")
    from optuna import load_study

    url = f"sqlite:///{tmp_path}/study.db"
    search = ("-m", *TINY, "epochs=1", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1")
    stored = (f"hydra.sweeper.storage={url}", "hydra.sweeper.study_name=rates", "optimizer.lr=interval(0.01,0.1)")
    refused, first = run_cli(*search, *stored, "label_smoothing=-1"), run_cli(*search, *stored)
    assert (refused.code, first.code) == (1, 0), first.output
    rows = results(refused.folder) + results(first.folder)
    study = load_study(study_name="rates", storage=url)
    assert [trial.params["optimizer.lr"] for trial in study.trials] == [float(row["optimizer.lr"]) for row in rows]
    assert rows[0]["optimizer.lr"] != rows[1]["optimizer.lr"]
    assert study.best_value == float(rows[1]["val_acc1"])


@pytest.mark.parametrize("url", ["study.db", "sqlite:///no/such/folder/study.db"])
def test_a_storage_that_does_not_open_is_refused(run_cli, url):
    needs("hydra_optuna_sweeper")
    sweep = run_cli("-m", "search=lr_growth", *TINY, f"hydra.sweeper.storage={url}")
    assert sweep.code == 1 and "Cannot open hydra.sweeper.storage" in sweep.output, sweep.output
    assert "Traceback" not in sweep.output and not sweep.folder.exists()


def test_the_parallel_launcher_runs_a_job(run_cli):
    needs("hydra_joblib_launcher")
    sweep = run_cli("-m", *TINY, "epochs=1", "device.threads=1", "hydra/launcher=parallel")
    assert sweep.code == 0 and statuses(sweep.folder) == ["completed"], sweep.output


@pytest.mark.slow
def test_parallel_jobs_share_the_cores_save_on_ctrl_c_and_continue(run_cli, tmp_path, wires, monkeypatch):
    needs("hydra_joblib_launcher")
    from joblib import cpu_count

    alone = run_cli(*TRIPPING, "seed=1", f"device.threads={max(1, cpu_count(only_physical_cores=True) // 2)}")
    folder = tmp_path / "sweep"
    for seed in "01":
        (wires / seed).write_text("wait")
    arguments = ["-m", *TRIPPING, "seed=0,1,2", f"hydra.sweep.dir={folder}"]
    launcher = ["hydra/launcher=parallel", "hydra.launcher.n_jobs=2"]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with (tmp_path / "output").open("w") as output:
        command = [sys.executable, "-m", "runner", *arguments, *launcher]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 300
        while len(list(wires.glob("*.waiting"))) < 2:  # both are in mid-step at the same time
            assert process.poll() is None and time.monotonic() < deadline, (tmp_path / "output").read_text()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        code = process.wait(300)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    output = (tmp_path / "output").read_text()
    assert code == 130 and "Traceback" not in output, output
    assert "[00] epoch 1/2" in output and "[01] epoch 1/2" in output
    assert statuses(folder) == ["interrupted"] * 2
    threads = [int(path.read_text()) for path in wires.glob("*.waiting")]
    assert threads == [max(1, cpu_count(only_physical_cores=True) // 2)] * 2

    pasted = subprocess.run(["/bin/sh", "-c", output.splitlines()[-1]], capture_output=True, text=True)
    assert pasted.returncode == 0, pasted.stdout + pasted.stderr
    assert statuses(folder) == ["completed"] * 3
    assert "Resuming at step 6" in log_of(job(folder, 1))
    assert_same_tensors(weights(job(folder, 1)), weights(alone.folder))


@pytest.mark.parametrize(
    ("cards", "ranks", "workers", "fill", "shares"),
    [
        (0, 1, 3, False, [(None, 5)] * 3),
        (4, 1, 16, True, [(0, 4), (1, 4), (2, 4), (3, 4)]),
        (4, 2, 16, True, [(0, 4), (2, 4)]),
        (2, 1, 4, False, [(0, 4), (1, 4), (0, 4), (1, 4)]),
    ],
)
def test_cards_and_sixteen_cores_are_shared_out(cards, ranks, workers, fill, shares, tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("joblib"), "cpu_count", lambda **_: 16)
    monkeypatch.setattr(parallel, "card_count", lambda kind: cards)
    status = StatusFiles(tmp_path)
    status.reset()
    status.write("launch", Launch(workers=workers))
    device = {"kind": "auto", "index": None, "threads": None}
    configs = [OmegaConf.create({"devices": ranks, "device": device}) for _ in range(len(shares) + 1)]
    with ExitStack() as running:
        for cfg in configs[:-2]:
            running.enter_context(parallel.share_of_machine(cfg, status, fill))
        for cfg in configs[-2:]:  # the last job takes the place that the one before it gave up
            with parallel.share_of_machine(cfg, status, fill):
                pass
    assert [(cfg.device.index, cfg.device.threads) for cfg in configs] == [*shares, shares[-1]]


@pytest.mark.slow
def test_a_requeued_job_resumes(run_cli, wires):
    needs("hydra_submitit_launcher")
    from submitit import JobEnvironment

    alone = run_cli(*TRIPPING, "seed=0")
    (wires / "0").write_text(signal.Signals(JobEnvironment._usr_sig()).name)
    sweep = run_cli("-m", *TRIPPING, "optimizer.lr=0.1,-1", "hydra/launcher=submitit_local")
    assert sweep.code == 1 and statuses(sweep.folder) == ["completed", "failed"], sweep.output
    assert "Job 01_lr=-1 failed: optimizer.lr=-1 is not valid" in sweep.output
    assert "Resuming at step 6" in log_of(job(sweep.folder, 0))
    assert_same_tensors(weights(job(sweep.folder, 0)), weights(alone.folder))


@pytest.mark.slow
def test_a_killed_worker_ends_in_a_table_and_the_command_to_continue(run_cli, wires, monkeypatch):
    needs("hydra_submitit_launcher")
    monkeypatch.setattr("submitit.Job._results_timeout_s", 1)  # it waits 15 s for the result that never comes
    (wires / "0").write_text("SIGKILL")
    sweep = run_cli("-m", *TRIPPING, "seed=0", "hydra/launcher=submitit_local")
    assert sweep.code == 1 and statuses(sweep.folder) == ["unfinished"], sweep.output
    assert "A job's process died" in sweep.output and "To continue the sweep" in sweep.output
    # The same command with another launcher continues it too.
    again = run_cli("-m", *TRIPPING, "seed=0", folder=sweep.folder)
    assert again.code == 0 and "Resuming at step 4" in again.output


@pytest.mark.parametrize(("choice", "extra"), [("search=lr_growth", "optuna"), ("hydra/launcher=slurm", "slurm")])
def test_a_missing_plugin_names_its_extra(choice, extra, run_cli, monkeypatch):
    monkeypatch.setattr(plugins, "find_spec", lambda name: None)
    sweep = run_cli("-m", choice)
    assert sweep.code == 1 and f"pip install '.[{extra}]'" in sweep.output


def test_slurm_without_sbatch_is_refused(run_cli, tmp_path, monkeypatch):
    needs("hydra_submitit_launcher")
    monkeypatch.setenv("PATH", str(tmp_path))
    sweep = run_cli("-m", "seed=0,1", "hydra/launcher=slurm")
    assert sweep.code == 1 and "sbatch" in sweep.output and "submitit_local" in sweep.output
    assert not sweep.folder.exists()


def fitted_launcher(tmp_path, launcher, *overrides, devices=1, kind="auto"):
    hydra = {"sweep": {"dir": str(tmp_path)}, "sweeper": {"_target_": "Basic"}, "launcher": launcher}
    settings = {"devices": devices, "device": {"kind": kind, "index": None}}
    config = OmegaConf.create({"hydra": hydra | {"overrides": {"task": ["seed=range(32)", *overrides]}}, **settings})
    StatusFiles(tmp_path).reset()
    plugins.FitPlugins().on_multirun_start(config)
    return config.hydra.launcher


@pytest.mark.parametrize(
    ("own", "overrides", "settings", "gpus"),
    [
        ({}, [], {}, 1),
        ({}, [], {"devices": 4, "kind": "cuda"}, 4),
        ({}, ["devices=1,8"], {}, 8),
        ({}, ["device=cpu,npu"], {}, None),
        ({}, [], {"kind": "cpu"}, None),
        ({"gres": "npu:1"}, [], {}, None),
        ({"gpus_per_node": 0}, [], {}, 0),
    ],
)
def test_slurm_is_asked_for_the_gpus_that_the_jobs_use(tmp_path, own, overrides, settings, gpus):
    launcher = {"_target_": "hydra_submitit_launcher.SlurmLauncher", "gpus_per_node": None} | own
    assert fitted_launcher(tmp_path, launcher, *overrides, **settings).gpus_per_node == gpus


@pytest.mark.parametrize(
    ("n_jobs", "overrides", "devices", "processes"),
    [(-1, [], 1, 4), (-1, [], 2, 2), (6, [], 1, 6), (-1, ["device=cpu,cuda"], 1, 16)],
)
def test_four_cards_get_no_more_processes_than_they_have_places(
    tmp_path, monkeypatch, n_jobs, overrides, devices, processes
):
    monkeypatch.setattr(pytest.importorskip("joblib"), "effective_n_jobs", lambda asked: 16 if asked < 0 else asked)
    monkeypatch.setattr(plugins, "card_count", lambda kind: 0 if kind == "cpu" else 4)
    launcher = {"_target_": "hydra_joblib_launcher", "n_jobs": n_jobs}
    assert fitted_launcher(tmp_path, launcher, *overrides, devices=devices).n_jobs == processes
