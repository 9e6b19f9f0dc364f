"""Frozen parts stay as they are under every kind of pruning."""

import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner.sparse.pruning.lottery import Lottery
from runner.sparse.pruning.options import LotteryOptions, PruneOptions, RigLOptions
from runner.sparse.pruning.prune import Prune
from runner.sparse.pruning.rigl import RigL
from tests.hardware.runs import SHORT, completed
from tests.sparse.pruning.harness import begin, mlp, run_facts, train, zeros_in

STRATEGIES = [
    lambda: Prune(PruneOptions(sparsity=0.5, schedule="one_shot", start_epoch=0)),
    lambda: RigL(RigLOptions(sparsity=0.5)),
]


def frozen_in_code():
    model = mlp()
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("facts", [run_facts(freeze=("0",)), run_facts(frozen_in_code)])
def test_the_sparsity_is_of_the_layers_that_train(strategy, facts):
    state = begin(strategy(), facts)
    assert torch.equal(state.weights["0.weight"], facts.build_model(0)[0].weight)
    assert zeros_in(state.weights, ["3.weight"]) == 40


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_with_only_its_norms_to_train_is_refused(strategy):
    with pytest.raises(UserError, match="is frozen; freeze fewer"):
        strategy().plan(run_facts(freeze=("*", "!1")))


def test_a_lotterys_rounds_and_controls_keep_the_frozen_weights():
    lottery = Lottery(LotteryOptions(rounds=1, rate=0.5, reinit_rounds=(1,), random_rounds=(1,)))
    state = begin(lottery, run_facts(freeze=("0",)))
    first = state.weights["0.weight"].clone()
    for index in (1, 2, 3):
        state = lottery.enter(state, index)
        assert torch.equal(state.weights["0.weight"], first)
        assert zeros_in(state.weights, ["3.weight"]) == 40


def test_a_layer_that_a_resume_thaws_joins_the_pruning():
    strategy = Prune(PruneOptions(sparsity=0.5, scope="layer"))
    state = begin(strategy, run_facts(freeze=("0",)))
    strategy.plan(thawed := run_facts())
    *_, last = train(strategy, thawed, state)
    assert [zeros_in(last.weights, [name]) for name in ("0.weight", "3.weight")] == [80, 40]


def test_a_weight_that_is_frozen_under_its_second_name_is_left_alone():
    def tied():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4))
        model[1].weight = model[0].weight
        return model

    assert begin(STRATEGIES[0](), run_facts(tied, freeze=("1",))).masks.keys() == {"2.weight"}


def test_a_cut_spares_frozen_layers_or_is_refused(run_cli):
    dense = completed(run_cli(*SHORT, "model.blocks=1", "epochs=1"))
    command = (*SHORT, "model.blocks=1", "epochs=1", f"weights={dense.folder}", "sparse=channels", "sparse.flops=0.7")
    run = completed(run_cli(*command, "freeze=stem"))
    before, after = (each.checkpoint()["state_dict"] for each in (dense, run))
    assert all(torch.equal(after[name], before[name]) for name in before if name.startswith("stem."))
    assert run.summary["flops_kept"] <= 0.7
    completed(run_cli(f"resume={run.folder}", 'freeze=["*","!head"]', "epochs=2"))

    refused = run_cli(*command, 'freeze=["*","!head"]')
    assert refused.code == 1 and "it meets frozen weights. Freeze fewer layers." in refused.output
