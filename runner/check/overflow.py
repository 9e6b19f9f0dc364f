"""The dynamic loss scale, which the comparisons leave out in float16 because it skips their first steps."""

from contextlib import closing

import torch

from runner.check.outcome import CheckError, Passed
from runner.check.session import Session
from runner.check.stage import components, live_stage, random_batch
from runner.sparse.stages import Stage
from runner.training.engine import Engine

_BATCH = 8


def check_overflow(session: Session) -> Passed:
    session.require_type("float16")
    with session.open_run("amp=O1", "amp.dtype=float16") as run:
        parts = components(run)
        engine = live_stage(parts, Stage("overflow", 2, _BATCH)).engine
        batch = random_batch(parts, _BATCH, engine.channels_last)

        def step_moves(loss_factor: float) -> bool:
            before = _parameters(engine)
            engine.backward(parts.task.loss(engine.forward(batch.inputs), batch) * loss_factor)
            engine.step(1.0)
            return not torch.equal(before, _parameters(engine))

        with closing(engine):
            scale = engine.loss_scale
            if step_moves(1e6) or (engine.skipped_steps, engine.loss_scale) != (1, scale / 2):
                raise CheckError("An overflow in float16 went unnoticed, which ruins a run. Use amp=O0 or bfloat16.")
            if not step_moves(1e-3) or engine.skipped_steps != 1:
                raise CheckError("A float16 step that did not overflow changed no weights. Use amp=O0 or bfloat16.")
    return "an overflow skips its step, and the next one trains", {}


def _parameters(engine: Engine) -> torch.Tensor:
    weights = engine.weights()
    return torch.cat([weights[name].flatten() for name in engine.parameters])
