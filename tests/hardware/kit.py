"""Small models and a bare training step, for tests of the engine."""

import io

import pytest
import torch
from torch import nn

from runner.hardware.options import AmpOptions
from runner.hardware.precision import choose_precision
from runner.hardware.ranks import Ranks
from runner.optim.optimizers import optimizer_factory
from runner.optim.options import AdamOptions, SgdOptions
from runner.training.engine import Engine

LEVELS = ["O0", "O1", "O2", "O3"]
PLAIN_SGD = SgdOptions(lr=1.0, momentum=0.0, weight_decay=0.0)


def options_of(kind):
    return (SgdOptions if kind.endswith("sgd") else AdamOptions)(kind=kind, lr=0.02, weight_decay=0.01)


def conv_net(norm=True):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        middle = nn.BatchNorm2d(4) if norm else nn.Identity()
        return nn.Sequential(nn.Conv2d(3, 4, 3, bias=not norm), middle, nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))


class Dot(nn.Module):
    """Its output is weight . image, so with that as the loss the gradient is the image."""

    def __init__(self, *values):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([values]))

    def forward(self, images):
        return nn.functional.linear(images.flatten(1), self.weight)


def batch(seed, size=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 3, 4, 4, generator=generator), torch.randint(3, (size,), generator=generator)


def engine_for(model, device, level="O0", optimizer=PLAIN_SGD, ranks=None, amp=None, **arguments):
    amp = AmpOptions(kind=level, **(amp or {}))
    if amp.dtype != "auto" and not device.runs(getattr(torch, amp.dtype)):
        pytest.skip(f"{device.description} has no {amp.dtype}")
    precision = choose_precision(amp, device, model, optimizer.kind)
    arguments.setdefault("make_optimizer", optimizer_factory(optimizer, device))
    engine = Engine(model, device=device, precision=precision, ranks=ranks or Ranks(), **arguments)
    engine.train()
    return engine


def train_step(engine, images, targets, parts=1):
    for index, (some_images, some_targets) in enumerate(zip(images.chunk(parts), targets.chunk(parts), strict=True)):
        with engine.micro_batch(last=index == parts - 1):
            logits = engine.forward(some_images)
            engine.backward(nn.functional.cross_entropy(logits, some_targets.to(logits.device)) / parts)
    engine.step(1.0)
    engine.publish()


def step_with_gradient(engine, *gradient, lr_factor=1.0):
    """One step of a `Dot` model."""
    engine.backward(engine.forward(torch.tensor(gradient).view(1, -1, 1, 1)).sum())
    engine.step(lr_factor)
    engine.publish()


def rebuilt(engine, model, device, level="O0", optimizer=PLAIN_SGD, **arguments):
    """A new engine from what a checkpoint would hold of this one."""
    file = io.BytesIO()
    torch.save([engine.weights(), engine.optimizer_state(), engine.scaler_state()], file)
    engine.close()
    file.seek(0)
    weights, moments, scaler = torch.load(file, weights_only=True)
    model.load_state_dict(weights)
    return engine_for(
        model, device, level, optimizer, optimizer_state=moments["state"], scaler_state=scaler, **arguments
    )


def assert_same(actual, expected, device_kind="cpu"):
    """Bit for bit on the CPU. Accelerators' kernels need not repeat."""
    tolerance = 0 if device_kind == "cpu" else 5e-3
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
