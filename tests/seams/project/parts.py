"""A user's own parts, small enough to work their figures out by hand."""

import json
from pathlib import Path

import torch
from torch import nn

from runner.reporting.logger import Logger
from runner.sparse.stages import Stage, StepHook, Strategy
from runner.sparse.structure.channels import Channels
from runner.tasks.base import Metric, Task


class Sums(torch.utils.data.Dataset):
    """Sample i has the inputs `digit` i mod 5 and `offset` i / 10, and their sum as its target."""

    def __init__(self, train):
        self.count = 14 if train else 7

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"digit": index % 5, "offset": torch.tensor([index / 10])}, {"sum": index % 5 + index / 10}


class Adder(nn.Module):
    """Before training it answers with the offset, so it is wrong by the digit."""

    def __init__(self):
        super().__init__()
        self.values = nn.Embedding(5, 1, _weight=torch.zeros(5, 1))

    def forward(self, digit, offset):
        return {"answer": (self.values(digit) + offset)[:, 0]}


class Regression(Task):
    metrics = (Metric("distance", smaller_is_better=True),)

    def loss(self, outputs, batch):
        return (outputs["answer"] - batch.targets["sum"]).square().mean()

    def measure(self, outputs, batch):
        return {"distance": (outputs["answer"] - batch.targets["sum"]).abs().sum()}


class Cut(Strategy):
    """Each later stage keeps the stronger half of the first hidden layer, which no plan could know beforehand."""

    def plan(self, setting):
        self.facts = setting
        return [Stage(f"cut {cuts}", setting.total_steps // 3, setting.batch_size) for cuts in range(3)]

    def enter(self, state, index):
        strength = state.weights["fc1.weight"].norm(dim=1)
        return Channels(self.facts, state).keep({"fc1.weight": strength.topk(len(strength) // 2).indices})

    def pictures(self):
        return {"cuts.png": lambda figure, summary: figure.subplots().plot([it["params"] for it in summary["stages"]])}


class Watch(Strategy):
    def attach(self, state, index, live):
        return GradientWatch(live)


class GradientWatch(StepHook):
    def __init__(self, live):
        self.weight, self.seen = live.parameters["values.weight"], {}

    def with_gradients(self, step, skipped):
        self.seen = {"gradient_sum": 0 if skipped else self.weight.grad.sum(), "was_skipped": bool(skipped)}

    def figures(self):
        return self.seen


class Diary(Logger):
    def __init__(self, path, fails_at=None):
        self.path, self.fails_at = Path(path), fails_at

    def note(self, *entry):
        with self.path.open("a") as file:
            print(json.dumps(entry), file=file)

    def start(self, run):
        self.note("start", run.step, run.config["epochs"])

    def log(self, figures, step):
        if step == self.fails_at:
            raise ConnectionError("the server is away")
        self.note("row" if "epoch" in figures else "loss", step, figures)

    def log_picture(self, path):
        self.note("picture", path.name, path.is_file())

    def finish(self, summary):
        self.note("finish", summary["status"], summary["steps"])


class Slowing(torch.optim.Optimizer):
    """Keeps its state in its groups: a count that it adds, and a setting that it changes."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "brake": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"], group["brake"] = group.get("step", 0) + 1, group["brake"] * 0.5
            for parameter in group["params"]:
                parameter -= group["lr"] * group["brake"] / group["step"] * parameter.grad
