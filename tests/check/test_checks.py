"""Single checks, on the CPU and in this process."""

import pytest
import torch

from runner import modes
from runner.check import run_one, steps
from runner.check.catalog import CHECKS
from runner.check.session import Session
from runner.check.steps import components
from runner.config.groups import OPTIMIZERS, STRATEGIES
from runner.config.load import load_config
from runner.training.live import LiveStage
from tests.support import printed_values


def session_on(kind, folder):
    session = Session({"device": {"kind": kind}, "seed": 0, "config_dir": None, "devices": 1}, folder)
    session.send = lambda **_: None
    return session


def result_of(session, name):
    return run_one(session, name, CHECKS[name])


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    session = session_on("cpu", tmp_path_factory.mktemp("check"))
    assert result_of(session, "device")["status"] == "passed"
    return session


def test_every_strategy_and_optimizer_has_a_check_that_can_be_planned(session):
    assert {f"sparse.{kind}" for kind in STRATEGIES} - CHECKS.keys() == {"sparse.none"}
    assert {f"optimizer.{kind}" for kind in OPTIMIZERS} - CHECKS.keys() == {"optimizer.sgd"}
    for name in (name for name in CHECKS if name.startswith("sparse.")):
        with session.open_run(*CHECKS[name].arguments) as run:
            parts = components(run)
            assert sum(stage.steps for stage in parts.plan(parts.facts())) == 9


def test_a_checks_config_is_the_command_lines(session, run_cli, tmp_path):
    settings = ("sparse=width", "sparse.epochs_each_stage=[1,1,-1]", "amp=O2", "optimizer=muon", "device=npu")
    small = "dataset=synthetic dataset.image_size=16 dataset.train_samples=96 dataset.val_samples=40 model.width=32"
    small += " model.blocks=2 batch_size=32 epochs=3 workers=0 scheduler=constant optimizer.lr=0.02"
    printed = run_cli("--cfg", "job", *settings, *small.split()).output
    assert load_config(session.values(*settings)) == load_config(printed_values(printed))


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a device that is absent")
def test_a_device_that_is_absent_fails_with_its_cure(tmp_path):
    result = result_of(session_on("mps", tmp_path), "device")
    assert result["status"] == "failed" and result["message"].endswith("Try device=cpu.")


@pytest.mark.parametrize("name", ["versions", "kernels.float32", "input.copied", "amp.overflow"])
def test_a_healthy_cpu_passes(session, name):
    result = result_of(session, name)
    assert result["status"] == "passed", result


@pytest.mark.parametrize("name", ["sparse.prune", pytest.param("sparse.channels", marks=pytest.mark.slow)])
def test_a_healthy_run_passes_and_one_that_steps_too_short_fails(session, monkeypatch, name):
    assert result_of(session, name)["status"] == "passed"
    step = LiveStage.train_step  # the references are made by now
    monkeypatch.setattr(LiveStage, "train_step", lambda self, batch, rate, at: step(self, batch, rate / 3, at))
    result = result_of(session, name)
    assert result["status"] == "failed" and "differs from the CPU's" in result["message"]


@pytest.mark.slow
def test_ranks_are_started_only_where_they_can_be(session, monkeypatch):
    counts = []
    monkeypatch.setattr(modes, "run_on_ranks", lambda work, count: counts.append(count) or work())
    assert result_of(session, "ranks")["status"] == "passed" and counts == [2, 1, 1]
    monkeypatch.setattr(session, "hardware", session.hardware._replace(kind="cuda", cards=1))
    assert result_of(session, "ranks")["message"] == "there is no second card"


@pytest.mark.slow
def test_timing_halves_a_batch_that_does_not_fit(session, monkeypatch):
    plain_step, tried = steps.plain_step, []

    def in_little_memory(device, dtype, channels_last, batch):
        tried.append(batch.size)
        if batch.size > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return plain_step(device, dtype, channels_last, batch)

    monkeypatch.setattr(steps, "plain_step", in_little_memory)
    monkeypatch.setattr(steps, "SIZES", ((4, 32),))
    monkeypatch.setattr(steps, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(session, "hardware", session.hardware._replace(fast_types=[]))
    result = result_of(session, "speed.float32.contiguous")
    assert (result["status"], result["batch_size"], tried) == ("passed", 2, [4, 2])
    quarter, half, full = (stage["step_flops"] for stage in result["stages"])
    # 4.09 G multiply-adds at 224 pixels, and three passes.
    assert full == pytest.approx(2 * 3 * 2 * 4.09e9 / 49, rel=0.03)
    assert (half / full, quarter / full) == pytest.approx((1 / 4, 1 / 16), rel=0.2)
