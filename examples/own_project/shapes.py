"""A model and a dataset of one's own. Neither knows about the runner."""

import torch
from torch import Tensor, nn


class ShapeNet(nn.Module):
    def __init__(self, in_channels: int, num_classes: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(in_channels, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(4)
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        for block in self.blocks:
            features = features + block(features)
        return self.head(features.mean((2, 3)))


class Stripes(torch.utils.data.Dataset):
    """Noisy 8x8 images with a horizontal (0) or a vertical (1) stripe."""

    def __init__(self, train: bool, samples: int) -> None:
        generator = torch.Generator().manual_seed(int(train))
        self.images = 0.3 * torch.rand(samples, 1, 8, 8, generator=generator)
        for index, place in enumerate(torch.randint(8, (samples,), generator=generator).tolist()):
            self.images[index, 0].select(index % 2, place).fill_(1.0)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index], index % 2
