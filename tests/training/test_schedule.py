import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.optim.options import ConstantOptions, DecayOptions, MultiStepOptions, StepOptions
from runner.optim.schedule import Schedule, built_in_curve
from runner.sparse.stages import Stage
from runner.training.timeline import lay_out, steps_per_epoch


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        (DecayOptions(), {0: 1, 2.5: (1 + math.sqrt(0.5)) / 2, 5: 0.5}),
        (DecayOptions(kind="linear", final_factor=0.2), {0: 1, 5: 0.6, 7.5: 0.4}),
        (DecayOptions(warmup_epochs=2, warmup_start=0.1), {0: 0.1, 1: 0.55, 2: 1, 6: 0.5}),
        (DecayOptions(kind="linear", per_epoch=True), {0.9: 1, 1: 0.9, 1.9: 0.9}),
        (StepOptions(step_size=3), {2.99: 1, 3: 0.1, 6.5: 0.01}),
        (
            MultiStepOptions(milestones=(2, 7), gamma=0.5, warmup_epochs=1, warmup_start=0),
            {0.5: 0.5, 1: 1, 2: 0.5, 7: 0.25},
        ),
        (ConstantOptions(), {0: 1, 9.9: 1}),
    ],
)
def test_factors_over_ten_epochs(options, factors):
    schedule = Schedule(options, built_in_curve(options))
    assert {done: schedule.factor(done, 10) for done in factors} == pytest.approx(factors)


@pytest.mark.parametrize(
    ("samples", "world_size", "steps"), [(64, 1, 4), (65, 1, 4), (66, 1, 5), (67, 2, 4), (5, 1, 1)]
)
def test_no_rank_is_left_a_single_sample(samples, world_size, steps):
    assert steps_per_epoch(16, samples=samples, world_size=world_size) == steps


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 5), st.sampled_from([10, 20, 50])), min_size=1, max_size=4))
def test_schedule_runs_on_whatever_the_batch_sizes(plan):
    spans = lay_out([Stage("", epochs * 100 // batch, batch) for epochs, batch in plan], lambda batch: 100 // batch)
    done = 0
    for span, (epochs, _) in zip(spans, plan, strict=True):
        assert span.schedule_position(0) == done
        done += epochs
        assert span.schedule_position(span.stage.steps) == done
    assert {span.schedule_epochs for span in spans} == {done}


def test_a_round_restarts_the_schedule():
    spans = lay_out([Stage("", 6, 1), Stage("", 6, 1, restarts_schedule=True)], lambda batch: 4)
    assert [(span.schedule_position(0), span.schedule_epochs, span.epochs) for span in spans] == [(0, 1.5, 2)] * 2
