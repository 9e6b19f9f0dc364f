import shutil

import pytest
import torch

from runner.sparse.channels.allocation import Taylor
from tests.hardware.runs import SHORT, completed, interrupted, stopping_at, trained_state
from tests.seams.kit import column

MODEL = (*SHORT, "model.blocks=1")
ON_CPU = ("preset=none", "batch_size=16", "workers=0", "device=cpu", "amp=O0", "optimizer.lr=0.02")


@pytest.fixture
def pruned(run_cli):
    return completed(run_cli(*MODEL, "sparse=channels", "epochs=2"))


def shapes(run):
    return {name: tensor.shape for name, tensor in run.checkpoint()["state_dict"].items()}


def test_trained_weights_are_cut_before_the_first_step(run_cli):
    dense = completed(run_cli(*MODEL, "epochs=1"))
    run = completed(run_cli(f"weights={dense.folder}", *ON_CPU, "sparse=channels", "sparse.flops=0.3", "epochs=2"))
    shares = [flops / dense.summary["train_flops"] for flops in column(run, "train_flops")]
    assert shares == pytest.approx([run.summary["flops_kept"]] * 2) and 0.27 < shares[0] <= 0.3
    assert float(run.metrics[0]["val_acc1_before_change"]) == pytest.approx(dense.summary["val_acc1"])
    # Ranking takes gradients, but must not count as training.
    assert run.checkpoint()["state_dict"]["stem.1.num_batches_tracked"] == 2 + 4


@pytest.mark.slow
def test_ranking_outlasts_a_loss_scale_that_starts_too_high(run_cli, monkeypatch):
    overflows, score = [], Taylor.with_gradients

    def watched(self, step, skipped):
        overflows.append(bool(skipped))
        score(self, step, skipped)

    monkeypatch.setattr(Taylor, "with_gradients", watched)
    monkeypatch.setattr("runner.hardware.scaling.INITIAL_SCALE", 2.0**24)
    half = ("amp=O2", "amp.dtype=float16", "amp.loss_scale=dynamic", "sparse.score_batches=1")
    assert completed(run_cli(*MODEL, *half, "sparse=channels", "sparse.start_epoch=0")).summary["flops_kept"] <= 0.5
    assert overflows[0]
    assert overflows.count(False) == 1


@pytest.mark.parametrize(
    "strategy",
    [
        ("sparse=none",),
        ("sparse=prune",),
        ("sparse=lottery", "sparse.rounds=1", "sparse.reinit_rounds=[1]"),
        ("sparse=resolution", "sparse.image_sizes=[4,8]"),
    ],
)
@pytest.mark.slow
def test_a_cut_model_trains_on_in_its_shape_and_resumes_without_its_file(run_cli, pruned, strategy):
    command = (f"weights={pruned.folder}", *ON_CPU, *strategy, "epochs=2")
    unbroken = completed(run_cli(*command))
    assert shapes(unbroken) == shapes(pruned)
    with stopping_at(1):
        stopped = interrupted(run_cli(*command), 1)
    shutil.rmtree(pruned.folder)
    completed(run_cli(f"resume={stopped.folder}"))
    torch.testing.assert_close(trained_state(stopped), trained_state(unbroken), rtol=0, atol=0)
    scored = completed(run_cli("mode=eval", f"weights={stopped.folder / 'checkpoint.pth.tar'}", *ON_CPU))
    assert scored.summary["val_loss"] == pytest.approx(unbroken.summary["val_loss"])


@pytest.mark.slow
def test_a_cut_model_is_cut_again_gets_other_classes_or_grows_back(run_cli, pruned):
    start = (f"weights={pruned.folder}", *ON_CPU, "epochs=1")
    again = completed(run_cli(*start, "sparse=channels", "sparse.flops=0.8"))
    assert 0.7 < again.summary["train_flops"] / column(pruned, "train_flops")[-1] <= 0.8
    assert completed(run_cli("mode=eval", f"weights={again.folder}")).summary["params"] == again.summary["params"]

    other = completed(run_cli(*start, "dataset.num_classes=13"))
    assert shapes(other)["head.weight"] == (13, shapes(pruned)["head.weight"][1])
    assert completed(run_cli("mode=eval", f"weights={other.folder}")).summary["params"] == other.summary["params"]

    assert completed(run_cli(*start, "sparse=width")).summary["params"] == column(pruned, "params")[0]


@pytest.mark.slow
def test_a_plan_needs_no_weights_to_rank(run_cli):
    uncut, cut = completed(run_cli(*MODEL, "mode=plan", "sparse=channels", "epochs=2")).summary["plan"]
    assert 0.45 < cut["train_flops"] / uncut["train_flops"] <= 0.5


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("sparse.flops=50",), "sparse.flops"),
        (("sparse.flops=0.001",), "out of reach"),
        (("sparse.width_multiple=128",), "sparse.width_multiple of 128. Lower it."),
        (("sparse.exclude=[stme]",), "matches no layer"),
        (("sparse.exclude=[stem,blocks]",), "Exclude fewer"),
        (("sparse.start_epoch=3",), "Train for longer"),
        (("sparse.end_epoch=1",), "sparse.cuts"),
    ],
)
def test_what_cannot_work_is_refused_before_training(run_cli, overrides, words):
    run = run_cli(*MODEL, "sparse=channels", *overrides)
    assert run.code == 1 and words in run.output and "Traceback" not in run.output, run.output
    assert not (run.folder / "checkpoint.pth.tar").exists()
