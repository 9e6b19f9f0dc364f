"""Starting and stopping ranks: `devices=N`, sweeps and torchrun."""

import contextlib
import csv
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from runner.errors import UserError
from runner.hardware import launch
from runner.hardware.base import Device
from runner.hardware.launch import _reserved_port, run_on_ranks
from runner.hardware.ranks import Ranks
from tests.hardware.runs import ANY_MODEL, SEVEN_IMAGES, assert_mostly_close, completed
from tests.support import ROOT, Run, start_process

PATIENCE = 300  # seconds until a hang fails the test
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def children_of(process):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == process.pid:
                found.append(stat.parent)
    return found


def finish(process, folder):
    output, _ = process.communicate(timeout=PATIENCE)
    return Run(process.returncode, output, folder)


@pytest.fixture
def started():
    """Takes processes, and ends those that a failed test leaves."""
    processes = []
    yield lambda process: processes.append(process) or process
    for process in processes:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()


@on_linux
@pytest.mark.slow
def test_two_jobs_share_a_machine_and_each_ends_with_all_its_ranks(started, tmp_path):
    endless = (*SEVEN_IMAGES, "devices=2", "epochs=100000")
    healthy, doomed, marker = tmp_path / "healthy", tmp_path / "doomed", tmp_path / "port"
    first = started(start_process(*endless, "model=brightest", "checkpoint_every=60", f"hydra.run.dir={healthy}"))
    second = started(start_process(*endless, "model=dies", f"model.marker={marker}", f"hydra.run.dir={doomed}"))
    wait_until(lambda: len(children_of(second)) == 2, second)
    doomed_ranks = children_of(second)
    wait_until((healthy / "model_best.pth.tar").exists, first)
    healthy_ranks = children_of(first)
    environment = (healthy_ranks[0] / "environ").read_text().split("\0")

    first.send_signal(signal.SIGTERM)
    stopped = finish(first, healthy)
    assert (stopped.code, stopped.summary["status"], stopped.summary["world_size"]) == (130, "interrupted", 2)
    assert stopped.output.count("Stopped and saved") == stopped.output.count("Device: ") == 1
    assert len(stopped.checkpoint()["rng"]) == 2

    failed = finish(second, doomed)
    assert failed.code == 1
    assert "Rank 1 was killed by SIGKILL" in failed.output and "Traceback" not in failed.output
    assert failed.checkpoint()["step"] == 3

    assert f"MASTER_PORT={marker.read_text()}" not in environment
    assert [rank.exists() for rank in (*healthy_ranks, *doomed_ranks)] == [False] * 4


@pytest.mark.slow
def test_a_sweep_runs_jobs_on_one_and_two_devices(run_cli, opened, is_simulated):
    if is_simulated or opened.kind == "mps" or (opened.kind != "cpu" and opened.api.device_count() < 2):
        pytest.skip("needs two cards")
    sweep = run_cli("-m", *ANY_MODEL, "model=lenet300", "sparse=prune", f"device={opened.kind}", "devices=2,1")
    assert sweep.code == 0, sweep.output
    with (sweep.folder / "results.csv").open(newline="") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["completed"] * 2
    two, one = (Run(0, "", path.parent) for path in sorted(sweep.folder.glob("*/checkpoint.pth.tar")))
    assert (two.summary["world_size"], one.summary["world_size"]) == (2, 1)
    assert_mostly_close(two.checkpoint()["state_dict"], one.checkpoint()["state_dict"], 1e-3)


def torchrun(*arguments, cwd):
    cwd.mkdir()
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", *arguments],
        cwd=cwd,
        env=os.environ | loopback | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
def test_two_torchrun_nodes_write_one_folder(started, run_cli, tmp_path):
    overrides = (*ANY_MODEL, "model=lenet300")
    with _reserved_port() as port:
        common = ("--nnodes=2", "--nproc-per-node=1", f"--master-port={port}", "-m", "runner", *overrides)
        nodes = [started(torchrun(f"--node-rank={node}", *common, cwd=tmp_path / f"node{node}")) for node in (0, 1)]
        first, second = (finish(node, None) for node in nodes)
    assert (first.code, second.code) == (0, 0), first.output + second.output
    (first.folder,) = (tmp_path / "node0/outputs").iterdir()
    assert not list((tmp_path / "node1").iterdir())
    assert "val loss" in first.output and "val loss" not in second.output
    assert first.summary["world_size"] == 2
    alone = completed(run_cli(*overrides))
    torch.testing.assert_close(first.checkpoint()["state_dict"], alone.checkpoint()["state_dict"])


@pytest.mark.slow
def test_every_rank_resumes_when_torchrun_restarts_them(started, run_cli, tmp_path):
    folder = tmp_path / "restarted"
    overrides = (*SEVEN_IMAGES, "model=dies", f"model.marker={tmp_path / 'died'}", f"hydra.run.dir={folder}")
    with _reserved_port() as port:
        flags = ("--nproc-per-node=2", "--max-restarts=1", f"--master-port={port}")
        run = completed(finish(started(torchrun(*flags, "-m", "runner", *overrides, cwd=tmp_path / "node")), folder))
    assert "Resuming at step" in run.output
    alone = completed(run_cli(*SEVEN_IMAGES, "model=brightest"))
    torch.testing.assert_close(run.checkpoint()["state_dict"], alone.checkpoint()["state_dict"])


def on_each_rank(*sources):
    """Work that needs no torch, so that the ranks start at once."""
    imports = "import os, threading, runner.errors as errors"
    return functools.partial(exec, f"{imports}; exec({sources!r}[int(os.environ['RANK'])])", {})


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        (("raise OSError('lost')", "raise errors.UserError('No data.')"), UserError, "^No data.$"),
        (("pass", "1 / 0"), RuntimeError, "(?s)Rank 1 failed.*ZeroDivisionError"),
        (("threading.Event().wait()", "os._exit(3)"), UserError, "Rank 1 exited with code 3"),
    ],
    ids=["a message wins", "a bug keeps its traceback", "a hung rank is ended"],
)
def test_the_cause_of_a_failure_reaches_the_launcher(monkeypatch, sources, error, message):
    if "wait" in sources[0]:
        monkeypatch.setattr(launch, "_GRACE_SECONDS", 0.1)
    with pytest.raises(error, match=message):
        run_on_ranks(on_each_rank(*sources), 2)


def test_ranks_end_when_their_launcher_is_killed(started):
    rank = "import os, time; os.write(1, b'up\\n'); time.sleep(600)"
    work = f"functools.partial(exec, {rank!r})"
    script = f"import functools; from runner.hardware.launch import run_on_ranks; run_on_ranks({work}, 2)"
    launcher = started(subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE))
    assert launcher.stdout.read(6) == b"up\nup\n"
    launcher.kill()
    assert launcher.communicate(timeout=PATIENCE)[0] == b""  # the pipe closes with the last rank


def test_devices_under_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"Remove devices=2.*--nproc-per-node"):
        run_on_ranks(int, 2)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"RANK": "x", "WORLD_SIZE": "2"}, "RANK=x in the environment is not a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "must be below WORLD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "without MASTER_ADDR"),
    ],
)
def test_a_broken_rank_environment_is_explained(monkeypatch, environment, cause):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(UserError, match=cause):
        Ranks.from_environment().connect(Device())
