"""Training on several ranks, with gloo on the loopback interface."""

import shutil

import pytest
import torch

from tests.hardware.on_ranks import Command, run_commands
from tests.hardware.runs import (
    ANY_MODEL,
    MIDDLE_STEP,
    OWN_PROJECT,
    SEVEN_IMAGES,
    SHORT,
    STRATEGIES,
    assert_mostly_close,
    completed,
    interrupted,
    trained_state,
)

# 41 images in batches of 16: the ranks' shares differ in size, and so does the last batch.
UNEVEN = ("dataset.train_samples=41", "epochs=2")
WITHOUT_BATCHNORM = (*ANY_MODEL, *UNEVEN, "model=lenet300", "accumulate=2", "clip_grad_norm=1.0")
BRIGHTEST = (*SEVEN_IMAGES, "model=brightest")
SYNCHRONIZED = (*SHORT, *UNEVEN, "sync_batchnorm=true", "model.blocks=1")


def assert_same_training(run, expected):
    torch.testing.assert_close(trained_state(run), trained_state(expected), rtol=1e-3, atol=2e-5)
    for key in ("train_loss", "val_loss", "val_acc1"):
        ours, theirs = ([float(row[key]) for row in each.metrics] for each in (run, expected))
        assert ours == pytest.approx(theirs, rel=1e-4), key


@pytest.mark.slow
def test_two_ranks_agree_under_every_strategy_and_resume_exactly(tmp_path):
    # Growth and masks each meet every level. The first level of each strategy is also stopped and resumed.
    levels = {
        "width": ["O2", "O0"],
        "depth": ["O3"],
        "compound": ["O1"],
        "prune": ["O2", "O1"],
        "channels": ["O2"],
        "lottery": ["O3", "O0"],
    }
    commands = {}
    for strategy, (first, *others) in levels.items():
        overrides = (*SHORT, *STRATEGIES[strategy], "ema.decay=0.5")
        overrides += () if strategy in ("depth", "compound") else ("model.blocks=1",)
        for level in (first, *others):
            commands[strategy, level, "unbroken"] = Command(tmp_path / strategy / level, (*overrides, f"amp={level}"))
        folder = tmp_path / strategy / "stopped"
        commands[strategy, first, "stopped"] = Command(folder, (*overrides, f"amp={first}"), MIDDLE_STEP)
        commands[strategy, first, "resumed"] = Command(folder)
    runs = dict(zip(commands, run_commands(list(commands.values()), 2), strict=True))
    for (strategy, level, kind), run in runs.items():
        if kind == "stopped":
            assert (run.code, run.saved_steps) == (130, [0, 2, MIDDLE_STEP])
        else:
            assert (completed(run).summary["world_size"], run.summary["amp"]) == (2, level)
            unbroken = runs[strategy, level, "unbroken"]
            torch.testing.assert_close(trained_state(run), trained_state(unbroken), rtol=0, atol=0)


def assert_four_of_seven(run):
    assert (completed(run).summary["val_acc1"], run.summary["val_samples"]) == (pytest.approx(100 * 4 / 7), 7)


def test_one_rank_scores_four_of_seven(run_cli):
    assert_four_of_seven(run_cli(*BRIGHTEST))


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_several_ranks_train_and_score_as_one_does(run_cli, tmp_path, count):
    commands = [Command(tmp_path / "synchronized", SYNCHRONIZED), Command(tmp_path / "seven", BRIGHTEST)]
    synchronized, seven = run_commands(commands, count)
    assert_same_training(completed(synchronized), completed(run_cli(*SYNCHRONIZED)))
    assert_four_of_seven(seven)


@pytest.mark.slow
def test_two_ranks_train_score_stop_and_diverge_as_one_does(run_cli, tmp_path):
    with_dropout = (*OWN_PROJECT, *ANY_MODEL, "model=with_dropout")
    plain, synchronized, separate, seven, stopped, dropout, _, dropout_resumed, diverged = run_commands(
        [
            Command(tmp_path / "plain", WITHOUT_BATCHNORM),
            Command(tmp_path / "synchronized", SYNCHRONIZED),
            Command(tmp_path / "separate", (*SYNCHRONIZED, "sync_batchnorm=false")),
            Command(tmp_path / "seven", BRIGHTEST),
            Command(tmp_path / "stopped", WITHOUT_BATCHNORM, stop_at=2),
            Command(tmp_path / "dropout", with_dropout),
            Command(tmp_path / "dropout_stopped", with_dropout, MIDDLE_STEP),
            Command(tmp_path / "dropout_stopped"),
            Command(tmp_path / "diverged", (*ANY_MODEL, "model=toy", "amp=O1", "optimizer.lr=1e30")),
        ],
        2,
    )
    alone = completed(run_cli(*WITHOUT_BATCHNORM))
    assert_same_training(completed(plain), alone)

    interrupted(stopped, 2)
    continued = completed(run_cli(f"resume={shutil.copytree(stopped.folder, tmp_path / 'on_one')}"))
    assert continued.summary["world_size"] == 1
    assert_same_training(continued, alone)

    assert_same_training(completed(synchronized), completed(run_cli(*SYNCHRONIZED)))
    own, shared = (completed(run).checkpoint()["state_dict"]["stem.1.running_mean"] for run in (separate, synchronized))
    assert not torch.allclose(own, shared, rtol=0.01)

    # Each rank has BatchNorm statistics of its own, and only one set is saved.
    scored = completed(
        run_cli("mode=eval", f"weights={separate.folder / 'checkpoint.pth.tar'}", "amp=O0", "device=cpu")
    )
    assert scored.summary["val_acc1"] == separate.summary["val_acc1"]
    assert scored.summary["val_loss"] == pytest.approx(separate.summary["val_loss"], rel=1e-6)

    assert_four_of_seven(seven)

    torch.testing.assert_close(trained_state(completed(dropout_resumed)), trained_state(dropout), rtol=0, atol=0)
    generators = {state["cpu"].numpy().tobytes() for state in dropout.checkpoint()["rng"]}
    assert len(generators) == 2

    assert diverged.code == 1
    assert "Training diverged" in diverged.summary["error"]


@pytest.mark.slow
def test_timms_networks_train_on_two_ranks_as_on_one(run_cli, tmp_path):
    common = (
        *ANY_MODEL,
        "model=timm",
        "dataset.image_size=64",
        "epochs=1",
        "optimizer.lr=0.001",
        "sync_batchnorm=true",
    )
    names = ("test_efficientnet", "mobilenetv3_small_050", "regnetx_002")
    commands = [Command(tmp_path / name, (*common, f"model.name={name}")) for name in names]
    for command, run in zip(commands, run_commands(commands, 2), strict=True):
        ours, theirs = completed(run), completed(run_cli(*command.overrides))
        assert_mostly_close(ours.checkpoint()["state_dict"], theirs.checkpoint()["state_dict"], 1e-3)
        assert float(ours.metrics[0]["train_loss"]) == pytest.approx(float(theirs.metrics[0]["train_loss"]), rel=1e-3)
