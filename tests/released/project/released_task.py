"""A user's task. It is apart from released_plugins.py because the release of format 1 has no tasks."""

from torch import nn

from runner.tasks.base import Task


class SquaredError(Task):
    reads_images = True

    def __init__(self, margin):
        self.margin = margin

    def loss(self, outputs, batch):
        return (outputs - self.margin * nn.functional.one_hot(batch.targets, outputs.shape[1])).square().mean()
