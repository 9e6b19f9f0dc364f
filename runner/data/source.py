"""What the training loop needs from a dataset."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from runner.utils.model_calls import ModelInputs, each_tensor

HeldOut = Literal["val", "test"]


class Batch(NamedTuple):
    """This rank's share, on the device."""

    inputs: Any  # a tensor or a dictionary of them. Images are float32, and normalised
    targets: Any  # likewise. For images: int64 labels, or class probabilities after mixup or cutmix
    global_size: int  # samples in the batch over all ranks
    indices: np.ndarray | None = None  # of images: each one's place among those that its split is drawn from

    @property
    def size(self) -> int:
        return len(next(iter(self.inputs.values())) if isinstance(self.inputs, dict) else self.inputs)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device))

    def part(self, index: int, count: int) -> "Batch":
        return self.map(lambda tensor: tensor.tensor_split(count)[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(each_tensor(change, self.inputs), each_tensor(change, self.targets), self.global_size)


@dataclass(frozen=True)
class DataInfo:
    input_shape: tuple[int, ...]  # of images: channels, height and width, as the model sees them in evaluation
    classes: tuple[str, ...]  # by label
    train_samples: int  # in one epoch; 0 when opened for evaluation only
    val_samples: int
    test_samples: int = 0  # above 0 when `val_fraction` has set the dataset's own held-out split aside
    val_is_test: bool = False  # there is no validation split, and the test split is scored in its place
    sample: dict[str, Any] | None = None  # of other data: its `inputs` and `targets`, each tensor as [dtype, *shape]
    levels: dict[str, int] = field(default_factory=dict)  # how 16-bit and transparent files become pixels
    split: dict[str, Any] | None = field(default=None, repr=False, compare=False)  # a `History`, for checkpoints
    trained_on: dict[str, int] = field(default_factory=dict, compare=False)  # by held-out split, where any were

    @property
    def noun(self) -> str:
        return "image" if self.input_shape else "sample"

    def shape_at(self, height: int | None) -> tuple[int, ...]:
        """Of the images when they are scaled to that height."""
        if height is None or not self.input_shape:
            return self.input_shape
        channels, own_height, width = self.input_shape
        return channels, height, max(1, round(width * height / own_height))

    def blank_batch(self, samples: int, image_size: int | None = None) -> Batch:
        sample = self.sample or {"inputs": ["float32", *self.shape_at(image_size)], "targets": ["int64"]}
        return Batch(_blank(sample["inputs"], samples, 1), _blank(sample["targets"], samples, 0), samples)


def _blank(form: Any, samples: int, whole_number: int) -> ModelInputs:
    """Inputs that are whole numbers get ones, since an attention mask of zeros would hide everything."""

    def tensor(form: Any) -> Tensor:
        dtype = getattr(torch, form[0])
        return torch.full((samples, *form[1:]), 0 if dtype.is_floating_point else whole_number, dtype=dtype)

    return each_tensor(tensor, form)


@dataclass(frozen=True)
class Feed:
    """Where batches go, and at what size."""

    batch_size: int  # over all ranks
    device: torch.device
    image_size: int | None = None  # None: the dataset's
    channels_last: bool = False
    rank: int = 0
    world_size: int = 1
    window: int | None = None  # training batches are cut down to this height, at a random place
    upload: Callable[[Tensor], Tensor] | None = None  # the device's own way to take a tensor without waiting
    room: int = 0  # bytes of images that may stay on the device

    def put(self, tensor: Tensor) -> Tensor:
        return self.upload(tensor) if self.upload else tensor.to(self.device)


class Data(Protocol):
    info: DataInfo
    needs_workers: bool  # whether the latest training batches were made an image at a time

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
