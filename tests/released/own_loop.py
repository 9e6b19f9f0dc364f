"""A user's own loop around the wrappers."""

import torch
from torch import nn

from runner import sparse

STEPS, SAVED_AT = 9, 4  # in the middle of the second of three stages


def network():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(4))
    return nn.Sequential(nn.Linear(5, 8), nn.Sequential(*blocks), nn.Linear(8, 3))


def wrapped(kind):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    wrap = getattr(sparse, f"sparse_model_{kind}")
    return wrap(model, optimizer, steps_per_epoch=3, epochs_each_stage=[1, 1, -1]), optimizer


def train(model, optimizer, steps):
    """The loss of each step."""
    losses = []
    for step in steps:
        torch.manual_seed(step)
        inputs = torch.randn(16, 5)
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
