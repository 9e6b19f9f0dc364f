"""A user's classes, for tests of devices and ranks."""

import os
import signal
from pathlib import Path

import torch
from torch import nn


class SevenImages:
    """Image k is bright in channel k % 3. Of the seven that validate, the first four carry that channel as label."""

    classes = ("red", "green", "blue")

    def __init__(self, train):
        self.targets = [index % 3 for index in range(18)] if train else [0, 1, 2, 0, 2, 0, 1]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return torch.eye(3)[index % 3].view(3, 1, 1).expand(3, 2, 2), self.targets[index]


class Brightest(nn.Module):
    """Predicts the brightest channel."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, images):
        return self.gain * images.mean((2, 3))


class WithDropout(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(192, 16), nn.Dropout(0.5), nn.ReLU(), nn.Linear(16, num_classes))


class HardCodesCuda(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.hidden, self.head = nn.Linear(192, 16).cuda(), nn.Linear(16, num_classes)
        self.offset = torch.zeros(16).cuda()

    def forward(self, images):
        hidden = self.hidden(images.cuda().flatten(1)) + self.offset
        return self.head(hidden.relu() * torch.ones(16, device="cuda"))


class Dies(Brightest):
    """The first time that rank 1 reaches its `step`th step, it is killed. `marker` remembers that."""

    def __init__(self, step, marker):
        super().__init__()
        self.steps_left, self.marker = step, Path(marker)

    def forward(self, images):
        self.steps_left -= self.training
        if not self.steps_left and os.environ["RANK"] == "1" and not self.marker.exists():
            self.marker.write_text(os.environ["MASTER_PORT"])
            signal.raise_signal(signal.SIGKILL)
        return super().forward(images)
