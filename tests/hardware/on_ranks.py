"""Runs many command lines in one set of ranks, because starting the processes costs more than the runs."""

import contextlib
import functools
import gc
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from runner.cli import main
from runner.hardware import ranks
from runner.hardware.launch import run_on_ranks
from runner.training.checkpoint import CheckpointWriter
from runner.training.live import LiveStage
from tests.hardware.runs import stopping_at
from tests.quick_hydra import quick_hydra
from tests.support import Run, without_pictures


@dataclass
class Command:
    folder: Path
    overrides: tuple | None = None  # None resumes the folder
    stop_at: int | None = None  # the last rank alone gets SIGTERM in this step


@dataclass
class RankedRun(Run):
    saved_steps: list  # the step of each checkpoint that was written


def run_commands(commands, world_size):
    """The ranks see torchrun's environment. After every step they are checked to hold the same weights and masks."""
    outcomes = run_on_ranks(functools.partial(_run_all, commands), world_size)
    logs = [command.folder / "train.log" for command in commands]
    return [
        RankedRun(code, log.read_text() if log.exists() else "", command.folder, saved)
        for command, log, (code, saved) in zip(commands, logs, outcomes, strict=True)
    ]


def _run_all(commands):
    gc.freeze()  # or each collection walks all of torch
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    outcomes = []
    for number, command in enumerate(commands):
        fresh = command.overrides is not None
        arguments = [*command.overrides, f"hydra.run.dir={command.folder}"] if fresh else [f"resume={command.folder}"]
        stop_at = command.stop_at if rank == world_size - 1 else None
        with (
            _comparing_ranks(),
            _recording_saves() as saved,
            stopping_at(stop_at),
            without_pictures(),
            quick_hydra(),
        ):
            outcomes.append((main(arguments), saved))
        assert rank == 0 or not saved
        # No rank starts the next command, which may read this one's folder, before all have finished.
        ranks._store().set(f"finished/{number}/{rank}", str(outcomes[-1][0]))
        codes = {int(ranks._store().get(f"finished/{number}/{other}")) for other in range(world_size)}
        assert len(codes) == 1, (arguments, codes)
    return outcomes


def _comparing_ranks():
    train_step = LiveStage.train_step

    def comparing(self, *arguments):
        loss = train_step(self, *arguments)
        self.hook.save(self._state.model)
        weights = {name: parameter.detach().cpu() for name, parameter in self.engine.parameters.items()}
        own = {"weights": weights, "masks": self._state.model.masks, "scale": self.engine.loss_scale}
        torch.testing.assert_close(own, self.engine.ranks.broadcast(own), rtol=0, atol=0)
        return loss

    return mock.patch.object(LiveStage, "train_step", comparing)


@contextlib.contextmanager
def _recording_saves():
    save, steps = CheckpointWriter.save, []

    def recording(self, state, **flags):
        steps.append(state.progress.step)
        return save(self, state, **flags)

    with mock.patch.object(CheckpointWriter, "save", recording):
        yield steps
