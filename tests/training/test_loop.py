import math
from contextlib import closing

import pytest
import torch

from runner.data.catalog import open_data
from runner.data.options import DatasetOptions
from runner.data.source import Feed
from runner.models.residual import ConvNet
from runner.models.small import LeNet300
from tests.support import TINY, assert_same_tensors

ANY_MODEL = tuple(override for override in TINY if not override.startswith("model."))
LENET = (*ANY_MODEL, "model=lenet300")


def hand_written_run(steps, *, smoothing=0.0, clip=None, ema_decay=None):
    """The usual PyTorch loop on the same batches, with torch's own scheduler."""
    options = DatasetOptions(kind="synthetic", image_size=8, train_samples=64, val_samples=20)
    torch.manual_seed(0)
    model = LeNet300((3, 8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with closing(open_data(options, seed=0, workers=0)) as data:
        feed = Feed(16, torch.device("cpu"))
        for step in range(steps):
            ((images, targets, *_),) = data.train_batches(feed, step // 4, step % 4, step % 4 + 1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), targets, label_smoothing=smoothing).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            scheduler.step()
            if ema_decay:
                average = {
                    key: ema_decay * average[key] + (1 - ema_decay) * new for key, new in model.state_dict().items()
                }
        images, targets, *_ = next(data.eval_batches(Feed(20, torch.device("cpu")), "val", None))
    logits = model(images)
    accuracy = 100 * (logits.argmax(1) == targets).sum().item() / 20
    return model.state_dict(), average, accuracy, torch.nn.functional.cross_entropy(logits, targets).item()


@pytest.mark.parametrize(
    ("overrides", "reference"),
    [
        (["epochs=2"], {"steps": 8}),
        (["steps=6"], {"steps": 6}),
        (["epochs=2", "accumulate=3"], {"steps": 8}),
        (["epochs=2", "label_smoothing=0.2", "clip_grad_norm=0.3"], {"steps": 8, "smoothing": 0.2, "clip": 0.3}),
        (["epochs=2", "ema.decay=0.8"], {"steps": 8, "ema_decay": 0.8}),
    ],
)
@pytest.mark.slow_after(2)
def test_matches_a_hand_written_loop(run_cli, overrides, reference):
    plain_data = ("dataset.mean=0", "dataset.std=1")
    run = run_cli(*LENET, *plain_data, "optimizer.lr=0.05", "optimizer.weight_decay=1e-3", *overrides)
    weights, average, accuracy, loss = hand_written_run(**reference)
    torch.testing.assert_close(run.checkpoint()["state_dict"], dict(weights), atol=1e-5, rtol=1e-4)
    assert (float(run.metrics[-1]["val_acc1"]), run.summary["val_samples"]) == (accuracy, 20)
    assert float(run.metrics[-1]["val_loss"]) == pytest.approx(loss, abs=1e-4)
    assert run.summary["steps"] == reference["steps"]
    if "ema_decay" in reference:
        torch.testing.assert_close(run.checkpoint()["ema"], average, atol=1e-5, rtol=1e-4)


def test_run_folder_follows_the_contract(run_cli):
    run = run_cli(
        *TINY, "sparse=width", "sparse.epochs_each_stage=[1,1,-1]", "epochs=4", "scheduler=linear", pictures=True
    )
    files = ["checkpoint.pth.tar", "model_best.pth.tar", "stage_0.pth.tar", "stage_1.pth.tar", "stage_2.pth.tar"]
    files += ["curves.png", "train.log", "tensorboard", ".hydra/config.yaml", ".hydra/overrides.yaml"]
    assert [name for name in files if not (run.folder / name).exists()] == []
    checkpoint = run.checkpoint()
    assert {"epoch", "arch", "state_dict", "best_acc1", "optimizer", "scheduler", "format_version"} <= checkpoint.keys()
    ConvNet(3, width=16).load_state_dict(checkpoint["state_dict"])
    assert [(row["epoch"], row["step"], row["stage"]) for row in run.metrics] == [
        ("1", "4", "0"),
        ("2", "8", "1"),
        ("3", "12", "2"),
        ("4", "16", "2"),
    ]
    # One line over all 16 steps, read at each epoch's last.
    assert [float(row["lr"]) for row in run.metrics] == pytest.approx([0.1 * (1 - n / 16) for n in (3, 7, 11, 15)])
    assert [row["val_acc1_after_change"] != "" for row in run.metrics] == [False, True, True, False]
    assert (run.summary["status"], run.summary["device"], run.summary["world_size"]) == ("completed", "cpu", 1)
    assert run.checkpoint("model_best.pth.tar")["stage"] == 2


def test_flops_are_three_forward_passes(run_cli):
    multiply_adds = 192 * 300 + 300 * 100 + 100 * 10
    assert run_cli(*LENET, "epochs=2").summary["train_flops"] == 3 * 2 * multiply_adds * 64 * 2


def test_same_seed_repeats_and_another_differs(run_cli):
    first, again, other = (run_cli(*TINY, "epochs=1", f"seed={seed}").checkpoint()["state_dict"] for seed in (0, 0, 1))
    assert_same_tensors(first, again)
    assert not torch.equal(first["head.weight"], other["head.weight"])


@pytest.mark.parametrize(("samples", "steps"), [(33, 2), (5, 1)])
def test_batchnorm_trains_on_awkward_dataset_sizes(run_cli, samples, steps):
    sizes = (f"dataset.train_samples={samples}", "dataset.val_samples=17")
    run = run_cli(*ANY_MODEL, "model=mlp_bn", *sizes, "epochs=1", "accumulate=4")
    assert (run.summary["steps"], run.summary["val_samples"]) == (steps, 17)


def test_two_classes_get_two_outputs_and_no_top5(run_cli):
    run = run_cli(*TINY, "dataset.num_classes=2", "epochs=1")
    assert run.checkpoint()["state_dict"]["head.weight"].shape == (2, 16)
    assert run.summary["val_acc5"] is None


def test_validation_split_leaves_the_held_out_part_for_one_test(run_cli):
    run = run_cli(*TINY, "dataset.val_fraction=0.25")
    assert (run.summary["val_samples"], run.summary["steps"]) == (16, 9)
    plain = run_cli("mode=eval", f"weights={run.folder / 'checkpoint.pth.tar'}", "dataset.val_fraction=0", "amp=O0")
    assert (plain.summary["val_acc1"], plain.summary["val_samples"]) == (run.summary["test_acc1"], 20)


def test_batch_limits_cap_each_epoch(run_cli):
    run = run_cli(*TINY, "limit_train_batches=2", "limit_val_batches=1")
    assert (run.summary["steps"], run.summary["val_samples"]) == (6, 16)


def test_diverged_run_stops_soon_and_keeps_a_good_checkpoint(run_cli):
    run = run_cli(*LENET, "optimizer.lr=1e6", "epochs=500")
    assert run.code == 1
    assert "diverged" in run.output
    assert run.summary["status"] == "failed"
    assert run.summary["steps"] <= 12
    assert all(math.isfinite(tensor.sum()) for tensor in run.checkpoint()["state_dict"].values())


@pytest.mark.slow
def test_sample_is_learned(run_cli):
    assert run_cli("model.width=16", "model.blocks=1", "epochs=2", "device=cpu").summary["val_acc1"] > 65
