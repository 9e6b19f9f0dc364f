import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner.sparse.pruning.masks import HoldMasks
from runner.sparse.pruning.options import PruneOptions
from runner.sparse.pruning.prune import Prune, Ramp, fit_ramp
from runner.sparse.stages import LiveWeights
from tests.sparse.pruning.harness import begin, mlp, run_facts, sgd, train, zeros_in

LAYERS = ("0.weight", "3.weight")


def history(run=None, make_optimizer=sgd, masks=None, **options):
    run = run or run_facts()
    strategy = Prune(PruneOptions(**options))
    state = begin(strategy, run, masks=masks or {})
    return [state, *train(strategy, run, state, make_optimizer=make_optimizer)]


@pytest.mark.parametrize(
    "make_optimizer",
    [sgd, partial(torch.optim.Adam, lr=0.01), partial(torch.optim.AdamW, lr=0.01, fused=True)],
    ids=["sgd", "adam", "adamw"],
)
def test_pruned_weights_are_zero_after_every_step_and_survivors_move(make_optimizer):
    states = history(make_optimizer=make_optimizer, sparsity=0.5, schedule="one_shot")
    assert [zeros_in(state.weights, LAYERS) for state in states[1:]] == [0] * 4 + [120] * 6
    for before, after in pairwise(states[5:]):
        for name, mask in states[5].masks.items():
            assert not after.weights[name][~mask].any() and not after.ema[name][~mask].any()
            assert (after.weights[name][mask] != before.weights[name][mask]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("update", [math.inf, math.nan, -1.0])
def test_any_update_leaves_a_positive_zero_in_weights_and_gradients(dtype, update):
    weight = nn.Parameter(torch.full((2, 3, 2, 2), update, dtype=dtype).contiguous(memory_format=torch.channels_last))
    weight.grad = weight.detach().clone()
    mask = torch.arange(24).view(weight.shape) % 5 == 0
    hook = HoldMasks({"w": mask}, LiveWeights({"w": weight}, None, dict))
    with torch.no_grad():
        hook.before_step(1)
        hook.after_step(1)
    for tensor in (weight.detach(), weight.grad):
        torch.testing.assert_close(tensor, torch.where(mask, update, 0).to(dtype), rtol=0, atol=0, equal_nan=True)
        assert not tensor[~mask].signbit().any()


def test_masks_follow_a_parameter_whose_storage_an_optimizer_moved():
    weight = nn.Parameter(torch.ones(2))
    hook = HoldMasks({"w": torch.tensor([True, False])}, LiveWeights({"w": weight}, None, dict))
    with torch.no_grad():
        hook.after_step(1)
        weight.data = torch.full((4,), 7.0)[2:]
        hook.after_step(2)
    assert weight.tolist() == [7, 0]


def test_the_ramp_is_cubic_and_each_mask_lies_inside_the_last():
    states = history(run_facts(epochs=3), sparsity=0.8, start_epoch=1, end_epoch=2)
    # 192 x (1 - 0.8^3), (1 - 0.6^3), (1 - 0.4^3), (1 - 0.2^3)
    assert [zeros_in(state.weights, LAYERS) for state in states[1:]] == [0] * 5 + [94, 151, 180, 190] + [192] * 6
    assert all(not (new.masks[name] & ~old.masks[name]).any() for old, new in pairwise(states) for name in LAYERS)


def test_the_ramp_prunes_only_as_often_as_asked():
    assert [Ramp(0, 8, updates=2).progress(step) for step in range(10)] == [0] * 4 + [0.875] * 4 + [1, 1]


@pytest.mark.parametrize(
    ("options", "from_weights", "steps"),
    [
        ({}, False, (10, 70)),
        ({}, True, (0, 70)),
        ({"end_epoch": 7}, False, (5, 35)),
        ({"start_epoch": 16}, False, (80, 90)),
        ({"schedule": "one_shot"}, False, (50, 50)),
        ({"schedule": "one_shot"}, True, (0, 0)),
    ],
)
def test_the_schedule_is_fitted_to_the_run(options, from_weights, steps):
    ramp = fit_ramp(PruneOptions(**options), run_facts(epochs=20, from_weights=from_weights))
    assert (ramp.start, ramp.end) == steps


@pytest.mark.parametrize("steps", [0, 1, 2, 3])
def test_the_shortest_runs_reach_the_target(steps):
    assert zeros_in(history(run_facts(steps=steps), sparsity=0.5)[-1].weights, LAYERS) == 120


def test_the_model_is_the_target_once_the_ramp_has_ended():
    strategy = Prune(PruneOptions())
    strategy.plan(run_facts())
    assert [strategy.is_target(0, step) for step in (6, 7, 10, 99)] == [False, True, True, True]


@pytest.mark.parametrize("stop", [1, 4, 7])
def test_a_new_strategy_carries_on_from_the_saved_state_even_past_the_planned_end(stop):
    plain = partial(torch.optim.SGD, lr=0.1)
    unbroken = history(make_optimizer=plain, sparsity=0.5)
    strategy = Prune(PruneOptions(sparsity=0.5))
    strategy.plan(run_facts())
    resumed = list(train(strategy, run_facts(), unbroken[stop], steps=range(stop + 1, 14), make_optimizer=plain))
    torch.testing.assert_close(resumed[-4].weights, unbroken[-1].weights, rtol=0, atol=0)
    assert zeros_in(resumed[-1].weights, LAYERS) == 120


def test_layer_scope_takes_the_same_fraction_of_each_and_spares_biases_and_norms():
    weights = history(sparsity=0.75, scope="layer")[-1].weights
    counts = {name: zeros_in(weights, [name]) for name in weights}
    assert counts == {"0.weight": 120, "0.bias": 0, "1.weight": 0, "1.bias": 0, "3.weight": 60, "3.bias": 0}


@pytest.mark.parametrize("pattern", ["3", "3.weight", "[3-9]*"])
def test_an_excluded_layer_stays_dense_and_does_not_count(pattern):
    state = history(sparsity=0.5, exclude=(pattern,))[-1]
    assert list(state.masks) == ["0.weight"]
    assert [zeros_in(state.weights, [name]) for name in LAYERS] == [80, 0]


@pytest.mark.parametrize("schedule", ["gradual", "one_shot"])
def test_2_of_4_leaves_two_in_every_group(schedule):
    weights = history(pattern="2:4", schedule=schedule)[-1].weights
    assert all(((weights[name].view(-1, 4) != 0).sum(1) == 2).all() for name in LAYERS)


def test_a_layer_that_the_pattern_does_not_fit_stays_dense_with_a_notice(caplog):
    with caplog.at_level("INFO", logger="runner"):
        weights = history(pattern="1:8")[-1].weights
    assert [zeros_in(weights, [name]) for name in LAYERS] == [140, 0]
    assert "stay dense" in caplog.text and "3.weight" in caplog.text


@pytest.mark.parametrize(("sparsity", "zeros"), [(0.75, 180), (0.1, 80)])
def test_the_masks_of_starting_weights_are_never_revived(sparsity, zeros):
    old = torch.arange(160).view(20, 8) % 2 == 0
    states = history(run_facts(from_weights=True), masks={"0.weight": old}, sparsity=sparsity)
    assert all(not state.weights["0.weight"][~old].any() for state in states)
    assert zeros_in(states[-1].weights, LAYERS) == zeros


def test_a_tied_weight_is_pruned_under_each_of_its_names():
    def tied():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].weight = model[0].weight
        return model

    states = history(run_facts(tied, from_weights=True), sparsity=0.5, schedule="one_shot")
    for state in (states[0], states[-1]):
        assert [zeros_in(copy, [name]) for copy in (state.weights, state.ema) for name in ("0.weight", "1.weight")] == [
            32
        ] * 4


