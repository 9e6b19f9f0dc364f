"""The machine's limits, odd places and Slurm give a message or the right result, and never a traceback."""

import errno
import os
import resource
import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from runner import cli
from runner.data.resident import DeviceImages
from runner.errors import UserError
from runner.hardware.base import Device
from runner.run import slurm
from runner.training.live import LiveStage
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.support import ROOT, TINY, Run, without_pictures


def refused(run, message):
    assert (run.code, message in run.output, "Traceback" in run.output) == (1, True, False), run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("devices=1000", "at most 256"),
        ("model.blocks=1000000", "at most 1000"),
        ("sparse=lottery sparse.rounds=100000000", "at most 1000"),
        ("scheduler=step scheduler.gamma=1e200", "above 1e+38"),
        ("scheduler=step scheduler.gamma=100 scheduler.step_size=0.1", "over 1e30 times"),
        ("dataset.augment.repeats=1000000000000000000000", "above 1e+12"),
        ("model.width=1000000", "Out of memory"),
        ("~scheduler", "scheduler=constant"),
    ],
)
@pytest.mark.slow_after(3)
def test_an_absurd_value_is_refused(run_cli, arguments, message):
    run = run_cli(*TINY, *arguments.split())
    refused(run, message)
    assert not (run.folder / "checkpoint.pth.tar").exists()


def test_a_model_larger_than_memory_is_refused_before_it_is_written_to(run_cli):
    with mock.patch("runner.models.blank.physical_memory", return_value=100_000):
        refused(run_cli(*TINY), "the model's size")


def test_a_later_stage_that_cannot_fit_fails_before_the_first_step(run_cli):
    train_step = LiveStage.train_step

    def on_a_small_card(self, *arguments):
        if self.cost.params > 10_000:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return train_step(self, *arguments)

    with mock.patch.object(LiveStage, "train_step", on_a_small_card):
        run = run_cli(*TINY, "sparse=width", "sparse.epochs_each_stage=[2,1]")
    refused(run, "Raise accumulate")
    refused(run, "device.data_share=0")
    assert run.summary["steps"] == 0 and not (run.folder / "checkpoint.pth.tar").exists()


def test_a_later_stage_is_tried_beside_the_dataset_that_will_share_its_card(run_cli):
    with (
        mock.patch.object(Device, "room_for_data", 10**9),
        mock.patch("runner.data.batches.DeviceImages", wraps=DeviceImages) as placed,
        mock.patch.object(LiveStage, "train_step", side_effect=MemoryError),
    ):
        run = run_cli(*TINY, "sparse=width", "sparse.epochs_each_stage=[2,1]")
    assert "Trying a step" in run.output and [len(call.args[0]) for call in placed.call_args_list] == [64, 20]


@pytest.fixture
def file_size_limit():
    """Writes past it fail in mid-file, as on a full disk."""
    previous, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda size=previous[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, previous)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("room", [0, 20_000])
@pytest.mark.parametrize("when", ["start", "step", "resume", "sweep"])
@pytest.mark.slow_after(1)
def test_a_full_disk_is_one_line_and_costs_nothing_that_was_saved(tmp_path, capsys, file_size_limit, when, room):
    folder, train_step = tmp_path / "run", LiveStage.train_step
    arguments = [*TINY, "log_every=1", f"hydra.run.dir={folder}", *(["-m", "seed=0,1"] * (when == "sweep"))]

    def filling(self, *arguments):
        if self._state.progress.step == 5:
            file_size_limit(room)
        return train_step(self, *arguments)

    with without_pictures():
        if when == "resume":
            with stopping_at(5):
                cli.main(arguments)
            arguments = [f"resume={folder}"]
        if when != "step":
            file_size_limit(room)
        with mock.patch.object(LiveStage, "train_step", filling):
            code = cli.main(arguments)
        file_size_limit()
        errors = capsys.readouterr().err
        assert (code, os.strerror(errno.EFBIG) in errors, "Traceback" in errors) == (1, True, False), errors
        assert not list(folder.rglob("*.partial"))
        if when in ("step", "resume"):
            assert len(errors.splitlines()) == 1
            assert cli.main([f"resume={folder}"]) == 0 and len(Run(0, "", folder).metrics) == 3


def test_a_read_only_disk_is_one_line(run_cli):
    with stopping_at(5):
        run = interrupted(run_cli(*TINY), 5)
    with mock.patch("os.mkdir", side_effect=OSError(errno.EROFS, "Read-only file system", "there")):
        refused(run_cli(*TINY), "Read-only file system")
    with mock.patch("os.open", side_effect=OSError(errno.EROFS, "Read-only file system", "there")):
        refused(run_cli(f"resume={run.folder}"), "Read-only file system")


