"""A user's classes, written against the release of format 1. They must go on working as they are."""

import dataclasses

import torch
from torch import nn

from runner.hardware.devices import Device
from runner.hardware.precision import Precision
from runner.sparse.stages import ModelState, Stage, StepHook, Strategy


class Perceptron(nn.Module):
    def __init__(self, in_channels, num_classes, image_size, input_shape, hidden):
        super().__init__()
        assert tuple(input_shape) == (in_channels, image_size, image_size)
        self.hidden = nn.Linear(in_channels * image_size**2, hidden)
        self.head = nn.Linear(hidden, num_classes)

    def forward(self, images):
        return self.head(self.hidden(images.flatten(1)).tanh())


class BrightRows(torch.utils.data.Dataset):
    classes = ("top", "middle", "bottom")

    def __init__(self, train, samples):
        self.images = torch.rand(samples, 1, 3, 3, generator=torch.Generator().manual_seed(int(train)))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].clone()
        image[0, index % 3] += 1
        return image, index % 3


class Averaging(torch.optim.Optimizer):
    def __init__(self, params, lr, keep):
        super().__init__(params, {"lr": lr, "keep": keep})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["keep"])
                weight.sub_(average, alpha=group["lr"])


class Falling:
    def __call__(self, done, total):
        return 1 - done / (2 * total)


def scaled_fp32(loss_scale):
    return Precision(
        level="O0",
        dtype=torch.float32,
        keep_batchnorm_fp32=False,
        master_weights=False,
        loss_scale=loss_scale,
        reason="a user's choice",
    )


class Board(Device):
    @property
    def description(self):
        return "a user's board"

    def accelerates(self, dtype):
        return False

    def peak_memory(self):
        return 4096

    def versions(self):
        return super().versions() | {"firmware": "7"}


class HalfThenWhole(Strategy):
    """Trains half of a Perceptron's hidden units, then all of them. The first pixel stays unconnected."""

    def __init__(self, damping):
        self.damping = damping

    def plan(self, setting):
        self.whole = setting.build_model(setting.seed).state_dict()
        units, inputs = self.whole["hidden.weight"].shape
        channels, height, width = setting.input_shape
        assert inputs == channels * height * width
        assert not setting.from_weights
        assert setting.total_steps == setting.epochs * setting.steps_per_epoch(setting.batch_size)
        self.shapes = {
            "hidden.weight": [units // 2, inputs],
            "hidden.bias": [units // 2],
            "head.weight": [len(self.whole["head.bias"]), units // 2],
        }
        attributes = {"hidden.out_features": units // 2, "head.in_features": units // 2}
        whole = Stage("whole", setting.total_steps // 2, setting.batch_size)
        architecture = {"shapes": self.shapes, "attributes": attributes}
        return [dataclasses.replace(whole, name="half", lr_scale=0.5, architecture=architecture), whole]

    def begin(self, state: ModelState):
        for tensors in filter(None, (state.weights, state.ema)):
            for name, shape in self.shapes.items():
                tensors[name] = tensors[name][_corner(shape)].clone()
        state.memory["gradient_norms"] = []
        return state

    def enter(self, state: ModelState, index):
        weights = {name: tensor.clone() for name, tensor in self.whole.items()}
        for name, tensor in state.weights.items():
            weights[name][_corner(tensor.shape)] = tensor
        ema = state.ema and {name: tensor.clone() for name, tensor in weights.items()}
        return ModelState(weights, optimizer={}, ema=ema, masks={}, memory=state.memory)

    def attach(self, state: ModelState, index, live):
        return _Holding(live, self.damping, list(state.memory["gradient_norms"]))

    def is_target(self, index, step):
        return index == 1


class _Holding(StepHook):
    def __init__(self, live, damping, gradient_norms):
        self.live, self.damping, self.gradient_norms = live, damping, gradient_norms

    def before_step(self, step):
        gradient = self.live.parameters["head.weight"].grad.mul_(self.damping)
        self.gradient_norms.append([step, gradient.norm().item()])

    def after_step(self, step):
        averaged = [self.live.ema["hidden.weight"]] if self.live.ema else []
        for tensor in (self.live.parameters["hidden.weight"], *self.live.moments("hidden.weight"), *averaged):
            tensor[:, 0] = 0

    def save(self, state):
        state.masks["hidden.weight"] = self.live.snapshot()["hidden.weight"] != 0
        state.memory["gradient_norms"] = list(self.gradient_norms)


def _corner(shape):
    return tuple(slice(size) for size in shape)
