"""Short runs of every sparse strategy, and a way to stop one at a chosen step."""

import contextlib
import signal
from pathlib import Path
from unittest import mock

import torch

from runner.training.loop import Trainer
from tests.support import TINY

# Three stages (or epochs) of two steps each.
SHORT = (*TINY, "dataset.train_samples=32", "dataset.val_samples=7", "optimizer.lr=0.02")
STRATEGIES = {
    "width": ("sparse=width", "sparse.epochs_each_stage=[1,1,-1]"),
    "depth": ("sparse=depth", "sparse.epochs_each_stage=[1,1,-1]"),
    "compound": ("sparse=compound", "sparse.epochs_each_stage=[1,1,-1]"),
    "prune": ("sparse=prune", "sparse.sparsity=0.5", "sparse.start_epoch=0", "sparse.end_epoch=2"),
    "channels": ("sparse=channels", "sparse.cuts=2", "sparse.start_epoch=1", "sparse.end_epoch=2"),
    "lottery": ("sparse=lottery", "sparse.rounds=2", "sparse.rate=0.5", "epochs=1"),
}
ANY_MODEL = tuple(override for override in SHORT if not override.startswith("model."))
OWN_PROJECT = ("--config-dir", str(Path(__file__).with_name("own_project")))
# Three steps an epoch. Validation's second batch is one image, so some ranks have no share of it.
SEVEN_IMAGES = (*OWN_PROJECT, "dataset=seven", "batch_size=6", "epochs=2", "workers=0", "device=cpu", "amp=O0")
LAST_STEP = 6
MIDDLE_STEP = 3  # inside the second stage, and halfway up the pruning ramp


@contextlib.contextmanager
def stopping_at(step):
    """Sends this process SIGTERM as that step begins."""
    train_step = Trainer._step

    def signalling(self, *arguments):
        if self.progress.step + 1 == step:
            signal.raise_signal(signal.SIGTERM)
        return train_step(self, *arguments)

    with mock.patch.object(Trainer, "_step", signalling):
        yield


def trained_state(run):
    checkpoint = run.checkpoint()
    parts = {part: checkpoint[part] or {} for part in ("state_dict", "masks", "ema")}
    return parts | {"optimizer": checkpoint["optimizer"]["state"]}


def completed(run):
    assert run.code == 0, run.output
    assert run.summary["status"] == "completed"
    return run


def interrupted(run, step):
    assert run.code == 130, run.output
    assert (run.summary["status"], run.checkpoint()["step"]) == ("interrupted", step)
    return run


def assert_mostly_close(actual, expected, tolerance):
    """For weights after different kernels: a rounding error can prune another weight, or flip Adam's first step."""
    assert actual.keys() == expected.keys()
    close = torch.cat([torch.isclose(actual[name], expected[name], tolerance, tolerance).flatten() for name in actual])
    assert close.float().mean() > 0.99
