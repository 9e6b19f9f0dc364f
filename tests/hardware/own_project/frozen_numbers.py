"""A user's classes that a careless replay would get wrong. Most misbehave only after the first replays."""

import itertools
import random
import time

import numpy as np
import torch
from torch import nn

from runner.sparse.stages import StepHook, Strategy
from runner.tasks.classification import Classification

LATE = 7
calls = 0
shared = {"factor": 1.0}


class Scaled(nn.Module):
    """`how` names the method that gives a factor for its logits."""

    class_calls = 0

    def __init__(self, num_classes, how="steady"):
        super().__init__()
        global calls
        calls = Scaled.class_calls = self.calls = 0
        shared["factor"] = self.factor = 1.0
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.Dropout(0.5), nn.Linear(16, num_classes))
        self.register_buffer("count", torch.zeros(()))
        self.how, self.host_count, self.rng = how, torch.zeros(()), np.random.default_rng(0)
        self.counter = itertools.count().__next__ if how == "closure" else None
        self.numbers = (1 + (step > LATE) for step in range(1000)) if how == "generator" else None

    def forward(self, images):
        return self.body(images) * (getattr(self, self.how)(images) if self.training and not images.is_cpu else 1)

    def steady(self, images):
        return shared["factor"] * self.factor

    def buffer_in_place(self, images):
        return 1 + self.count.add_(1) / 10

    def each_epoch(self, images):
        return self.factor

    def train(self, mode=True):
        self.factor += 0.25 * (self.how == "each_epoch" and not mode)
        return super().train(mode)

    def attribute(self, images):
        self.calls += 1
        return 1 + (self.calls > LATE)

    def class_attribute(self, images):
        Scaled.class_calls += 1
        return 1 + (Scaled.class_calls > LATE)

    def global_variable(self, images):
        global calls
        calls += 1
        return 1 + (calls > LATE)

    def late_import(self, images):
        import odd_parts

        odd_parts.calls = getattr(odd_parts, "calls", 0) + 1
        return 1 + (odd_parts.calls > LATE)

    def tensor_attribute(self, images):
        weight = self.body[1].weight
        weight.calls = getattr(weight, "calls", 0) + 1
        return 1 + (weight.calls > LATE)

    def gradient_hook(self, images):
        if not self.calls:
            self.calls, steps = 1, []
            self.body[1].weight.register_post_accumulate_grad_hook(lambda _: steps.append(1))
        return 1

    def not_finite(self, images):
        self.count.fill_(torch.nan)
        return 1

    def closure(self, images):
        return 1 + (self.counter() > LATE)

    def generator(self, images):
        return next(self.numbers)

    def host_tensor(self, images):
        return 1 + bool(self.host_count.add_(1) > LATE)

    def replaced_buffer(self, images):
        self.count = self.count + 1
        return 1 + self.count / 10

    def own_generator(self, images):
        return 1 + (self.rng.random() < 0.01)

    def python_random(self, images):
        return 1 + (random.random() < 0.01)

    def torch_random(self, images):
        return 1 + bool(torch.rand(()) < 0.01)

    def clock(self, images):
        return 1 + time.perf_counter() % 1

    def item(self, images):
        return 1 + (images.mean().item() > 0)

    def mask(self, images):
        return images[images > 0].mean()

    def upload(self, images):
        return torch.tensor(2.0, device=images.device)


class WarmingTask(Classification):
    steps = 0

    def loss(self, outputs, batch):
        self.steps += outputs.requires_grad and not outputs.is_cpu
        return super().loss(outputs, batch) * (1 + (self.steps > LATE))


class Meddling(Strategy):
    """It scales gradients by the step, and late in the run changes a number of the model's and freezes a layer."""

    def attach(self, state, index, live):
        class Hook(StepHook):
            def with_gradients(self, step, skipped):
                live.parameters["body.1.weight"].grad.mul_(1 / step)

            def after_step(self, step):
                if step == LATE:
                    shared["factor"] = 2.0
                if step == 2 * LATE:
                    live.parameters["body.3.bias"].requires_grad_(False)

        return Hook()


class Lagging(torch.optim.Optimizer):
    """It counts in Python, and keeps the last gradient without copying it."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (it for it in group["params"] if it.grad is not None):
                state = self.state[weight]
                state["step"] = state.get("step", 0) + 1
                weight.sub_(state.get("last", weight.grad), alpha=group["lr"] / state["step"])
                state["last"] = weight.grad


class Jagged:
    def __call__(self, done, total):
        return 1 + done * 7 % 1
