"""The sparse strategies at the amp levels, through the command line, on the device that `--device` names."""

import math

import pytest
import torch

from runner.training.engine import Engine
from runner.training.live import LiveStage
from tests.hardware.kit import LEVELS
from tests.hardware.runs import (
    ANY_MODEL,
    LAST_STEP,
    MIDDLE_STEP,
    SHORT,
    STRATEGIES,
    completed,
    interrupted,
    stopping_at,
)

FINAL_SPARSITY = {"prune": 0.5, "lottery": 0.75}
# Growth and masks each meet every level, and each strategy meets a half-precision model.
ON_THE_CPU = {
    "width": ["O0", "O2"],
    "depth": ["O1", "O3"],
    "compound": ["O2"],
    "prune": ["O0", "O3"],
    "channels": ["O1", "O3"],
    "lottery": ["O1", "O2"],
}
QUICK = {("width", "O2"), ("prune", "O3")}


def pytest_generate_tests(metafunc):
    """An accelerator gets every pair."""
    if metafunc.function is test_a_strategy_trains_at_a_level_and_resumes:
        levels = ON_THE_CPU if metafunc.config.getoption("--device") == "cpu" else dict.fromkeys(STRATEGIES, LEVELS)
        pairs = [(name, level) for name in STRATEGIES for level in levels[name]]
        marked = [pair if pair in QUICK else pytest.param(*pair, marks=pytest.mark.slow) for pair in pairs]
        metafunc.parametrize(("strategy", "level"), marked)


@pytest.fixture
def watched(monkeypatch):
    """Checks the live tensors after every step, and collects the types that each stage's weights had."""
    train_step, dtypes = LiveStage.train_step, {}

    def watching(self, *arguments):
        loss = train_step(self, *arguments)
        computing = dict(self.engine._model.named_parameters())
        for name, updated in self.engine.parameters.items():
            assert torch.equal(updated.detach().to(computing[name].dtype), computing[name]), name
            if updated.dim() > 1:
                dtypes.setdefault(self._state.progress.stage, set()).add((computing[name].dtype, updated.dtype))
        return loss

    monkeypatch.setattr(LiveStage, "train_step", watching)
    return dtypes


def test_a_strategy_trains_at_a_level_and_resumes(run_cli, device, watched, assert_repeats, strategy, level):
    overrides = (*SHORT, *STRATEGIES[strategy], f"amp={level}", f"device={device}", "ema.decay=0.5")
    overrides += () if strategy in ("depth", "compound") else ("model.blocks=1",)
    unbroken = completed(run_cli(*overrides))
    summary, checkpoint = unbroken.summary, unbroken.checkpoint()
    assert (summary["device"], summary["amp"], checkpoint["step"]) == (device, level, LAST_STEP)

    full, half = torch.float32, getattr(torch, summary["amp_dtype"])
    assert (half == full) == (level == "O0")
    expected = {"O0": (full, full), "O1": (full, full), "O2": (half, full), "O3": (half, half)}[level]
    assert watched == {stage: {expected} for stage in range(1 if strategy == "prune" else 3)}
    weights = checkpoint["state_dict"]
    assert {(tensor.device.type, tensor.dtype) for tensor in weights.values()} == {("cpu", full), ("cpu", torch.int64)}
    assert all(math.isfinite(float(row["val_loss"])) for row in unbroken.metrics)

    if strategy in FINAL_SPARSITY:
        kept = torch.cat([mask.flatten() for mask in checkpoint["masks"].values()])
        assert 1 - kept.float().mean().item() == pytest.approx(FINAL_SPARSITY[strategy], abs=1e-3)
        for name, mask in checkpoint["masks"].items():
            assert not weights[name][~mask].any() and not checkpoint["ema"][name][~mask].any()
    else:
        first, second, third = (stage["params"] for stage in summary["stages"])
        assert first > second > third if strategy == "channels" else first < second < third

    with stopping_at(MIDDLE_STEP):
        stopped = interrupted(run_cli(*overrides), MIDDLE_STEP)
    before = stopped.checkpoint()["state_dict"]["head.weight"]
    assert_repeats(completed(run_cli(f"resume={stopped.folder}")), unbroken)
    assert not torch.equal(before, weights["head.weight"])


