"""Scores by class, against scikit-learn's, and class weights."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import runner
from runner.data.source import Batch
from runner.tasks.classification import Classification, class_weights
from runner.tasks.distillation import Distillation
from runner.training.evaluation import class_averages, count_pairs
from tests.hardware.runs import completed

PAIRS = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=40)


def theirs(true, predicted):
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):
        balanced = metrics.balanced_accuracy_score(true, predicted)
    return {"balanced_acc1": 100 * balanced, "f1": 100 * metrics.f1_score(true, predicted, average="macro")}


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None)
@given(PAIRS)
def test_the_averages_are_scikit_learns(pairs):
    assert class_averages(count_pairs(torch.tensor(pairs))) == pytest.approx(theirs(*zip(*pairs, strict=True)))


def assert_scored_as_scikit_learn(run, model, uneven):
    from sklearn import metrics

    files = sorted(Path(uneven[1].partition("=")[2], "val").glob("*/*.png"))
    names = sorted({file.parent.name for file in files})
    pixels = (np.stack([Image.open(file) for file in files]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    predicted = model(torch.tensor(pixels).float().permute(0, 3, 1, 2)).argmax(1).tolist()
    true = [names.index(file.parent.name) for file in files]
    assert len(set(predicted)) > 1 and predicted != true
    assert {key: run.summary[f"val_{key}"] for key in ("balanced_acc1", "f1")} == pytest.approx(theirs(true, predicted))
    precision, recall, _, samples = metrics.precision_recall_fscore_support(true, predicted, zero_division=0)
    with (run.folder / "classes.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == ["'=ant", "bee", "cat", "dog"]
    for column, expected in (("samples", samples), ("recall", 100 * recall), ("precision", 100 * precision)):
        assert [float(row[column] or 0) for row in rows] == pytest.approx(expected)
    assert f"{names[recall.argmin()]} ({round(recall.min() * samples[recall.argmin()])} of" in run.output


@pytest.mark.slow
def test_training_and_scoring_show_each_class(run_cli, uneven):
    run = completed(run_cli(*uneven, "epochs=6", pictures=True))
    last = run.folder / "checkpoint.pth.tar"
    scored = completed(run_cli("mode=eval", f"weights={last}", "workers=0", "amp=O0", pictures=True))
    for each in (run, scored):
        assert_scored_as_scikit_learn(each, runner.load_model(last), uneven)
        assert Image.open(each.folder / "confusion.png").width > 300
    assert float(run.metrics[-1]["val_f1"]) == pytest.approx(run.summary["val_f1"])


@pytest.mark.slow
def test_every_control_holds_on_two_ranks(run_cli, uneven):
    controls = ("task.class_weights=balanced", "freeze=[stem]", "objective=val_loss", "early_stopping.patience=8")
    run = completed(run_cli(*uneven, *controls, "epochs=40", "devices=2"))
    assert_scored_as_scikit_learn(run, runner.load_model(run.folder), uneven)
    losses = [float(row["val_loss"]) for row in run.metrics]
    assert run.summary["best_epoch"] == losses.index(min(losses)) + 1 == len(losses) - 8
    still = completed(run_cli(*uneven, "epochs=1", "optimizer.lr=0")).checkpoint()["state_dict"]
    assert torch.equal(run.checkpoint()["state_dict"]["stem.0.weight"], still["stem.0.weight"])


@pytest.mark.slow
def test_balanced_weights_are_scikit_learns():
    from sklearn.utils.class_weight import compute_class_weight

    expected = compute_class_weight("balanced", classes=np.array([0, 1, 3]), y=np.repeat([0, 1, 3], [9, 2, 4]))
    assert class_weights("balanced", "abcd", np.array([9, 2, 0, 4])) == pytest.approx(np.insert(expected, 2, 0))


def test_a_weight_counts_a_sample_so_many_times():
    torch.manual_seed(0)
    logits, teacher, labels = torch.randn(3, 3), torch.randn(3, 3), torch.tensor([0, 1, 2])
    repeated = torch.tensor([0, 0, 2])
    for make in (Classification, Distillation):
        plain, weighted = make(label_smoothing=0.1), make(label_smoothing=0.1)
        weighted.class_weights = torch.tensor([2.0, 0.0, 1.0])
        if make is Distillation:
            plain.learn_from(lambda inputs: inputs, 0), weighted.learn_from(lambda inputs: inputs, 0)
        expected = plain.loss(logits[repeated], Batch(teacher[repeated], labels[repeated], 3))
        for targets in (labels, torch.eye(3)):  # the second as after mixup
            torch.testing.assert_close(weighted.loss(logits, Batch(teacher, targets, 3)), expected)


@pytest.mark.slow
def test_a_run_weighs_by_its_training_images_however_a_batch_is_split(run_cli, uneven):
    linear = (*(it for it in uneven if not it.startswith("model.")), "model=lenet300", "epochs=1", "optimizer.lr=0.01")
    settings = (["task.class_weights=balanced"], ["task.class_weights=[0.5,1,1.3333333,4]", "accumulate=2"], [])
    balanced, listed, plain = (completed(run_cli(*linear, *it)).checkpoint()["state_dict"] for it in settings)
    torch.testing.assert_close(balanced, listed)
    assert not any(torch.allclose(balanced[name], plain[name]) for name in plain)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("[1,2]", "2 numbers for 4 classes. Give one for each, in this order: =ant, bee, cat, dog"),
        ("[0,0,0,0]", "a number above 0"),
        ("[]", "a number above 0"),
        ("[1,-1,1,1]", "at least 0"),
        ("balance", "Did you mean balanced?"),
    ],
)
@pytest.mark.slow_after(2)
def test_wrong_class_weights_are_refused(run_cli, uneven, weights, message):
    run = run_cli(*uneven, f"task.class_weights={weights}")
    assert run.code == 1 and message in run.output
