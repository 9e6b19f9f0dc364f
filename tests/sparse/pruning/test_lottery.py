import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner.models.small import LeNet300
from runner.sparse.pruning.lottery import Lottery
from runner.sparse.pruning.options import LotteryOptions
from tests.sparse.pruning.harness import begin, run_facts, train


def play(run=None, masks=None, **options):
    """For each stage, its starting state and the state after each step. Every stage has a new strategy."""
    run, stages = run or run_facts(epochs=1), []
    for index in range(len(Lottery(LotteryOptions(**options)).plan(run))):
        strategy = Lottery(LotteryOptions(**options))
        strategy.plan(run)
        if stages:
            state = copy.deepcopy(stages[-1][-1])
            state.optimizer = {"0.weight": {"momentum_buffer": torch.ones(1)}}
            state = strategy.enter(state, index)
        else:
            state = begin(strategy, run, masks=masks or {})
        stages.append([state, *train(strategy, run, state, index)])
    return stages


def left(state):
    return [int(mask.sum()) for mask in state.masks.values()]


def assert_is_masked(state, source):
    expected = {name: weight * state.masks.get(name, 1) for name, weight in source.items()}
    torch.testing.assert_close(state.weights, expected, rtol=0, atol=0)
    torch.testing.assert_close(state.ema, expected, rtol=0, atol=0)


def test_1000_weights_go_to_800_640_and_512_each_mask_inside_the_last():
    stages = play(run_facts(lambda: nn.Linear(8, 125), epochs=1), rounds=3, rate=0.2)
    for stage, expected in zip(stages, (1000, 800, 640, 512), strict=True):
        assert {int(state.weights["weight"].count_nonzero()) for state in stage} == {expected}
    for old, new in pairwise(stage[-1] for stage in stages):
        was, now, trained = old.masks["weight"], new.masks["weight"], old.weights["weight"].abs()
        assert not (now & ~was).any()
        assert trained[was & ~now].max() <= trained[now].min()


@pytest.mark.parametrize("step", [0, 3])
def test_a_round_begins_with_the_snapshot_times_the_mask_and_a_fresh_optimizer(step):
    stages = play(rounds=2, rewind_step=step)
    for stage in stages[1:]:
        assert_is_masked(stage[0], stages[0][step].weights)
        assert stage[0].optimizer == {}


def test_the_snapshot_survives_a_resume_later_in_round_0():
    run, strategy = run_facts(epochs=1), Lottery(LotteryOptions(rewind_step=2))
    early = list(train(strategy, run, begin(strategy, run), steps=range(1, 4)))
    *_, end = train(strategy, run, early[-1], steps=range(4, 6))
    assert_is_masked(strategy.enter(end, 1), early[1].weights)


def test_rewinding_only_the_learning_rate_keeps_the_trained_weights():
    for old, new in pairwise(play(rounds=2, rewind="lr")):
        assert_is_masked(new[0], old[-1].weights)


def test_controls_follow_the_rounds_and_are_never_the_target():
    strategy = Lottery(LotteryOptions(rounds=2, reinit_rounds=(2, 1), random_rounds=(2,)))
    stages = strategy.plan(run_facts())
    assert [stage.name for stage in stages] == ["round 0", "round 1", "round 2", "reinit 1", "reinit 2", "random 2"]
    assert [stage.is_control for stage in stages] == [False] * 3 + [True] * 3
    assert all(stage.restarts_schedule and not stage.inherits and stage.steps == 10 for stage in stages)


def test_controls_change_either_the_weights_or_the_mask_and_repeat_under_a_seed():
    before = torch.get_rng_state()
    dense, first, second, reinit, random = (s[0] for s in play(rounds=2, reinit_rounds=(1,), random_rounds=(2,)))
    assert torch.equal(before, torch.get_rng_state())

    torch.testing.assert_close(reinit.masks, first.masks)
    assert torch.equal(reinit.weights["0.weight"] != first.weights["0.weight"], first.masks["0.weight"])
    assert left(random) == left(second)
    assert not torch.equal(random.masks["0.weight"], second.masks["0.weight"])
    assert_is_masked(random, dense.weights)

    again = play(rounds=2, reinit_rounds=(1,), random_rounds=(2,))
    torch.testing.assert_close([again[3][0].weights, again[4][0].weights], [reinit.weights, random.weights])


def test_a_control_past_the_last_round_is_skipped_with_a_warning(caplog):
    assert len(play(rounds=1, reinit_rounds=(1, 7))) == 3
    assert "Skipping the controls reinit 7" in caplog.text


def test_no_round_or_control_revives_the_masks_of_the_starting_weights():
    old = torch.arange(160).view(20, 8) % 2 == 0
    stages = play(masks={"0.weight": old}, rounds=1, reinit_rounds=(1,), random_rounds=(1,))
    assert [sum(left(stage[0])) for stage in stages] == [160, 128, 128, 128]
    assert all(not state.weights["0.weight"][~old].any() for stage in stages for state in stage)


def test_the_papers_rates_leave_the_papers_fractions_of_lenet():
    strategy = Lottery(LotteryOptions(rounds=15, rate=0.2, output_rate=0.1, scope="layer"))
    state, percent = begin(strategy, run_facts(LeNet300)), {}
    for round_ in range(1, 16):
        state = strategy.enter(state, round_)
        percent[round_] = round(100 * sum(left(state)) / 266_200, 1)
    assert [percent[round_] for round_ in (7, 9, 15)] == [21.1, 13.5, 3.6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rewind_step": 10}, "has 10 steps"),
        ({"rewind": "lr", "rewind_step": 1}, "leave out sparse.rewind_step"),
        ({"rounds": 3, "rate": 0.9, "scope": "layer"}, r"Round 3 would leave no weight in 0\.weight"),
        ({"output_rate": 0.1, "exclude": ("3",)}, "keeps dense"),
    ],
)
def test_impossible_settings_are_refused_when_planning(options, message):
    with pytest.raises(UserError, match=message):
        Lottery(LotteryOptions(**options)).plan(run_facts())
