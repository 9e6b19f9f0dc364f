"""A small network for images of about 32 px, made to learn in few epochs. The ideas are from Jordan's airbench."""

import torch
from torch import Tensor, nn

_PATCH = 2
# Added to each variance, so that directions which hold little but noise are not blown up.
_VARIANCE_FLOOR = 5e-4
_LOGIT_SCALE = 1 / 3


class Whitening(nn.Module):
    """Fixed filters that turn each patch into uncorrelated values of variance one, followed by their negatives.

    With both signs, the activation after it loses nothing.
    """

    filters: Tensor

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        size = in_channels * _PATCH**2
        self.out_channels = 2 * size
        # Until it is fitted, it passes the pixels on as they are.
        self.register_buffer("filters", _with_negatives(torch.eye(size)))

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        # An image at a time, since its overlapping patches take four times its memory.
        patches = (nn.functional.unfold(image.float(), _PATCH) for image in images.cpu())
        covariance = torch.stack([each @ each.T / each.shape[1] for each in patches]).mean(0)
        variances, directions = torch.linalg.eigh(covariance)
        rows = directions.T.flip(0) / (variances.flip(0)[:, None].clamp(min=0) + _VARIANCE_FLOOR).sqrt()
        self.filters.copy_(_with_negatives(rows))

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.conv2d(images, self.filters.to(images.dtype))


def _with_negatives(rows: Tensor) -> Tensor:
    return torch.cat([rows, -rows]).unflatten(1, (-1, _PATCH, _PATCH))


def _identity_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Its first filters pass their channel on; any others are random."""
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:in_channels])
    return conv


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = _identity_conv(width, width)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, features: Tensor) -> Tensor:
        return features + nn.functional.gelu(self.norm(self.conv(features)))


class Halve(nn.Module):
    """Max pooling that drops an odd last row, which is cheaper than padding it, unless there is no other."""

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.max_pool2d(features, 2, ceil_mode=bool(min(features.shape[2:]) == 1))


def _group(in_channels: int, width: int, blocks: int) -> nn.Sequential:
    # Pooling before the norm leaves it a quarter of the values.
    entry = [_identity_conv(in_channels, width), Halve(), nn.BatchNorm2d(width), nn.GELU()]
    return nn.Sequential(*entry, *(Block(width) for _ in range(blocks)))


class QuickNet(nn.Module):
    def __init__(self, in_channels: int = 3, num_classes: int = 10, width: int = 32, blocks: int = 1) -> None:
        super().__init__()
        self.whitening = Whitening(in_channels)
        self.group1 = _group(self.whitening.out_channels, width, blocks)
        self.group2 = _group(width, 3 * width, blocks)
        self.group3 = _group(3 * width, 3 * width, blocks)
        self.head = nn.Linear(3 * width, num_classes, bias=False)

    def fit_to_data(self, images: Tensor) -> None:
        """Sets the whitening filters from a few thousand normalised training images."""
        self.whitening.fit(images)

    def forward(self, images: Tensor) -> Tensor:
        features = self.group3(self.group2(self.group1(nn.functional.gelu(self.whitening(images)))))
        return self.head(features.amax((2, 3))) * _LOGIT_SCALE
