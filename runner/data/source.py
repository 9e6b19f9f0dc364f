"""What the training loop needs from a dataset."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

HeldOut = Literal["val", "test"]


@dataclass(frozen=True)
class DataInfo:
    input_shape: tuple[int, int, int]  # channels, height and width, as the model sees them in evaluation
    classes: tuple[str, ...]  # by label
    train_samples: int  # in one epoch; 0 when opened for evaluation only
    val_samples: int
    test_samples: int = 0  # above 0 when `val_fraction` has set the dataset's own held-out split aside


class Batch(NamedTuple):
    images: Tensor  # this rank's share: float32, normalised, on the device
    targets: Tensor  # int64 labels, or class probabilities after mixup or cutmix
    global_size: int  # samples in the batch over all ranks


@dataclass(frozen=True)
class Feed:
    """Where batches go, and at what size."""

    batch_size: int  # over all ranks
    device: torch.device
    image_size: int | None = None  # None: the dataset's
    channels_last: bool = False
    rank: int = 0
    world_size: int = 1


class Data(Protocol):
    info: DataInfo

    def train_batches(self, feed: Feed, epoch: int, start: int, stop: int) -> Generator[Batch, None, None]:
        """Batches `start` to `stop - 1` of an epoch (from 0). The epoch's last batch may be short.

        Order and augmentation follow from the seed, the epoch and the position alone: not from `start`, the
        workers, the number of ranks or the global generators, which are left as they were. Ranks' shares are
        consecutive slices of the global batch that differ by one sample at most.
        """

    def eval_batches(self, feed: Feed, split: HeldOut, limit: int | None) -> Generator[Batch, None, None]:
        """This rank's part of the split's first `limit` global batches: each sample once, no empty batch."""

    def close(self) -> None:
        """Stops any workers."""