@pytest.fixture
def spoil_losses(monkeypatch):
    """Makes the loss of the given steps NaN."""

    def arm(steps):
        train_step, backward = LiveStage.train_step, Engine.backward

        def spoiling(self, *arguments):
            factor = math.nan if self._state.progress.step + 1 in steps else 1.0
            self.engine.backward = lambda loss: backward(self.engine, loss * factor)
            return train_step(self, *arguments) * factor

        monkeypatch.setattr(LiveStage, "train_step", spoiling)

    return arm


@pytest.mark.parametrize(
    "strategy", ["width", *(pytest.param(it, marks=pytest.mark.slow) for it in ("prune", "lottery"))]
)
@pytest.mark.slow
def test_the_scale_and_the_masters_survive_stages_and_resume(run_cli, spoil_losses, strategy):
    spoil_losses({1, 4})
    with stopping_at(MIDDLE_STEP):
        stopped = interrupted(run_cli(*SHORT, *STRATEGIES[strategy], "amp=O2", "amp.dtype=bfloat16"), MIDDLE_STEP)
    run = completed(run_cli(f"resume={stopped.folder}"))
    logged = [(float(row["loss_scale"]), int(row["skipped_steps"])) for row in run.metrics]
    assert logged == [(2**15, 1), (2**14, 2), (2**14, 2)]
    head = run.checkpoint()["state_dict"]["head.weight"]
    assert (head != head.bfloat16().float())[head != 0].float().mean() > 0.9  # bits that the half model never held


def test_a_file_trained_at_o2_evaluates_at_o0(run_cli, device):
    run = completed(run_cli(*SHORT, "amp=O2", f"device={device}"))
    scored = completed(run_cli("mode=eval", f"weights={run.folder / 'checkpoint.pth.tar'}", "amp=O0", "device=cpu"))
    assert scored.summary["amp"] == "O0"
    assert scored.summary["val_loss"] == pytest.approx(run.summary["val_loss"], rel=0.03)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.slow_after(1)
def test_a_loss_that_stays_nan_stops_the_run_and_keeps_the_last_good_checkpoint(run_cli, spoil_losses, level):
    spoil_losses(range(3, 10_000))
    run = run_cli(*SHORT, f"amp={level}", "epochs=1000")
    assert (run.code, run.summary["status"], run.checkpoint()["step"]) == (1, "failed", 2)
    assert "Training diverged" in run.output and "at step 4" in run.output and "Traceback" not in run.output
    assert all(tensor.isfinite().all() for tensor in run.checkpoint()["state_dict"].values())


@pytest.mark.slow
def test_a_run_that_diverges_within_a_long_epoch_stops_soon_and_can_resume_more_gently(run_cli):
    run = run_cli(*ANY_MODEL, "model=toy", "dataset.train_samples=3200", "optimizer.lr=1e12", "epochs=1")
    assert (run.code, run.checkpoint()["step"]) == (1, 0), run.output
    assert "at step 50" in run.output
    assert completed(run_cli(f"resume={run.folder}", "optimizer.lr=0.01")).checkpoint()["step"] == 200


@pytest.mark.slow
def test_adam_at_o3_stays_finite_or_is_refused(run_cli):
    run = completed(run_cli(*SHORT, *STRATEGIES["prune"], "amp=O3", "optimizer=adam"))
    assert all(tensor.isfinite().all() for tensor in run.checkpoint()["state_dict"].values())
    refused = run_cli(*SHORT, "amp=O3", "amp.dtype=float16", "optimizer=adam")
    assert refused.code == 1
    assert "round to zero" in refused.output and "amp.master_weights=true" in refused.output
