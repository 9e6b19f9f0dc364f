"""A user's model that meets trouble at a known step, in whichever process its job runs.

A test arms it with a file named after the job's seed, in the folder TRIPWIRE_DIR. The file goes off once, and
holds a signal's name to raise, or `wait` to stand still until SIGTERM arrives.
"""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

TRIP_STEP = 6


class Tripwire(nn.Module):
    def __init__(self, in_channels, num_classes, width, crash):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, width, 3),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(width, num_classes),
        )
        self.crash, self.steps = crash, 0

    def forward(self, images):
        self.steps += self.training
        if self.training and self.steps == TRIP_STEP:
            if self.crash:
                raise RuntimeError("the model broke")
            _trip()
        return self.layers(images)


def _trip():
    from hydra.core.hydra_config import HydraConfig

    seed = next((item[5:] for item in HydraConfig.get().overrides.task if item.startswith("seed=")), "0")
    wire = Path(os.environ["TRIPWIRE_DIR"], seed)
    if not wire.exists():
        return
    action = wire.read_text()
    if action == "wait":
        _wait_for_sigterm(wire)
    else:
        wire.unlink()
        signal.raise_signal(signal.Signals[action])


def _wait_for_sigterm(wire):
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    wire.write_text(str(torch.get_num_threads()))
    wire.rename(wire.with_suffix(".waiting"))
    while not heard:
        time.sleep(0.02)
    signal.signal(signal.SIGTERM, previous)
    signal.raise_signal(signal.SIGTERM)
