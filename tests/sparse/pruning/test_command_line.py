"""Pruning and lottery tickets in real runs."""

import signal

import pytest
import torch

from runner.training.live import LiveStage
from tests.sparse.marks import slow
from tests.support import TINY, assert_same_tensors

# Twelve steps, on 3 x 4 x 4 images. The first layer is 100 x 48 and the second 10 x 100.
MLP = (*(word for word in TINY if not word.startswith("model.")), "model=mlp_bn", "dataset.image_size=4")
LAYERS = ("hidden.weight", "head.weight")
WEIGHTS = 4800 + 1000
ROUNDS = (*MLP, "sparse=lottery", "sparse.rounds=2", "epochs=1")


def zeros_in(tensors, names=LAYERS):
    return sum(int((tensors[name] == 0).sum()) for name in names)


def copied(tensors):
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}


def completed(run):
    assert run.code == 0, run.output
    return run


@pytest.fixture
def before_each_step(monkeypatch):
    """Calls a function with the live stage and the number of steps taken so far."""

    def install(look):
        train_step = LiveStage.train_step

        def watched(live, *arguments):
            look(live, live._state.progress.step)
            return train_step(live, *arguments)

        monkeypatch.setattr(LiveStage, "train_step", watched)

    return install


@pytest.mark.parametrize("level", ["O2", *slow("O0", "O1", "O3")])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", *slow("adam"), "npu_fused_sgd", "npu_fused_adam"])
def test_pruned_weights_stay_zero_in_every_copy_and_survivors_move(run_cli, before_each_step, device, optimizer, level):
    if optimizer.startswith("npu") and device != "npu":
        pytest.skip("needs --device npu")
    seen = {}

    def look(live, step):
        seen[step] = [copied(live.engine.parameters), copied(live.engine._model.state_dict()), copied(live.ema.tensors)]

    before_each_step(look)
    run = run_cli(
        *(*MLP, f"device={device}", f"optimizer={optimizer}", f"amp={level}", "optimizer.lr=0.02", "ema.decay=0.5"),
        *("optimizer.weight_decay=0.01", "sparse=prune", "sparse.sparsity=0.5", "sparse.schedule=one_shot"),
        *(["amp.loss_scale=64"] if level in ("O1", "O2") else []),
    )
    if level == "O3" and device != "cpu" and "amp.master_weights=true" in run.output:
        pytest.skip("this optimizer cannot update this device's half-precision weights")
    saved = completed(run).checkpoint()
    masks = saved["masks"]
    assert zeros_in(masks) == WEIGHTS // 2
    assert zeros_in(seen[5][0]) < 20  # pruned halfway, at step 6, when the optimizer has momentum to undo it with
    for tensors in [saved["state_dict"], saved["ema"], *(copy for step in range(6, 12) for copy in seen[step])]:
        assert not any(tensors[name][~masks[name]].any() for name in LAYERS)
    for name in LAYERS:
        moments = [value for value in saved["optimizer"]["state"][name].values() if value.dim()]
        assert {(bool(value[~masks[name]].any()), bool(value.any())) for value in moments} == {(False, True)}
        assert (seen[6][0][name] != seen[11][0][name])[masks[name]].float().mean() > 0.5


