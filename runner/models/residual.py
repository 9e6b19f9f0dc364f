"""Residual networks for small images."""

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock


def _conv_norm(in_channels: int, out_channels: int, kernel: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels)]


def _group(in_channels: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    reshapes = stride != 1 or in_channels != width
    shortcut = nn.Sequential(*_conv_norm(in_channels, width, 1, stride)) if reshapes else None
    first = BasicBlock(in_channels, width, stride, shortcut)
    return nn.Sequential(first, *(BasicBlock(width, width) for _ in range(blocks - 1)))


class ConvNet(nn.Module):
    """The default model. Nearly all its work is in wide repeated blocks, so both kinds of growth save time."""

    def __init__(self, in_channels: int = 1, num_classes: int = 10, width: int = 64, blocks: int = 4) -> None:
        super().__init__()
        half = (width + 1) // 2
        self.stem = nn.Sequential(
            *_conv_norm(in_channels, half, 3, 2),
            nn.ReLU(inplace=True),
            *_conv_norm(half, width, 3, 2),
            nn.ReLU(inplace=True),
        )
        self.blocks = _group(width, width, blocks, stride=1)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


class CifarResNet(nn.Module):
    """He et al.'s CIFAR ResNet of `depth` = 6n + 2 layers, with projection shortcuts."""

    def __init__(self, in_channels: int = 3, num_classes: int = 10, depth: int = 20, width: int = 16) -> None:
        super().__init__()
        blocks = (depth - 2) // 6
        self.stem = nn.Sequential(*_conv_norm(in_channels, width, 3, 1), nn.ReLU(inplace=True))
        self.layer1 = _group(width, width, blocks, stride=1)
        self.layer2 = _group(width, 2 * width, blocks, stride=2)
        self.layer3 = _group(2 * width, 4 * width, blocks, stride=2)
        self.fc = nn.Linear(4 * width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.layer3(self.layer2(self.layer1(self.stem(images)))).mean((2, 3)))
