"""The summary, the class table, the mistakes, `weights=` and the export all speak of the same model."""

import csv
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import runner
from runner.reporting.figures import ACCURACY
from runner.reporting.outcome import score_with_interval
from tests.hardware.runs import SHORT, STRATEGIES, completed, interrupted, stopping_at
from tests.support import TINY, assert_same_tensors

SCORES = ("val_acc1", "val_loss", "val_f1", "test_acc1", "test_loss")


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("objective", "part"), [("val_acc1", "state_dict"), ("ema_val_acc1", "ema")])
@pytest.mark.slow_after(1)
def test_everything_describes_the_chosen_model(run_cli, first_epoch_wins, objective, part):
    run = completed(run_cli(*TINY, "dataset.val_fraction=0.25", "ema.decay=0.5", f"objective={objective}"))
    best = run.checkpoint("model_best.pth.tar")
    assert (best["epoch"], run.summary["best_epoch"], run.summary["epochs"]) == (1, 1, 3)
    assert "The result is the model of epoch 1" in run.output
    assert_same_tensors(runner.load_model(run.folder).state_dict(), best[part])

    scored = run_cli("mode=eval", f"weights={run.folder}", "device=cpu", "amp=O0", "batch_size=16")
    assert [run.summary[key] for key in SCORES] == [scored.summary[key] for key in SCORES]
    assert run.summary["val_loss"] != float(run.metrics[-1]["val_loss"])
    assert rows_of(run.folder / "classes.csv") == rows_of(scored.folder / "classes.csv")
    held_out = [row for row in rows_of(run.folder / "mistakes.csv") if row["split"] != "train"]
    assert held_out == rows_of(scored.folder / "mistakes.csv")
    assert sum(row["split"] == "val" for row in held_out) == round(16 * (1 - run.summary["val_acc1"] / 100))

    exported = run_cli("mode=export", f"weights={run.folder}", "export.formats=[safetensors]", "export.val_samples=0")
    assert_same_tensors(safetensors.torch.load_file(exported.folder / "model.safetensors"), best[part])


@pytest.mark.slow
def test_a_run_that_goes_on_elsewhere_takes_its_best_model_along_or_chooses_anew(run_cli, first_epoch_wins, tmp_path):
    first = completed(run_cli(*TINY, "epochs=2"))
    moved = completed(run_cli(f"resume={first.folder}", "epochs=3", folder=tmp_path / "moved"))
    assert (moved.summary["best_epoch"], moved.summary["val_loss"]) == (1, first.summary["val_loss"])
    (first.folder / "model_best.pth.tar").unlink()
    anew = completed(run_cli(f"resume={first.folder}", "epochs=3"))
    assert (anew.summary["best_epoch"], anew.summary["val_loss"]) == (3, float(anew.metrics[-1]["val_loss"]))


def test_a_run_that_only_does_harm_keeps_its_starting_weights(run_cli):
    first = completed(run_cli(*TINY, "epochs=6"))
    harm = ("optimizer.lr=5", "scheduler=constant", "epochs=2", "batch_size=16", "device=cpu", "amp=O0")
    run = completed(run_cli(f"weights={first.folder}", *harm))
    assert max(float(row["val_acc1"]) for row in run.metrics) < first.summary["val_acc1"]
    assert run.summary["best_epoch"] == 0 and "No epoch was better than the starting weights" in run.output
    assert run.summary["val_acc1"] == run.summary["before"]["val_acc1"] == first.summary["val_acc1"]
    assert_same_tensors(*(runner.load_model(each.folder).state_dict() for each in (run, first)))


def test_a_cut_ends_with_before_and_after(run_cli):
    first = completed(run_cli(*TINY, "epochs=6"))
    run = completed(run_cli(f"weights={first.folder}", "sparse=channels", "optimizer.lr=0", "steps=1", "device=cpu"))
    before, after = run.summary["before"], run.summary
    assert (before["val_acc1"], before["params"]) == (first.summary["val_acc1"], first.summary["params"])
    assert before["flops"] == first.summary["train_flops"] / 3 / (6 * 64)
    assert after["flops"] <= before["flops"] / 2 and after["val_acc1"] < before["val_acc1"]
    assert f"{before['params']:,}" in run.output.partition("before")[2] and "It scores below" in run.output


