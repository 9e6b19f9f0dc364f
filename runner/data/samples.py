"""A user's dataset whose samples are not images: each is (inputs, targets), and they are only batched."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from runner.data.custom import explained, make_datasets, seeded_everywhere
from runner.data.history import SampleKeys, Trained
from runner.data.options import DatasetOptions
from runner.data.sampling import derive, epoch_order, scored_shares, share
from runner.data.source import Batch, DataInfo, Feed, HeldOut
from runner.data.splitting import Purpose, ValidationSplit
from runner.errors import UserError
from runner.utils.model_calls import each_tensor


class Samples:
    """The `Data` protocol. Samples are read in this process."""

    needs_workers = False

    def __init__(
        self,
        factory: Callable[..., Any],
        options: DatasetOptions,
        seed: int,
        purpose: Purpose,
        models: Sequence[Trained],
    ) -> None:
        plain = DatasetOptions("custom", options.root, val_fraction=options.val_fraction)
        for key, value in vars(options).items():
            if value != getattr(plain, key):
                raise UserError(f"dataset.{key} is for images. Leave it out, or give the task `reads_images = True`.")
        self._seed = seed
        *training, held_out = make_datasets(factory, options, purpose != "score" or options.val_fraction > 0)
        self._splits = {"test" if options.val_fraction else "val": (held_out, np.arange(len(held_out)))}
        classes = tuple(map(str, getattr(held_out, "classes", ())))
        pool = SampleKeys.by_position(options.kind, classes, np.zeros(len(training[0]))) if training else None
        validation = ValidationSplit(pool, True, options, seed, models, purpose)
        for dataset in training:
            self._splits["train"] = dataset, np.flatnonzero(~validation.held)
            if options.val_fraction:
                self._splits["val"] = dataset, np.flatnonzero(validation.held)
        sizes = [len(self._splits[name][1]) if name in self._splits else 0 for name in ("train", "val", "test")]
        info = DataInfo((), classes, sizes[0], sizes[1], sizes[2])
        info = replace(info, split=validation.record, trained_on=validation.count_trained_on())
        inputs, targets = _collated(held_out, [0], [0])
        self.info = replace(info, sample={"inputs": each_tensor(_form, inputs), "targets": each_tensor(_form, targets)})

    def train_batches(self, feed: Feed, epoch: int, start: int, stop: int) -> Generator[Batch, None, None]:
        dataset, indices = self._splits["train"]
        order = indices[epoch_order(len(indices), self._seed, epoch, repeats=1)]
        for first in range(0, len(order), feed.batch_size)[start:stop]:
            everyone = order[first : first + feed.batch_size]
            own = everyone[share(len(everyone), feed.rank, feed.world_size)].tolist()
            seeds = [derive(self._seed, epoch, index) for index in own]
            yield Batch(*_collated(dataset, own, seeds), len(everyone)).map(feed.put)

    def eval_batches(self, feed: Feed, split: HeldOut, limit: int | None) -> Generator[Batch, None, None]:
        dataset, indices = self._splits[split]
        for own, global_size in scored_shares(indices, feed.batch_size, feed.rank, feed.world_size, limit):
            yield Batch(*_collated(dataset, own.tolist(), own.tolist()), global_size).map(feed.put)

    def close(self) -> None:
        pass


def _collated(dataset: Any, indices: list[int], seeds: list[int]) -> tuple[Any, Any]:
    name, samples = type(dataset).__name__, []
    for index, seed in zip(indices, seeds, strict=True):
        with explained(f"Sample {index} of {name} failed"), seeded_everywhere(seed):
            samples.append(dataset[index])
    with explained(f"Samples of {name} must all have one shape, but batching them failed"):
        batch = default_collate(samples)
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    parts = [part.values() if isinstance(part, dict) else [part] for part in batch] if is_pair else [[None]]
    if not all(isinstance(value, torch.Tensor) for part in parts for value in part):
        raise UserError(
            f"A sample of {name} must be (inputs, targets), each a tensor, an array, a number or a dictionary of them."
        )
    inputs, targets = (each_tensor(lambda it: it.float() if it.is_floating_point() else it, part) for part in batch)
    return inputs, targets


def _form(batched: torch.Tensor) -> list[Any]:
    return [str(batched.dtype).removeprefix("torch."), *batched.shape[1:]]
