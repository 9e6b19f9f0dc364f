import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.hardware.base import Device
from runner.optim.options import SgdOptions
from tests.hardware.kit import Dot, engine_for, options_of, rebuilt, step_with_gradient

DYNAMIC = {"dtype": "float16", "loss_scale": "dynamic"}
MOMENTUM = SgdOptions(lr=1.0, momentum=0.5, weight_decay=0.0)


def at_scale(scale, clean_steps=0):
    return {"dynamic": True, "scale": scale, "clean_steps": clean_steps, "skipped_steps": 0}


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_one_infinite_gradient_skips_one_step(opened, level, bad):
    engine = engine_for(Dot(1.0, 2.0), opened, level, MOMENTUM, amp=DYNAMIC, scaler_state=at_scale(8.0), clip_norm=9)
    step_with_gradient(engine, bad, 0.25)
    assert engine.weights()["weight"].tolist() == [[1, 2]]
    assert (engine.skipped_steps, engine.loss_scale) == (1, 4)
    step_with_gradient(engine, 0.5, 0.25)
    assert engine.weights()["weight"].tolist() == [[0.5, 1.75]]
    assert (engine.skipped_steps, engine.loss_scale) == (1, 4)


def test_a_skipped_step_does_not_age_adam(opened):
    engine = engine_for(Dot(1.0), opened, "O2", options_of("adam"), amp=DYNAMIC, scaler_state=at_scale(8.0))
    for gradient in (math.inf, 0.5, math.inf):
        step_with_gradient(engine, gradient)
    assert engine.optimizer_state()["state"]["weight"]["step"] == 1
    assert engine.weights()["weight"].item() == pytest.approx(1 - 0.02)  # Adam's first step is its rate


@pytest.mark.parametrize("loss_scale", ["dynamic", 128.0])
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize(("gradient", "update"), [((3.0, 4.0), (0.6, 0.8)), ((0.3, 0.4), (0.3, 0.4))])
def test_clipping_follows_unscaling(opened, level, loss_scale, gradient, update):
    amp = {"dtype": "float16", "loss_scale": loss_scale}
    engine = engine_for(Dot(0.0, 0.0), opened, level, amp=amp, scaler_state=at_scale(128.0), clip_norm=1.0)
    step_with_gradient(engine, *gradient)
    assert (-engine.weights()["weight"][0]).tolist() == pytest.approx(update, abs=2e-3)


def test_scaling_rescues_a_gradient_too_small_for_float16(opened):
    updates = []
    for loss_scale in (1.0, "dynamic"):
        engine = engine_for(Dot(0.0), opened, "O2", amp={"dtype": "float16", "loss_scale": loss_scale})
        engine.backward(engine.forward(engine.weights()["weight"].new_ones(1, 1, 1, 1)).sum() * 2**-28)
        engine.step(1.0)
        updates.append(-engine.weights()["weight"].item())
    assert updates == [0, 2**-28]


def test_a_static_scale_never_skips():
    engine = engine_for(Dot(1.0), Device(), "O2", amp={"loss_scale": 128.0})
    step_with_gradient(engine, math.inf)
    assert (engine.weights()["weight"].item(), engine.skipped_steps, engine.loss_scale) == (-math.inf, 0, 128)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([-14, 0, 16, 23, 24]), st.sampled_from([0, 1997, 1999]), st.lists(st.booleans(), max_size=6))
def test_the_scale_follows_apexs_rule(exponent, clean, overflows):
    engine = engine_for(Dot(1.0), Device(), amp={"loss_scale": "dynamic"}, scaler_state=at_scale(2.0**exponent, clean))
    for overflow in overflows:
        step_with_gradient(engine, math.inf if overflow else 1.0)
        if overflow:
            exponent, clean = max(exponent - 1, -14), 0
        elif (clean := clean + 1) == 2000:
            exponent, clean = min(exponent + 1, 24), 0
    assert engine.scaler_state() == at_scale(2.0**exponent, clean) | {"skipped_steps": sum(overflows)}


def test_the_count_of_skipped_steps_survives_a_change_of_level(opened):
    engine = engine_for(Dot(1.0), opened, "O2", amp=DYNAMIC)
    step_with_gradient(engine, math.inf)
    assert (engine.loss_scale, engine.skipped_steps) == (2**15, 1)
    engine = rebuilt(engine, Dot(0.0), opened, "O0")
    assert (engine.loss_scale, engine.skipped_steps) == (1, 1)
    engine = rebuilt(engine, Dot(0.0), opened, "O1")
    assert (engine.loss_scale, engine.skipped_steps) == (2**16, 1)
