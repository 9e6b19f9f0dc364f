"""Small models from other tools' examples and from the pruning papers."""

import math

from torch import Tensor, nn


class Toy(nn.Module):
    """The model of msModelSlim's sample. It is linear, so it shows mechanics and not accuracy."""

    def __init__(self, in_channels: int = 3, num_classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Conv2d(in_channels, 32, 1, bias=False)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(32, 64, 1, bias=False), nn.BatchNorm2d(64), nn.Conv2d(64, 32, 1, bias=False))
                for _ in range(4)
            )
        )
        self.head = nn.Linear(32, num_classes, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


class LeNet300(nn.Module):
    """LeNet-300-100, with the Gaussian Glorot initialisation of the lottery-ticket paper."""

    def __init__(
        self, input_shape: tuple[int, int, int] = (1, 28, 28), num_classes: int = 10, leak: float = 0.01
    ) -> None:
        super().__init__()
        self.leak = leak
        self.fc1 = nn.Linear(math.prod(input_shape), 300)
        self.fc2 = nn.Linear(300, 100)
        self.fc3 = nn.Linear(100, num_classes)
        for layer in (self.fc1, self.fc2, self.fc3):
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        hidden = nn.functional.leaky_relu(self.fc1(images.flatten(1)), self.leak)
        return self.fc3(nn.functional.leaky_relu(self.fc2(hidden), self.leak))


class BatchNormMlp(nn.Module):
    """The model of Torchbearer's Apex example."""

    def __init__(self, input_shape: tuple[int, int, int] = (1, 28, 28), num_classes: int = 10) -> None:
        super().__init__()
        self.hidden = nn.Linear(math.prod(input_shape), 100)
        self.norm = nn.BatchNorm1d(100)
        self.head = nn.Linear(100, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.hidden(images.flatten(1)).relu()))


class SwishUnit(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        nn.init.kaiming_normal_(conv.weight)
        super().__init__(conv, nn.BatchNorm2d(out_channels), nn.SiLU())


class SwishNet(nn.Module):
    """The model of TorchFusion's fp16 example."""

    def __init__(self, in_channels: int = 3, num_classes: int = 10) -> None:
        super().__init__()
        self.group1 = self._group(in_channels, 64)
        self.group2 = self._group(64, 128)
        self.group3 = self._group(128, 256)
        self.between = nn.Sequential(nn.Dropout(0.25), nn.MaxPool2d(3, stride=2))
        self.head = nn.Linear(256, num_classes)
        nn.init.xavier_normal_(self.head.weight)

    @staticmethod
    def _group(in_channels: int, width: int) -> nn.Sequential:
        return nn.Sequential(SwishUnit(in_channels, width), SwishUnit(width, width), SwishUnit(width, width))

    def forward(self, images: Tensor) -> Tensor:
        features = self.between(self.group1(images))
        features = self.between(self.group2(features))
        return self.head(self.group3(features).mean((2, 3)))
