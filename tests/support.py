"""Running the real command line from tests."""

import csv
import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils import backend_registration

from runner.config import auto
from runner.config.groups import GROUPS
from runner.reporting.run import RunReporter

ROOT = Path(__file__).resolve().parents[1]
MODELS = {kind: GROUPS["model"].builder(kind) for kind in GROUPS["model"].options}

# Four steps an epoch. Later overrides of the same keys win.
TINY = (
    "preset=none",
    "dataset=synthetic",
    "dataset.image_size=8",
    "dataset.train_samples=64",
    "dataset.val_samples=20",
    "model.width=16",
    "batch_size=16",
    "epochs=3",
    "workers=0",
    "device=cpu",
    "amp=O0",
)

CAN_SIMULATE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
needs_simulation = pytest.mark.skipif(
    not CAN_SIMULATE,
    reason="this torch cannot register a device written in Python, as the simulated NPU is",
)


@dataclass
class Run:
    code: int
    output: str
    folder: Path

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def metrics(self):
        with (self.folder / "metrics.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def checkpoint(self, name="checkpoint.pth.tar"):
        return torch.load(self.folder / name, weights_only=True)


@contextmanager
def without_pictures():
    """Drawing takes longer than these runs' training."""
    with mock.patch.object(RunReporter, "_draw"), mock.patch("runner.modes.findings._draw", return_value=[]):
        yield


def start_process(*arguments, cwd=None):
    command = [sys.executable, "-m", "runner", *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd or ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert torch.equal(tensor, second[name]), name


def printed_values(text):
    """What `--cfg job` has printed, as a run without a preset takes it."""
    return auto.resolve(OmegaConf.create(text))[0] | {"preset": "none"}
