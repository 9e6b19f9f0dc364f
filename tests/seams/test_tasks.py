import csv
import math

import numpy as np
import onnxruntime
import pytest
import torch

from runner.data.source import Batch
from runner.sweeps.job import _score
from runner.tasks.classification import Classification
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.seams.kit import PROJECT, SUMS, column
from tests.support import ROOT, TINY, assert_same_tensors

BYTES = ("--config-dir", ROOT / "examples" / "language_model", "recipe=bytes", "model.width=16", "dataset.context=8")


@pytest.fixture
def language(tmp_path):
    """Six steps an epoch."""
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 19)
    return (*BYTES, f"dataset.root={tmp_path / 'text.txt'}", "epochs=3", "optimizer.lr=0.02", "device=cpu", "amp=O0")


@pytest.mark.slow
def test_a_language_model_grows_in_depth_resumes_exactly_and_scores(run_cli, language):
    growing = (*language, "sparse=depth", "sparse.epochs_each_stage=[1,1,-1]", "ema.decay=0.5")
    whole = completed(run_cli(*growing, pictures=True))
    block = 2 * 32 + (16 * 48 + 48) + (16 * 16 + 16) + (16 * 64 + 64) + (64 * 16 + 16)
    rest = 256 * 16 + 8 * 16 + 32 + 16 * 256 + 256
    assert column(whole, "params") == [rest + block, rest + 2 * block, rest + 4 * block]
    bits = column(whole, "val_bits_per_byte")
    assert bits == pytest.approx([loss / math.log(2) for loss in column(whole, "val_loss")])
    assert bits[-1] < 5 < 8  # of guessing
    assert float(whole.metrics[1]["val_bits_per_byte_after_change"]) == pytest.approx(bits[0], abs=1e-4)
    assert (whole.folder / "curves.png").exists() and "val_acc1" not in whole.metrics[0]

    with stopping_at(8):
        broken = interrupted(run_cli(*growing), 8)
    completed(run_cli(f"resume={broken.folder}"))
    assert_same_tensors(broken.checkpoint()["state_dict"], whole.checkpoint()["state_dict"])
    assert column(broken, "train_loss") == pytest.approx(column(whole, "train_loss"))
    scored = completed(run_cli(*language, "mode=eval", f"weights={whole.folder}"))
    assert scored.summary["val_bits_per_byte"] == pytest.approx(whole.summary["best_bits_per_byte"])


@pytest.mark.slow
def test_a_sweep_ranks_by_the_tasks_own_figure_with_the_smallest_first(run_cli, language):
    sweep = run_cli("-m", *language, "epochs=1", "optimizer.lr=0,0.02")
    assert sweep.code == 0, sweep.output
    assert "optimizer.lr=0.02" in sweep.output.partition("Best:")[2] and "val bits per byte" in sweep.output
    idle, trained = csv.DictReader((sweep.folder / "results.csv").read_text().splitlines())
    assert float(trained["val_bits_per_byte"]) < 7 < float(idle["val_bits_per_byte"])


@pytest.mark.parametrize(
    ("objective", "status", "returned"),
    [(None, "completed", -2), ("val_loss", "completed", 3), ("params", "completed", 5), (None, "failed", -math.inf)],
)
def test_a_search_is_steered_towards_the_better_figure(objective, status, returned):
    summary = {"status": status, "val_distance": 2, "val_loss": 3, "params": 5}
    assert _score(objective, summary | {"metrics": [{"name": "distance", "smaller_is_better": True}]}) == returned


@pytest.mark.parametrize("more", [(), ("accumulate=2",), ("devices=2",), ("amp=O2", "amp.dtype=float16")])
@pytest.mark.slow_after(1)
def test_dictionaries_of_integers_and_floats_are_scored_once_each(run_cli, more):
    run = completed(run_cli(*SUMS, "optimizer.lr=0", *more))
    # The held-out digits are 0 1 2 3 4 0 1, and the training ones go on to 3.
    figures = [run.summary["val_distance"], run.summary["val_loss"], *column(run, "train_loss")]
    assert figures == pytest.approx([11 / 7, 31 / 7, 74 / 14, 74 / 14], rel=1e-3)
    assert run.summary["val_samples"] == 7


def test_the_best_checkpoint_follows_a_headline_that_should_fall(run_cli):
    run = completed(run_cli(*SUMS, "epochs=3", "optimizer.momentum=0", "dataset.val_fraction=0.3"))
    first, second, third = column(run, "val_distance")
    assert first > second > third == run.summary["best_distance"]
    assert run.checkpoint("model_best.pth.tar")["epoch"] == 3
    assert (run.summary["val_samples"], run.summary["test_samples"]) == (4, 7)


@pytest.mark.slow
def test_such_a_model_is_planned_and_exported(run_cli):
    assert completed(run_cli(*SUMS, "mode=plan")).summary["plan"][0]["params"] == 5
    run = completed(run_cli(*SUMS))
    export = completed(run_cli(*PROJECT, "task=regression", "model=adder", "mode=export", f"weights={run.folder}"))
    session = onnxruntime.InferenceSession(export.folder / "model.onnx")
    [answer] = session.run(None, {"digit": np.array([3]), "offset": np.array([[0.5]], np.float32)})
    assert answer == pytest.approx(run.checkpoint("model_best.pth.tar")["state_dict"]["values.weight"][3].item() + 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*SUMS, "objective=val_distanse"), "Did you mean val_distance?"),
        ((*TINY, "objective=val_distance"), "objective=val_distance is not a figure"),
        ((*SUMS, "label_smoothing=0.1"), "Regression takes no label_smoothing"),
        ((*SUMS, "dataset.augment.flip=true"), "dataset.augment is for images"),
        ((*SUMS, "model=toy"), "keyword arguments digit, offset"),
        ((*SUMS, "task._target_=parts.Adder"), "must give a runner.tasks.base.Task, not Adder"),
    ],
)
@pytest.mark.slow_after(2)
def test_what_does_not_suit_the_task_is_refused(run_cli, arguments, message):
    run = run_cli(*arguments)
    assert (run.code, message in run.output, "Traceback" in run.output) == (1, True, False), run.output
    assert not (run.folder / "checkpoint.pth.tar").exists()


def test_a_weights_file_never_chooses_the_task(run_cli):
    run = completed(run_cli(*SUMS))
    scored = run_cli(*PROJECT, "model=adder", "dataset=sums", "mode=eval", f"weights={run.folder}")
    assert scored.code == 1 and "its own task class, parts.Regression" in scored.output


def test_classification_ranks_and_counts():
    logits = torch.tensor([[1.0, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1], [6, 5, 4, 3, 2, 1]]).log()
    task, batch = Classification(label_smoothing=0.5), Batch(logits, torch.tensor([5, 4, 5]), 3)
    labels, probabilities = task.predict(logits)
    assert labels[0].tolist() == [5, 4, 3, 2, 1]
    assert probabilities[0].tolist() == pytest.approx([6 / 21, 5 / 21, 4 / 21, 3 / 21, 2 / 21])
    unsmoothed = -math.log(6 / 21 * 2 / 21 * 1 / 21) / 3
    expected = {"acc1": 100 / 3, "acc5": 200 / 3, "loss": unsmoothed}
    assert task.figures(task.measure(logits, batch), 3) == pytest.approx(expected)
    assert task.loss(logits, batch).item() == pytest.approx((unsmoothed - math.log(720 / 21**6) / 6) / 2)
