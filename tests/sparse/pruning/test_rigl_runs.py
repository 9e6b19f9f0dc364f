"""`sparse=rigl` in real runs. `pytest --device simulated` runs those that take `device` on the simulated NPU."""

import math

import pytest
import torch
from safetensors.torch import load_file

from runner.training.engine import Engine
from runner.training.live import LiveStage
from runner.weights.read import read_weights
from tests.hardware.on_ranks import Command, run_commands
from tests.hardware.runs import completed, interrupted, stopping_at, trained_state
from tests.sparse.marks import slow
from tests.support import TINY, assert_same_tensors

# Twelve steps, which rewire at 2, 4, 6 and 8. The layers are 100 x 48 and 10 x 100.
MLP = (*(word for word in TINY if not word.startswith("model.")), "model=mlp_bn", "dataset.image_size=4")
RIGL = (*MLP, "sparse=rigl", "sparse.every=2", "optimizer.lr=0.02", "ema.decay=0.5")
ERK = {"hidden.weight": 333, "head.weight": 247}  # 580 x (148, 110) / 258


def counts(masks):
    return {name: int(mask.sum()) for name, mask in masks.items()}


def assert_same_run(run, expected):
    torch.testing.assert_close(trained_state(completed(run)), trained_state(expected), rtol=0, atol=0)
    assert run.checkpoint()["memory"] == expected.checkpoint()["memory"]


@pytest.fixture
def history(monkeypatch):
    """The masks before step 1 and after each step, by when every live copy has been checked against them."""
    train_step, masks_by_step = LiveStage.train_step, {}

    def look(live, step):
        live.hook.save(live._state.model)
        masks_by_step[step] = live._state.model.masks
        for name, mask in masks_by_step[step].items():
            copies = [live.engine.parameters[name], live.engine._model.get_parameter(name), *live.engine.moments(name)]
            copies += [live.ema.tensors[name]] if live.ema else []
            assert not any(copy.cpu()[~mask].any() for copy in copies), (step, name)

    def watched(live, batch, factor, step):
        if step == 1:
            look(live, 0)
        loss = train_step(live, batch, factor, step)
        look(live, step)
        return loss

    monkeypatch.setattr(LiveStage, "train_step", watched)
    return masks_by_step


def grown_by_step(history):
    grown = {
        step: sum(int((mask & ~history[step - 1][name]).sum()) for name, mask in masks.items())
        for step, masks in history.items()
        if step
    }
    return {step: count for step, count in grown.items() if count}


@pytest.mark.parametrize(
    ("level", "optimizer", "regrow"),
    [("O1", "sgd", "random"), *slow(("O2", "adam", "gradient"), ("O0", "muon", "gradient"), ("O3", "sgd", "gradient"))],
)
def test_the_count_is_exact_at_every_step_and_a_run_resumes(run_cli, history, device, level, optimizer, regrow):
    if device == "npu" and level in ("O1", "O2"):
        optimizer = f"npu_fused_{optimizer}"
    overrides = (*RIGL, f"amp={level}", f"optimizer={optimizer}", f"sparse.regrow={regrow}", f"device={device}")
    overrides += ("clip_grad_norm=1", *["amp.loss_scale=64"] * (level in ("O1", "O2")))
    run = completed(run_cli(*overrides))
    assert [counts(history[step]) for step in range(13)] == [ERK] * 13
    assert list(grown := grown_by_step(history)) == [2, 4, 6, 8]
    assert run.summary["rewired_weights"] == sum(grown.values())
    assert [float(row["sparsity"]) for row in run.metrics] == [0.9] * 3
    with stopping_at(5):
        stopped = interrupted(run_cli(*overrides), 5)
    resumed = completed(run_cli(f"resume={stopped.folder}"))
    if device == "cpu" or run.summary["versions"].get("torch_npu") == "simulated":  # real kernels need not repeat
        assert_same_run(resumed, run)


@pytest.mark.slow
def test_a_rewiring_that_overflowed_is_made_up_for_even_after_a_resume(run_cli, history, device, monkeypatch):
    train_step, backward = LiveStage.train_step, Engine.backward

    def spoiling(live, batch, factor, step):
        live.engine.backward = lambda loss: backward(live.engine, loss * (math.inf if step == 2 else 1e-2))
        return train_step(live, batch, factor, step)

    monkeypatch.setattr(LiveStage, "train_step", spoiling)
    with stopping_at(2):
        stopped = interrupted(run_cli(*RIGL, "amp=O2", "amp.loss_scale=dynamic", f"device={device}"), 2)
    assert completed(run_cli(f"resume={stopped.folder}")).summary["skipped_steps"] == 1
    assert list(grown_by_step(history)) == [3, 4, 6, 8]


@pytest.mark.slow
def test_ranks_and_micro_batches_rewire_on_the_whole_batchs_gradient(run_cli, tmp_path):
    plain = (*RIGL, "model=lenet300", "epochs=2")
    by_chance = (*RIGL, "sparse.regrow=random", "amp=O2", "epochs=2")
    split, unbroken, _, resumed = run_commands(
        [
            Command(tmp_path / "split", (*plain, "accumulate=2")),
            Command(tmp_path / "unbroken", by_chance),
            Command(tmp_path / "stopped", by_chance, stop_at=3),
            Command(tmp_path / "stopped"),
        ],
        2,
    )
    assert completed(split).summary["rewired_weights"] > 0
    assert_same_tensors(split.checkpoint()["masks"], completed(run_cli(*plain)).checkpoint()["masks"])
    assert_same_run(resumed, completed(unbroken))