def test_the_ramp_is_fitted_to_the_run_and_every_saved_file_holds_the_zeros(run_cli):
    run = completed(run_cli(*MLP, "sparse=prune", "epochs=5", "ema.decay=0.9", "clip_grad_norm=1"))
    # 20 steps, so the ramp runs from step 2 to step 14: 0.9 (1 - (1 - t)^3) at t = 1/6, 1/2 and 5/6.
    expected = [2199, 4568, 5196, 5220, 5220]
    assert [float(row["sparsity"]) * WEIGHTS for row in run.metrics] == pytest.approx(expected, abs=1.01)
    files = sorted(path.name for path in run.folder.glob("*.pth.tar"))
    assert files == ["checkpoint.pth.tar", "model_best.pth.tar", "stage_0.pth.tar"]
    dense_names = completed(run_cli(*MLP, "epochs=1")).checkpoint()["state_dict"].keys()
    for saved in map(run.checkpoint, files):
        assert saved["state_dict"].keys() == dense_names
        assert [zeros_in(saved[part]) for part in ("masks", "state_dict", "ema")] == [5220] * 3
    by_layer, weights = run.summary["sparsity_by_layer"], run.checkpoint()["state_dict"]
    assert {name: layer["zeros"] for name, layer in by_layer.items()} == {
        name: zeros_in(weights, [name]) for name in LAYERS
    }
    assert "do not make dense kernels faster" in run.output


@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        ((*MLP, "sparse=prune", "optimizer=adam", "amp=O2"), (3, 4, 9)),
        *slow(
            (
                (*ROUNDS, "sparse.rewind_step=2", "sparse.reinit_rounds=[1]", "sparse.random_rounds=[2]"),
                (1, 3, 4, 6, 14),
            )
        ),
    ],
    ids=["mid-ramp", "mid-round"],
)
@pytest.mark.slow
def test_a_stopped_run_ends_bit_for_bit_as_an_unbroken_one(run_cli, before_each_step, overrides, stops):
    unbroken = completed(run_cli(*overrides, "ema.decay=0.9"))
    before_each_step(lambda live, step: step + 1 in stops and signal.raise_signal(signal.SIGTERM))
    run = run_cli(*overrides, "ema.decay=0.9")
    for step in stops:
        saved = run.checkpoint()
        assert (run.summary["status"], saved["step"]) == ("interrupted", step)
        assert not any(saved["state_dict"][name][~mask].any() for name, mask in saved["masks"].items())
        run = run_cli(f"resume={run.folder}")
    completed(run)
    for path in unbroken.folder.glob("*.pth.tar"):
        for part in ("state_dict", "ema", "masks"):
            assert_same_tensors(run.checkpoint(path.name)[part], unbroken.checkpoint(path.name)[part])


@pytest.mark.parametrize("rewind_step", [0, 2])
def test_a_round_begins_at_the_snapshot_with_a_new_optimizer_and_schedule(run_cli, before_each_step, rewind_step):
    weights, moments = {}, {}

    def look(live, step):
        weights[step], moments[step] = live.engine.weights(), live.engine.optimizer_state()["state"]

    before_each_step(look)
    run = completed(run_cli(*ROUNDS, "optimizer=adam", f"sparse.rewind_step={rewind_step}"))
    earlier = run.checkpoint("stage_0.pth.tar")["masks"]
    for round_, left in ((1, 4640), (2, 3712)):
        masks = run.checkpoint(f"stage_{round_}.pth.tar")["masks"]
        assert WEIGHTS - zeros_in(masks) == left
        assert not any((masks[name] & ~earlier[name]).any() for name in LAYERS)
        expected = {name: value * masks.get(name, 1) for name, value in weights[rewind_step].items()}
        assert_same_tensors(weights[4 * round_], expected)
        assert moments[4 * round_ - 1]
        assert not moments[4 * round_]
        earlier = masks
    assert len({row["lr"] for row in run.metrics}) == 1
    assert float(run.metrics[0]["lr"]) == pytest.approx(0.001 * 0.146447, rel=1e-4)  # (1 + cos(3 pi / 4)) / 2