def lopsided():
    model = mlp()
    with torch.no_grad():
        model[3].weight.mul_(1e-6)
    return model


def test_one_shot_pruning_that_empties_a_layer_is_refused_before_the_first_step():
    with pytest.raises(UserError, match=r"no weight in 3\.weight"):
        begin(Prune(PruneOptions(sparsity=0.5, schedule="one_shot")), run_facts(lopsided, from_weights=True))


def test_a_layer_emptied_in_mid_run_is_named_once_and_the_run_goes_on(caplog):
    state = history(run_facts(lopsided), partial(torch.optim.SGD, lr=0), sparsity=0.5)[-1]
    assert caplog.text.count("would empty 3.weight") == 1
    assert [zeros_in(state.weights, [name]) for name in LAYERS] == [41, 79]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end_epoch": 3}, r"sparse\.end_epoch=3 .* past the end"),
        ({"start_epoch": 2.5, "schedule": "one_shot"}, r"sparse\.start_epoch=2\.5 .* past the end"),
        ({"start_epoch": 2, "end_epoch": 1}, "is after"),
        ({"end_epoch": 1, "schedule": "one_shot"}, "does not apply"),
        ({"sparsity": 0.995, "scope": "layer"}, r"no weight in 3\.weight"),
        ({"sparsity": 0.999}, r"no weight in 3\.weight"),
        ({"exclude": ("fc",)}, "fc, which matches no prunable layer"),
        ({"exclude": ("*",)}, "leaves no layer"),
        ({"pattern": "4:2"}, "must be N:M"),
        ({"pattern": "2:4", "sparsity": 0.8}, "fixes the sparsity at 0.5"),
        ({"pattern": "1:7"}, "fits no layer"),
    ],
)
def test_impossible_settings_are_refused_when_planning(options, message):
    with pytest.raises(UserError, match=message):
        Prune(PruneOptions(**options)).plan(run_facts())


def test_a_schedule_longer_than_the_epochs_is_refused_without_a_model():
    PruneOptions(end_epoch=8).check_budget(None)
    with pytest.raises(UserError, match="epochs=7"):
        PruneOptions(end_epoch=8).check_budget(7)
