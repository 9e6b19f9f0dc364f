"""Serves a dataset's splits a batch at a time."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from runner.data.augment import BatchAugment, Normalize, SampleAugment, mirror, shift
from runner.data.images import ArrayImages, Images, Split
from runner.data.options import AugmentOptions, DatasetOptions
from runner.data.rendering import Job, Renderer, RenderPool, render_here
from runner.data.resident import DeviceImages
from runner.data.resizing import Resizer
from runner.data.sampling import batch_positions, derive, epoch_order, generator, scored_shares, share
from runner.data.source import Batch, DataInfo, Feed, HeldOut

Pixels = Generator[tuple[np.ndarray | Tensor, np.ndarray | Tensor], None, None]  # and labels, here or on the device

_BYTES_AT_ONCE = 2**24  # of the batches that a card prepares together


class Batches:
    """The `Data` protocol, for every kind of dataset.

    Images in memory are resized once for each size and then indexed, cropped and flipped a batch at a time, on the
    device if they fit there. Files, TrivialAugment, and resized crops that no card makes go through workers.
    """

    def __init__(self, info: DataInfo, splits: dict[str, Split], options: DatasetOptions, seed: int, workers: int):
        self.info, self.needs_workers = info, False
        self.augment = options.augment  # a preset sets its strength once it has seen `info`
        self._splits = splits
        self._options = options
        self._seed = seed
        self._workers = workers
        self._resized: dict[str, tuple[Resizer, np.ndarray]] = {}
        self._on_device: dict[str, DeviceImages] = {}
        self._pool = RenderPool([split.images for split in splits.values()], workers)

    def train_batches(self, feed: Feed, epoch: int, start: int, stop: int) -> Generator[Batch, None, None]:
        split, augment = self._splits["train"], self.augment.in_epoch(epoch)
        seed = derive(self._seed, epoch)
        count = len(split)
        resizer = self._resizer(feed, self._options.train_size)
        order = split.indices[epoch_order(count, self._seed, epoch, augment.repeats)]
        numbers = range(start, min(stop, math.ceil(count / feed.batch_size)))
        mixes = augment.mixup > 0 or augment.cutmix > 0
        # Mixing pairs each image with the one before it in the global batch, so a rank renders that one as well.
        borrowed = int(mixes and feed.world_size > 1)

        def positions(number: int) -> np.ndarray:
            everyone = batch_positions(number, feed.batch_size, count, augment.repeats)
            if feed.world_size == 1:
                return everyone
            own = share(len(everyone), feed.rank, feed.world_size)
            return everyone[np.arange(own.start - borrowed, own.stop)]

        jobs = ((order[at], at) for at in map(positions, numbers))
        rendered = self._augmented(feed, jobs, resizer, self._largest(feed, split) + borrowed, epoch)
        normalize = self._normalize(feed, resizer, split.images)
        finish = BatchAugment(augment, len(self.info.classes), count, seed) if mixes or augment.erasing else None
        with closing(rendered):
            for number, (pixels, labels) in zip(numbers, rendered, strict=False):
                images, targets = normalize(pixels, labels)
                if finish is not None:
                    images, targets = finish(images, targets, positions(number), number)
                    images, targets = images[borrowed:].contiguous(memory_format=normalize.layout), targets[borrowed:]
                if feed.window is not None:
                    # One place for the whole batch: a view, which the engine lays out anew.
                    size = self.info.shape_at(feed.window)[1:]
                    top, left = generator(seed, "window", number).integers(np.subtract(resizer.size, size).clip(0) + 1)
                    images = images[:, :, top : top + size[0], left : left + size[1]]
                global_size = min(feed.batch_size, count - number * feed.batch_size)
                yield Batch(images, targets, global_size, order[positions(number)[borrowed:]])

    def eval_batches(self, feed: Feed, split: HeldOut, limit: int | None) -> Generator[Batch, None, None]:
        images, indices = self._splits[split].images, self._splits[split].indices
        resizer = self._resizer(feed)
        shares = scored_shares(indices, feed.batch_size, feed.rank, feed.world_size, limit)
        if not shares:
            return
        if (held := self._held(split, resizer)) is not None:
            take = resident.take if (resident := self._resident(split, held, feed)) else partial(held.take, axis=0)
            rendered: Pixels = ((take(own), images.labels[own]) for own, _ in shares)
        else:
            renderer = Renderer(images, resizer.centre, (*resizer.size, resizer.channels), seed=0)
            rendered = self._stream(renderer, ((own, own) for own, _ in shares), len(shares[0][0]))
        normalize = self._normalize(feed, resizer, images)
        with closing(rendered):
            for (own, global_size), (pixels, labels) in zip(shares, rendered, strict=False):
                yield Batch(*normalize(pixels, labels), global_size, own)

    def class_counts(self) -> np.ndarray | None:
        """Of the training samples. None when only reading them all would tell."""
        split = self._splits["train"]
        labels = split.images.known_labels()
        return None if labels is None else np.bincount(labels[split.indices], minlength=len(self.info.classes))

    def name(self, split: str, index: int) -> str:
        return self._splits[split].images.name(index)

    def thumbnail(self, split: str, index: int, side: int) -> np.ndarray:
        """The part of an image that is scored, at most `side` pixels high."""
        resizer = self._resizer(Feed(1, torch.device("cpu")), min(side, self.info.input_shape[1]))
        with self._splits[split].images.open(index, 0) as (picture, _):
            return resizer.centre(picture)

    def close(self) -> None:
        self._pool.close()
        self._resized.clear()
        self._on_device.clear()

    def _augmented(self, feed: Feed, jobs: Iterator[Job], resizer: Resizer, largest: int, epoch: int) -> Pixels:
        split, augment = self._splits["train"], self.augment.in_epoch(epoch)
        seed = derive(self._seed, epoch)
        padding = 0
        if augment.crop == "padded" and augment.padding:
            padding = max(1, round(augment.padding * resizer.size[0] / self.info.input_shape[1]))
        held = None if augment.crop == "resized" or augment.trivial_augment else self._held("train", resizer)
        self.needs_workers = False

        def on_card(take: Callable[[np.ndarray, np.ndarray], Tensor]) -> Pixels:
            """Several batches at a time, so that each of them is a mere view."""
            count = math.ceil(_BYTES_AT_ONCE / (largest * math.prod(resizer.size) * resizer.channels))
            while several := list(itertools.islice(jobs, count)):
                indices, positions = map(np.concatenate, zip(*several, strict=True))
                labels, sizes = feed.put(torch.from_numpy(split.images.labels[indices])), [len(it[0]) for it in several]
                yield from zip(take(indices, positions).split(sizes), labels.split(sizes), strict=True)

        if held is None:
            height, width = self._options.size or (1, 1)
            transform = SampleAugment(augment, resizer, padding, width / height)
            if found := self._resident_photos(feed, augment, resizer):
                photos, shapes = found

                def crops(indices: np.ndarray, positions: np.ndarray) -> Tensor:
                    seeds = np.array([derive(seed, position) for position in positions.tolist()])
                    return photos.take_resized(transform.regions(shapes, indices, seeds), resizer)

                yield from on_card(crops)
                return
            self.needs_workers = True
            renderer = Renderer(split.images, transform, (*resizer.size, resizer.channels), seed)
            yield from self._stream(renderer, jobs, largest)
            return
        offsets = generator(seed, "shift").integers(2 * padding + 1, size=(len(split), 2))
        # An image is mirrored in every other epoch, so two epochs show both its sides. Repeats each toss a coin.
        alternates = augment.repeats == 1
        coins = generator(self._seed if alternates else seed, "flip").random(len(held)) < 0.5
        flipped = (coins ^ (epoch % 2 == 1)) & augment.flip
        if resident := self._resident("train", held, feed):
            take = resident.take_moved
            yield from on_card(lambda some, at: take(some, padding, offsets[at], flipped[some if alternates else at]))
            return
        for indices, positions in jobs:
            chosen, labels = flipped[indices if alternates else positions], split.images.labels[indices]
            pixels = held.take(indices, axis=0)
            if padding:
                pixels = shift(pixels, padding, offsets[positions])
            if chosen.any():
                pixels[chosen] = mirror(pixels[chosen])
            yield pixels, labels

    def _stream(self, renderer: Renderer, jobs: Iterator[Job], largest: int) -> Pixels:
        return (self._pool.render if self._workers else render_here)(renderer, jobs, largest)

    def _resident_photos(
        self, feed: Feed, augment: AugmentOptions, resizer: Resizer
    ) -> tuple[DeviceImages, np.ndarray] | None:
        """The training images on the device at their own sizes, and those sizes, if they can be cropped there."""
        # A card rounds a few pixels otherwise than a worker, and a stored run keeps exactly the batches that it had.
        if self._options.reader_version < 2 or augment.trivial_augment or resizer.interpolation == "nearest":
            return None
        packed = self._splits["train"].images.packed() if augment.crop == "resized" else None
        if packed is None or (packed[1][:, 2] != resizer.channels).any():
            return None
        return (photos, packed[1]) if (photos := self._resident("train", packed[0], feed)) else None

    def _resident(self, name: str, held: np.ndarray, feed: Feed) -> DeviceImages | None:
        """`held` on the device, if there is room for it beside the other splits."""
        if not feed.room:
            return None
        kept = {id(it.source): it for key, it in self._on_device.items() if key != name or it.source is held}
        self._on_device.pop(name, None)  # an earlier stage's size
        if id(held) not in kept and held.nbytes + sum(it.source.nbytes for it in kept.values()) > feed.room:
            return None
        self._on_device[name] = kept.get(id(held)) or DeviceImages(held, feed)
        return self._on_device[name]

    def _held(self, name: str, resizer: Resizer) -> np.ndarray | None:
        """All the images behind a split at this size, or None when they are not to be kept in memory."""
        split = self._splits[name]
        images, shape = split.images, (*resizer.size, resizer.channels)
        if isinstance(images, ArrayImages) and images.array.shape[1:] == shape and resizer.size == resizer.cover:
            return images.array
        if not images.in_memory or len(images) * math.prod(shape) > self._options.hold_mb * 2**20:
            return None
        if name not in self._resized or self._resized[name][0] != resizer:
            fitted = np.zeros((len(images), *shape), np.uint8)
            if name == "train" and isinstance(images, ArrayImages) and images.channels == resizer.channels:
                for first in range(0, len(images), 1024):
                    resized = resizer.resize(images.array[first : first + 1024], resizer.covering(images.size))
                    fitted[first : first + 1024] = resizer.cut(resized)
            else:
                for index in split.indices.tolist():
                    with images.open(index, 0) as (picture, _):
                        fitted[index] = resizer.centre(picture)
            self._resized[name] = resizer, fitted
        return self._resized[name][1]

    def _resizer(self, feed: Feed, side: int | None = None) -> Resizer:
        """For images as high as the feed asks, or else `side`, or else the evaluation size."""
        return Resizer.scaled(self.info.input_shape, self._options, feed.image_size or side)

    def _normalize(self, feed: Feed, resizer: Resizer, images: Images) -> Normalize:
        mean, std = np.array(self._options.mean), np.array(self._options.std)
        full_scale = 255 if images.dtype is np.uint8 else 1
        return Normalize(resizer, full_scale, mean, std, feed)

    @staticmethod
    def _largest(feed: Feed, split: Split) -> int:
        return math.ceil(min(feed.batch_size, len(split)) / feed.world_size)