def test_the_result_of_a_lottery_is_its_last_round_and_never_a_control(run_cli):
    run = completed(run_cli(*ROUNDS, "sparse.reinit_rounds=[1]", "sparse.random_rounds=[1]", pictures=True))
    stages = run.summary["stages"]
    assert [stage["name"] for stage in stages] == ["round 0", "round 1", "round 2", "reinit 1", "random 1"]
    assert [stage["sparsity"] for stage in stages] == pytest.approx([0, 0.2, 0.36, 0.2, 0.2])
    assert (run.summary["sparsity"], run.summary["val_acc1"]) == (stages[2]["sparsity"], stages[2]["val_acc1"])
    for name in ("checkpoint.pth.tar", "model_best.pth.tar"):
        assert_same_tensors(run.checkpoint(name)["state_dict"], run.checkpoint("stage_2.pth.tar")["state_dict"])
    assert (run.folder / "lottery.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_grown_model_is_pruned_from_its_weights(run_cli, before_each_step):
    grown = completed(run_cli(*TINY, "sparse=width", "sparse.epochs_each_stage=[1,-1]", "epochs=2"))
    start = {}
    before_each_step(lambda live, step: start.setdefault(step, live.engine.weights()))
    run = completed(
        run_cli(
            *(f"weights={grown.folder}", "sparse=prune", "sparse.sparsity=0.5", "sparse.schedule=one_shot"),
            *("epochs=1", "batch_size=16", "workers=0", "device=cpu", "amp=O0"),
        )
    )
    trained, masks = grown.checkpoint("model_best.pth.tar")["state_dict"], run.checkpoint()["masks"]
    assert_same_tensors(start[0], {name: value * masks.get(name, 1) for name, value in trained.items()})
    sizes, kept = (torch.cat([tensors[name].flatten() for name in masks]) for tensors in (trained, masks))
    assert sizes[~kept].abs().max() <= sizes[kept].abs().min()
    assert int(kept.sum()) == len(kept) // 2
    assert run.summary["params"] == grown.summary["params"]


@pytest.mark.slow
def test_training_on_from_pruned_weights_never_saves_masks_that_the_weights_break(run_cli):
    pruned = completed(run_cli(*MLP, "sparse=prune", "sparse.sparsity=0.5", "epochs=1"))
    for sparse, zeros in ((("sparse=prune", "sparse.sparsity=0.5"), 2900), (("sparse=none",), 2900)):
        saved = completed(run_cli(*MLP, f"weights={pruned.folder}", "epochs=1", *sparse)).checkpoint()
        assert zeros_in(saved["state_dict"]) == zeros_in(saved["masks"], saved["masks"]) == zeros


def test_2_of_4_holds_in_convolutions_and_spares_the_three_channel_stem(run_cli):
    run = completed(run_cli(*TINY, "sparse=prune", "sparse.pattern=2:4", "epochs=2"))
    saved = run.checkpoint()
    matrices = {name: weight for name, weight in saved["state_dict"].items() if weight.dim() > 1}
    stem = next(iter(matrices))
    assert matrices.pop(stem).all()
    assert f"do not divide by 4: {stem}" in run.output
    for weight in matrices.values():
        assert ((weight.movedim(1, -1).reshape(-1, 4) != 0).sum(1) == 2).all()
    assert run.summary["sparsity"] == 0.5


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("sparse=prune", "sparse.end_epoch=4"), "sparse.end_epoch=4 is past the end"),
        (("sparse=prune", "steps=6", "sparse.end_epoch=2"), "past the end of the run at step 6"),
        (("sparse=prune", "sparse.scope=layer", "sparse.sparsity=0.9996"), "no weight in head.weight"),
        (("sparse=prune", "sparse.exclude=[haed]"), "head"),
        (("sparse=prune", "sparse.sparsity=90"), "sparse.sparsity"),
        (("sparse=prune", "sparse.pattern=4:2"), "must be N:M"),
        (("sparse=lottery", "sparse.scope=layer", "sparse.rate=0.9", "sparse.rounds=4"), "no weight in"),
        (("sparse=lottery", "sparse.rewind_step=12"), "must come before the end of a round"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(run_cli, overrides, words):
    run = run_cli(*MLP, *overrides)
    assert run.code == 1
    assert words in run.output
    assert not list(run.folder.glob("*.pth.tar"))