@pytest.mark.slow
def test_the_controls_start_from_the_same_masks_and_need_no_dense_gradient(run_cli, history):
    first, shares = [], {}
    for regrow in ("gradient", "random", "none"):
        run = completed(run_cli(*RIGL, f"sparse.regrow={regrow}"))
        first.append(history[0])
        shares[regrow] = run.summary["sparse_train_flops_share"]
        assert run.summary["sparse_forward_flops"] == pytest.approx(2 * 580)
        assert bool(grown_by_step(history)) == (regrow != "none")
        assert_same_tensors(first[0], first[-1])
    # In 4 steps of 12, one of the three passes is dense.
    assert shares == pytest.approx({"gradient": 0.1 + 0.9 * 4 / 36, "random": 0.1, "none": 0.1})
    assert float(run.metrics[0]["sparse_train_flops_share"]) == pytest.approx(0.1)
    assert "dense kernels, which save no time" in run.output


@pytest.mark.slow
def test_new_weights_count_while_they_are_still_zero(run_cli):
    run = completed(run_cli(*RIGL, "optimizer.lr=0", "epochs=1"))
    weights = run.checkpoint()["state_dict"]
    assert sum(int(weights[name].count_nonzero()) for name in ERK) == 580 - run.summary["rewired_weights"] < 580
    assert run.summary["sparsity"] == 0.9


@pytest.mark.slow
def test_a_longer_budget_keeps_the_schedule(run_cli, history):
    with stopping_at(5):
        stopped = interrupted(run_cli(*RIGL), 5)
    assert completed(run_cli(f"resume={stopped.folder}", "epochs=5")).summary["steps"] == 20
    assert list(grown_by_step(history)) == [2, 4, 6, 8]


@pytest.mark.slow
def test_convolutions_are_rewired_and_exported_with_their_masks(run_cli):
    run = completed(run_cli(*TINY, "model.blocks=1", "sparse=rigl", "sparse.exclude=[stem]", "ema.decay=0.5"))
    saved = run.checkpoint("model_best.pth.tar")
    assert run.summary["rewired_weights"] > 0 and run.summary["sparsity"] == pytest.approx(0.9, abs=1e-4)
    assert saved["state_dict"]["stem.0.weight"].all() and "stem.0.weight" not in saved["masks"]
    exported = completed(run_cli("mode=export", f"weights={run.folder}", "export.formats=[safetensors,compact]")).folder
    assert_same_tensors(read_weights(exported / "model.compact.safetensors").masks, saved["masks"])
    for tensors in (load_file(exported / "model.safetensors"), saved["ema"]):
        assert not any(tensors[name][~mask].any() for name, mask in saved["masks"].items())


@pytest.mark.slow
def test_dense_weights_keep_their_largest_and_masked_ones_their_masks(run_cli, history):
    dense = completed(run_cli(*MLP, "epochs=1"))
    completed(run_cli(*RIGL, f"weights={dense.folder}", "epochs=1"))
    for name, count in ERK.items():
        sizes = dense.checkpoint()["state_dict"][name].abs()
        assert torch.equal(history[0][name], sizes >= sizes.flatten().topk(count).values[-1])

    uniform = completed(run_cli(*RIGL, "sparse.distribution=uniform", "epochs=1"))
    masks, onward = uniform.checkpoint()["masks"], (*RIGL, f"weights={uniform.folder}", "epochs=1")
    completed(run_cli(*onward))
    assert_same_tensors(history[0], masks)
    assert "gain 580 at zero" in completed(run_cli(*onward, "sparse.sparsity=0.8")).output
    assert counts(history[0]) == {"hidden.weight": 960, "head.weight": 200}
    assert all(history[0][name][mask].all() for name, mask in masks.items())
    completed(run_cli(*onward, "sparse.distribution=erk"))
    assert counts(history[0]) == ERK


@pytest.mark.parametrize(
    ("overrides", "cause", "cure"),
    [
        ("sparse.every=9", "fixed from step 9 of 12", "sparse.every=null"),
        ("sparse.distribution=magnitude", "ranks trained weights", "weights="),
        ("sparse.sparsity=0.9999", "leaves a layer no weight", "between 0 and 0.99965"),
        ("sparse.sparsity=0.9996 sparse.distribution=uniform", "no weight in head.weight", "sparse.exclude"),
        ("sparse.layers=[{match:haed,sparsity:0.5}]", "matches no prunable layer", "head"),
        ("sparse.layers=[{match:head}]", "needs a name and a sparsity", "sparsity:0.5"),
        ("sparse.layers=[{match:head,sparsity:0.9999}]", "no weight in head.weight", "less than"),
        ("sparse.layers=[{match:head,sparsity:0}]", "beside sparse.layers", "between 0 and 0.8274"),
        ("sparse.layers=[{match:'*',sparsity:0.5}]", "names every layer", "sparse.sparsity=0.5"),
    ],
)
def test_what_cannot_work_is_refused_before_training(run_cli, overrides, cause, cure):
    run = run_cli(*RIGL, *overrides.split())
    assert run.code == 1 and cause in run.output and cure in run.output, run.output
    assert "Traceback" not in run.output and not (run.folder / "checkpoint.pth.tar").exists()