@pytest.mark.parametrize("strategy", ["channels", pytest.param("prune", marks=pytest.mark.slow), "width"])
@pytest.mark.slow_after(1)
def test_a_run_that_stopped_short_of_its_size_is_not_taken_for_its_result(run_cli, strategy):
    with stopping_at(1):
        folder = interrupted(run_cli(*SHORT, *STRATEGIES[strategy]), 1).folder
    refused = run_cli("mode=export", f"weights={folder}")
    assert refused.code == 1 and f"resume={folder}" in refused.output and "checkpoint.pth.tar" in refused.output
    assert run_cli("mode=eval", f"weights={folder / 'checkpoint.pth.tar'}").code == 0


@pytest.fixture
def misfiled(tmp_path):
    """Red, green and blue noise, with one image of each colour in another's folder."""
    random, names = np.random.default_rng(0), ("=red", "green", "blue")
    for split, count in (("train", 20), ("val", 3)):
        for channel, name in enumerate(names):
            (tmp_path / "photos" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 150, (8, 8, 3)) + 100 * np.eye(3, dtype=int)[channel]
                Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"photos/{split}/{name}/{name}{number}.png")
    for name, other in zip(names, (*names[1:], names[0]), strict=True):
        shutil.move(tmp_path / f"photos/train/{name}/{name}7.png", tmp_path / "photos" / "train" / other)
    data = ("dataset=folder", f"dataset.root={tmp_path / 'photos'}", "dataset.image_size=8")
    plain = ("dataset.augment.crop=none", "dataset.augment.flip=false", "workers=0", "device=cpu", "amp=O0")
    return (*data, *plain, "model=mlp_bn", "optimizer=adam", "optimizer.lr=0.003", "batch_size=10")


def test_wrongly_filed_training_images_come_first_even_once_they_are_learnt_by_heart(run_cli, misfiled, tmp_path):
    run = completed(run_cli(*misfiled, "epochs=30", "label_smoothing=0", pictures=True))
    assert float(run.metrics[-1]["train_loss"]) < 0.03  # one wrong answer in 60 would cost more
    top = rows_of(run.folder / "mistakes.csv")[:3]
    assert list(top[0]) == ["path", "split", "label", "prediction", "probability"]
    assert {(row["path"], row["split"], row["label"], row["prediction"]) for row in top} == {
        (str(tmp_path / "photos/train/green/=red7.png"), "train", "green", "'=red"),
        (str(tmp_path / "photos/train/blue/green7.png"), "train", "blue", "green"),
        (str(tmp_path / "photos/train/=red/blue7.png"), "train", "'=red", "blue"),
    }
    assert Image.open(run.folder / "mistakes.png").width > 600


@pytest.mark.slow
def test_the_mistakes_outlive_a_stop(run_cli):
    whole = completed(run_cli(*TINY, "accumulate=2"))
    with stopping_at(6):
        folder = interrupted(run_cli(*TINY, "accumulate=2"), 6).folder
    resumed = completed(run_cli(f"resume={folder}"))
    tables = [run.checkpoint()["progress"]["mistakes"] for run in (whole, resumed)]
    assert len(tables[0]) > 10 and torch.allclose(*tables)


def test_a_score_on_few_samples_comes_with_its_interval():
    # Wilson's interval for 18 of 21 is 65.4 to 95.0, and for 9,000 of 10,000 it is 89.4 to 90.6.
    assert score_with_interval(ACCURACY, 100 * 18 / 21, 21) == "85.71% (likely between 65 and 95)"
    assert score_with_interval(ACCURACY, 90, 10_000) == "90.00%"


@pytest.mark.parametrize(
    "then", [(), ("sparse=channels",), ("sparse=resolution", "sparse.image_sizes=[4,8]"), ("amp=O2", "optimizer=adamw")]
)
@pytest.mark.slow_after(2)
def test_pruned_weights_stay_as_sparse_unless_asked(run_cli, then):
    pruned = completed(run_cli(*TINY, "epochs=1", "sparse=prune", "sparse.sparsity=0.8", "sparse.end_epoch=0.5"))
    more = (f"weights={pruned.folder}", "epochs=2", "batch_size=16", "device=cpu", "amp=O0")
    run = completed(run_cli(*more, *then))
    weights, masks = (run.checkpoint()[key] for key in ("state_dict", "masks"))
    assert masks.keys() == pruned.checkpoint()["masks"].keys() and run.summary["sparsity"] > 0.6
    assert all(torch.equal(weights[name] != 0, mask) for name, mask in masks.items())
    if not then:
        assert run.summary["sparsity"] == pruned.summary["sparsity"]
        dense = completed(run_cli(*more, "sparse=prune", "sparse.sparsity=0"))
        assert (dense.checkpoint()["state_dict"]["head.weight"] != 0).all()