@pytest.mark.parametrize("name", ["cost ${x}", os.fsdecode(b"caf\xe9")])
@pytest.mark.slow
def test_a_run_stops_and_resumes_under_any_working_folder(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with without_pictures():
        with stopping_at(5):
            assert cli.main(list(TINY)) == 130
        [folder] = (tmp_path / name / "outputs").iterdir()
        assert cli.main([f"resume=outputs/../outputs/{folder.name}"]) == 0
        assert cli.main(["mode=eval", "device=cpu", f"weights=outputs/{folder.name}"]) == 0
        assert cli.main(["-m", *TINY, "epochs=1", "seed=0,1"]) == 0
    assert Run(0, "", folder).summary["steps"] == 12 and list(folder.glob("tensorboard/events*"))


def test_typed_paths_start_from_the_launch_folder_under_chdir(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "runner" / "data")
    trial = ("model=lenet300", "epochs=1", "limit_train_batches=1", "limit_val_batches=1", "device=cpu")
    run = completed(
        run_cli(*trial, "dataset=mnist", "dataset.root=sample", "dataset.download=false", "hydra.job.chdir=true")
    )
    assert run.checkpoint()["train_samples"] == 6000


def test_a_runs_own_config_is_not_taken_for_a_folder_of_options(run_cli):
    run = completed(run_cli(*TINY, "epochs=1"))
    refused(run_cli("--config-dir", run.folder / ".hydra"), "resume=FOLDER")


def test_small_comforts(run_cli, tmp_path, monkeypatch, capfd):
    for group, text in {"recipes": 'epochs: "2"', "amp": "_target_: runner.hardware.precision.Precision"}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(text)
    unnamed = [it for it in TINY if not it.startswith(("epochs", "amp"))]
    assert completed(run_cli("--config-dir", tmp_path, *unnamed, "recipe=mine", "amp=mine")).summary["epochs"] == 2
    monkeypatch.setenv("COMP_LINE", "runner recipe=toy_")
    cli.main(["-sc", "query=bash"])
    assert capfd.readouterr().out.split() == ["recipe=toy_depth", "recipe=toy_width"]


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=0,1"]])
@pytest.mark.slow_after(1)
def test_a_requeued_slurm_job_resumes_each_of_its_commands(tmp_path, monkeypatch, capsys, sweep):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first, second = [*TINY, "epochs=1"], [*TINY, *sweep]
    with without_pictures():
        assert cli.main(first) == 0
        with stopping_at(6):
            assert cli.main(second) == 130
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        capsys.readouterr()
        assert (cli.main(first), cli.main(second)) == (0, 0)
    output = capsys.readouterr().out
    assert "Already completed" in output and "Resuming at step 6" in output
    assert len(list((tmp_path / "outputs").iterdir())) == 2


@pytest.mark.slow
def test_a_requeued_job_goes_back_to_an_earlier_file_only_once(run_cli, monkeypatch):
    earlier = completed(run_cli(*TINY, "sparse=width", "epochs=3")).folder / "stage_0.pth.tar"
    start = torch.load(earlier)["step"]
    # Each job has been requeued before it ever began. The second is another job, so it goes back again.
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    for job, resumed_at in (("7", start), ("7", start + 1), ("7", start + 2), ("8", start)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        with stopping_at(resumed_at + 1):
            assert f"Resuming at step {resumed_at}" in interrupted(run_cli(f"resume={earlier}"), resumed_at + 1).output


STEP = {"JOB_ID": "7", "STEP_ID": "2", "STEP_NUM_TASKS": "11", "PROCID": "9", "LOCALID": "1", "NODEID": "2"}
STEP |= {"STEP_TASKS_PER_NODE": "4(x2),3", "STEP_NODELIST": "gpu[03-04,09],cpu1"}
RANKS = {"RANK": "9", "WORLD_SIZE": "11", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": "gpu03"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, RANKS),
        (STEP | {"GPUS_PER_TASK": "1"}, RANKS | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}),
        ({"NTASKS": "4", "PROCID": "0"}, {}),  # a batch script itself
        (STEP | {"STEP_NUM_TASKS": "1"}, {}),
    ],
)
def test_slurms_variables_become_torchruns(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with slurm.tasks_as_ranks():
        assert {name: os.environ[name] for name in RANKS if name in os.environ} == expected
    assert "RANK" not in os.environ


def test_a_task_that_cannot_find_the_others_never_trains_alone(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    with pytest.raises(UserError, match="torchrun"), slurm.tasks_as_ranks():
        pass


@pytest.mark.slow
def test_two_tasks_train_one_run(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    step = STEP | {"STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "2", "NODEID": "0", "STEP_NODELIST": "127.0.0.1"}
    common = os.environ | {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    common |= {f"SLURM_{name}": value for name, value in step.items()}
    command = [sys.executable, "-m", "runner", *TINY, "epochs=1"]
    environments = [common | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    tasks = [subprocess.Popen(command, cwd=tmp_path, env=environment) for environment in environments]
    assert [task.wait(timeout=180) for task in tasks] == [0, 0]
    [folder] = (tmp_path / "outputs").iterdir()
    assert Run(0, "", folder).summary["world_size"] == 2
