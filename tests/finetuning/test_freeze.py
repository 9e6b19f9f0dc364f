"""`freeze`."""

import pytest
import torch

from tests.hardware.runs import SHORT, STRATEGIES, completed, interrupted, stopping_at, trained_state


@pytest.fixture
def start(run_cli):
    run = completed(run_cli(*SHORT, "epochs=1"))
    return f"weights={run.folder}", run.checkpoint()["state_dict"]


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("more", [["optimizer=adamw", "ema.decay=0.5"], ["optimizer=muon"], ["amp=O2"]], ids=" ".join)
@pytest.mark.slow_after(1)
def test_frozen_weights_and_statistics_stay_and_all_else_learns(run_cli, start, more):
    weights, before = start
    after = completed(run_cli(*SHORT, weights, 'freeze=[stem,"*.bn1"]', *more)).checkpoint()["state_dict"]
    assert changed(before, after) == {name for name in before if not name.startswith("stem.") and ".bn1." not in name}


@pytest.mark.slow
def test_exceptions_train_alone_through_a_resume_until_the_rest_is_thawed(run_cli, start):
    weights, before = start
    only_head = (*SHORT, weights, 'freeze=["*","!head"]')
    whole = completed(run_cli(*only_head))
    assert changed(before, whole.checkpoint()["state_dict"]) == {"head.weight", "head.bias"}
    with stopping_at(3):
        stopped = interrupted(run_cli(*only_head), 3)
    resumed = completed(run_cli(f"resume={stopped.folder}"))
    torch.testing.assert_close(trained_state(resumed), trained_state(whole), rtol=0, atol=0)
    thawed = completed(run_cli(f"resume={stopped.folder}", "freeze=[]", "epochs=4"))
    assert changed(before, thawed.checkpoint()["state_dict"]) == before.keys()


@pytest.mark.parametrize("strategy", ["depth", "prune", "lottery", "rigl"])
@pytest.mark.slow
def test_a_part_that_keeps_its_shape_stays_under_a_strategy(run_cli, start, strategy):
    weights, before = start
    settings = STRATEGIES | {"rigl": ["sparse=rigl"], "depth": ["sparse=depth", "model.blocks=6"]}
    run = completed(run_cli(*SHORT, weights, "freeze=stem", *settings[strategy]))
    for name, tensor in run.checkpoint()["state_dict"].items():
        if name.startswith("stem."):
            assert torch.equal(tensor, before[name])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["freeze=[stm]"], "freeze names stm, which matches no parameter"),
        (['freeze=["*"]'], "nothing to train"),
        (['freeze=["!head"]'], "only exceptions"),
        (["freeze=[head]", *STRATEGIES["width"]], "freeze covers head.weight, which this run grows"),
        (["freeze=[blocks]", *STRATEGIES["depth"]], "which this run grows"),
    ],
)
@pytest.mark.slow_after(2)
def test_a_freeze_that_cannot_work_is_refused(run_cli, settings, message):
    run = run_cli(*SHORT, *settings)
    assert run.code == 1 and message in run.output and not (run.folder / "checkpoint.pth.tar").exists()


def test_frozen_layers_cost_no_backward_pass(run_cli):
    run = run_cli("model=lenet300", 'freeze=["*","!fc3"]', "epochs=1", "limit_train_batches=1", "limit_val_batches=1")
    forward, head = 2 * (784 * 300 + 300 * 100 + 100 * 10), 2 * 100 * 10
    assert run.summary["train_flops"] == 64 * (forward + head)  # only the head's own gradient is taken
    assert "Frozen: 265,600 of the full model's 266,610 parameters" in run.output
