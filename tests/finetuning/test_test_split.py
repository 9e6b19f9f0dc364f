"""Data that has a test split and no validation split: its scores choose nothing."""

import shutil

import pytest
import yaml

from tests.hardware.runs import completed

pytestmark = pytest.mark.usefixtures("first_epoch_wins")


@pytest.fixture
def only_test(uneven, tmp_path):
    root = next(it for it in uneven if it.startswith("dataset.root=")).partition("=")[2]
    shutil.copytree(root, tmp_path / "photos")
    (tmp_path / "photos" / "val").rename(tmp_path / "photos" / "test")
    return (*uneven, f"dataset.root={tmp_path / 'photos'}")


def test_the_last_model_is_the_result(run_cli, only_test, uneven):
    run = completed(run_cli(*only_test))
    assert (run.summary["best_epoch"], run.checkpoint("model_best.pth.tar")["epoch"]) == (3, 3)
    assert run.checkpoint()["train_samples"] == 32 and "on 15 test images" in run.output
    assert completed(run_cli(*uneven)).summary["best_epoch"] == 1


def test_early_stopping_holds_training_images_out(run_cli, only_test):
    run = completed(run_cli(*only_test, "early_stopping.patience=1"))
    assert "dataset.val_fraction=0.1" in run.output
    assert yaml.safe_load((run.folder / ".hydra/config.yaml").read_bytes())["dataset"]["val_fraction"] == 0.1
    assert (run.summary["epochs"], run.summary["val_samples"] + run.checkpoint()["train_samples"]) == (2, 32)
    scored = run_cli("mode=eval", f"weights={run.folder}", "device=cpu", "amp=O0")
    assert all(scored.summary[key] == run.summary[key] for key in ("val_samples", "val_acc1", "test_acc1"))


@pytest.mark.slow
def test_a_sweep_chooses_on_training_images_unless_only_its_seed_varies(run_cli, only_test):
    sweep = run_cli("-m", *only_test, "epochs=1", "optimizer.lr=0.1,0.2")
    assert sweep.code == 0 and sweep.output.count("dataset.val_fraction=0.1") == 2 and "test acc" in sweep.output
    assert run_cli(f"resume={sweep.folder}").output.count("Already completed") == 2
    assert "val_fraction" not in run_cli("-m", *only_test, "epochs=1", "seed=0,1").output


@pytest.mark.slow
def test_a_sweep_on_test_scores_names_no_winner(run_cli, only_test):
    sweep = run_cli("-m", *only_test, "epochs=1", "optimizer.lr=0.1,0.2", "dataset.val_fraction=0")
    assert "these are test scores" in sweep.output and "Best:" not in sweep.output and "First row" not in sweep.output


def test_a_model_that_has_seen_every_training_image_leaves_nothing_to_choose_by(run_cli, only_test):
    folder = completed(run_cli(*only_test, "epochs=1")).folder
    for command in (f"weights={folder}", f"resume={folder}"):
        refused = run_cli(command, "epochs=3", "early_stopping.patience=1")
        assert refused.code == 1 and "test data must not choose" in refused.output
    assert {line.split(",")[1] for line in (folder / "mistakes.csv").read_text().splitlines()[1:]} <= {"train", "test"}


@pytest.mark.slow
def test_test_data_does_not_steer_a_search_from_trained_weights(run_cli, only_test):
    start = f"weights={completed(run_cli(*only_test, 'epochs=1')).folder}"
    search = ("-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "optimizer.lr=interval(0.01,0.1)")
    refused = run_cli(*search, start, "epochs=1")
    assert refused.code == 1 and "test data must not choose" in refused.output
