"""Training on several ranks, with gloo on the loopback interface."""

import shutil

import pytest
import torch

from tests.hardware.kit import LEVELS
from tests.hardware.on_ranks import Command, run_commands
from tests.hardware.runs import (
    ANY_MODEL,
    MIDDLE_STEP,
    OWN_PROJECT,
    SEVEN_IMAGES,
    SHORT,
    STRATEGIES,
    completed,
    interrupted,
    trained_state,
)

# 41 images in batches of 16: the ranks' shares differ in size, and so does the last batch.
UNEVEN = ("dataset.train_samples=41", "epochs=2")
WITHOUT_BATCHNORM = (*ANY_MODEL, *UNEVEN, "model=lenet300", "accumulate=2", "clip_grad_norm=1.0")
SYNCHRONIZED = (*SHORT, *UNEVEN, "sync_batchnorm=true", "model.blocks=1")


def assert_same_training(run, expected):
    torch.testing.assert_close(trained_state(run), trained_state(expected), rtol=1e-3, atol=2e-5)
    for key in ("train_loss", "val_loss", "val_acc1"):
        ours, theirs = ([float(row[key]) for row in each.metrics] for each in (run, expected))
        assert ours == pytest.approx(theirs, rel=1e-4), key


@pytest.mark.parametrize("strategies", [("width", "depth", "compound"), ("prune", "lottery")], ids=["growth", "masks"])
def test_two_ranks_agree_at_every_level_and_resume_exactly(tmp_path, strategies):
    commands = {}
    for turn, strategy in enumerate(strategies):
        for level in LEVELS:
            overrides = (*SHORT, *STRATEGIES[strategy], f"amp={level}", "ema.decay=0.5")
            commands[strategy, level, "unbroken"] = Command(tmp_path / f"{strategy}_{level}", overrides)
            if level in LEVELS[turn % 2 :: 2]:
                folder = tmp_path / f"{strategy}_{level}_stopped"
                commands[strategy, level, "stopped"] = Command(folder, overrides, MIDDLE_STEP)
                commands[strategy, level, "resumed"] = Command(folder)
    runs = dict(zip(commands, run_commands(list(commands.values()), 2), strict=True))
    for (strategy, level, kind), run in runs.items():
        if kind == "stopped":
            assert (run.code, run.saved_steps) == (130, [0, 2, MIDDLE_STEP])
        else:
            assert (completed(run).summary["world_size"], run.summary["amp"]) == (2, level)
            unbroken = runs[strategy, level, "unbroken"]
            torch.testing.assert_close(trained_state(run), trained_state(unbroken), rtol=0, atol=0)


def test_one_rank_scores_four_of_seven(run_cli):
    summary = completed(run_cli(*SEVEN_IMAGES, "model=brightest")).summary
    assert (summary["val_acc1"], summary["val_samples"]) == (pytest.approx(100 * 4 / 7), 7)


@pytest.mark.parametrize("world_size", [2, 3])
def test_many_ranks_train_and_score_as_one_does(run_cli, tmp_path, world_size):
    with_dropout = (*OWN_PROJECT, *ANY_MODEL, "model=with_dropout")
    plain, synchronized, separate, seven, stopped, dropout, _, dropout_resumed, diverged = run_commands(
        [
            Command(tmp_path / "plain", WITHOUT_BATCHNORM),
            Command(tmp_path / "synchronized", SYNCHRONIZED),
            Command(tmp_path / "separate", (*SYNCHRONIZED, "sync_batchnorm=false")),
            Command(tmp_path / "seven", (*SEVEN_IMAGES, "model=brightest")),
            Command(tmp_path / "stopped", WITHOUT_BATCHNORM, stop_at=2),
            Command(tmp_path / "dropout", with_dropout),
            Command(tmp_path / "dropout_stopped", with_dropout, MIDDLE_STEP),
            Command(tmp_path / "dropout_stopped"),
            Command(tmp_path / "diverged", (*ANY_MODEL, "model=toy", "amp=O1", "optimizer.lr=1e30")),
        ],
        world_size,
    )
    alone = completed(run_cli(*WITHOUT_BATCHNORM))
    assert_same_training(completed(plain), alone)

    interrupted(stopped, 2)
    continued = completed(run_cli(f"resume={shutil.copytree(stopped.folder, tmp_path / 'on_one')}"))
    assert continued.summary["world_size"] == 1
    assert_same_training(continued, alone)

    assert_same_training(completed(synchronized), completed(run_cli(*SYNCHRONIZED)))
    assert completed(separate).summary["val_loss"] != pytest.approx(synchronized.summary["val_loss"], rel=1e-4)

    # Each rank has BatchNorm statistics of its own, and only one set is saved.
    scored = completed(
        run_cli("mode=eval", f"weights={separate.folder / 'checkpoint.pth.tar'}", "amp=O0", "device=cpu")
    )
    assert scored.summary["val_acc1"] == separate.summary["val_acc1"]
    assert scored.summary["val_loss"] == pytest.approx(separate.summary["val_loss"], rel=1e-5)

    assert (completed(seven).summary["val_acc1"], seven.summary["val_samples"]) == (pytest.approx(100 * 4 / 7), 7)

    torch.testing.assert_close(trained_state(completed(dropout_resumed)), trained_state(dropout), rtol=0, atol=0)
    generators = {state["cpu"].numpy().tobytes() for state in dropout.checkpoint()["rng"]}
    assert len(generators) == world_size

    assert diverged.code == 1
    assert "Training diverged" in diverged.summary["error"]
