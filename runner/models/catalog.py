"""The built-in models by `kind`."""

from collections.abc import Callable

from torch import nn

from runner.models.residual import CifarResNet, ConvNet
from runner.models.small import BatchNormMlp, LeNet300, SwishNet, Toy
from runner.models.zoo import torchvision_model

MODELS: dict[str, Callable[..., nn.Module]] = {
    "convnet": ConvNet,
    "toy": Toy,
    "lenet300": LeNet300,
    "mlp_bn": BatchNormMlp,
    "swishnet": SwishNet,
    "resnet20": CifarResNet,
    "torchvision": torchvision_model,
}
