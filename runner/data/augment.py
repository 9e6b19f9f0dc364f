"""Augmentation and normalisation. torchvision takes seconds to import, so only what needs it imports it."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from runner.data.decoding import image_of, pixels_of
from runner.data.images import Picture, Size
from runner.data.options import AugmentOptions
from runner.data.resizing import Resizer, planes_of, size_of
from runner.data.sampling import derive, generator
from runner.data.source import Feed

_HUGE_BATCH = 2**21  # values
_WIDEST = 4 / 3
_REGION_DRAWS = 22  # two for the place, and two for each of ten tries at a size that fits


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """torchvision draws from torch's global CPU generator, which dropout needs left as it was."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)


def shift(batch: np.ndarray, padding: int, offsets: np.ndarray) -> np.ndarray:
    """Pads each image with black and cuts its own size again, at its (top, left) in `offsets`."""
    count, height, width, channels = batch.shape
    padded = np.zeros((count, height + 2 * padding, (width + 2 * padding) * channels), batch.dtype)
    inside = padded[:, padding : padding + height, padding * channels : (padding + width) * channels]
    inside[:] = batch.reshape(inside.shape)
    windows = sliding_window_view(padded, (height, width * channels), axis=(1, 2))  # type: ignore[call-overload]
    return windows[np.arange(count), offsets[:, 0], offsets[:, 1] * channels].reshape(batch.shape)


def mirror(batch: np.ndarray) -> np.ndarray:
    return planes_of(batch).flip(3).permute(0, 2, 3, 1).numpy()


def first_draws(seeds: np.ndarray, count: int) -> np.ndarray:
    """What `torch.rand(count)` gives first under each of the seeds: the Mersenne Twister, for all of them at once."""
    words = [seeds.astype(np.uint32)]
    for at in range(1, 397 + count):
        words.append(1812433253 * (words[-1] ^ words[-1] >> 30) + at)
    state = np.array(words)
    mixed = state[:count] & 0x80000000 | state[1 : count + 1] & 0x7FFFFFFF
    bits = state[397:] ^ mixed >> 1 ^ (mixed & 1) * 0x9908B0DF
    bits ^= bits >> 11
    bits ^= bits << 7 & 0x9D2C5680
    bits ^= bits << 15 & 0xEFC60000
    return ((bits ^ bits >> 18) & 0xFFFFFF).T / 2**24


def random_region(size: Size, min_area: float, shape: float = 1) -> tuple[int, int, int, int]:
    """Top, left, height and width, distributed as RandomResizedCrop's, whose tensor calls cost a tenth of an image.

    `shape` is the width over the height that the regions vary about.
    """
    height, width = size
    down, across, *tries = torch.rand(_REGION_DRAWS).tolist()
    for part, stretch in zip(tries[::2], tries[1::2], strict=True):
        area, aspect = height * width * (min_area + part * (1 - min_area)), shape * _WIDEST ** (2 * stretch - 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns
    rows, columns = min(height, round(width * _WIDEST / shape)), min(width, round(height * _WIDEST * shape))
    rows, columns = max(1, rows), max(1, columns)
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def random_regions(sizes: np.ndarray, min_area: float, shape: float, draws: np.ndarray) -> np.ndarray:
    """As `random_region`, for many images at once from their draws. Each of the four rows has a column for each."""
    height, width = sizes.T[:, :, None]
    area = height * width * (min_area + draws[:, 2::2] * (1 - min_area))
    aspect = shape * _WIDEST ** (2 * draws[:, 3::2] - 1)
    tries = np.sqrt([area / aspect, area * aspect]).round()
    fits: Any = ((tries > 0) & (tries <= [height, width])).all(0)
    centred = np.minimum(sizes.T, np.round([width[:, 0] * _WIDEST / shape, height[:, 0] * _WIDEST * shape])).clip(1)
    extent = np.where(fits.any(1), tries[:, np.arange(len(sizes)), fits.argmax(1)], centred)
    corner = np.where(fits.any(1), draws[:, :2].T * (sizes.T - extent + 1), (sizes.T - extent) // 2)
    return np.concatenate([corner, extent]).astype(np.int64)


class SampleAugment:
    """Crop, flip and TrivialAugmentWide for one image, drawn from torch's global generator."""

    def __init__(self, options: AugmentOptions, resizer: Resizer, padding: int, shape: float = 1) -> None:
        self._options = options
        self._shape = shape
        self._resizer = resizer
        self._padding = padding
        if options.trivial_augment:
            from torchvision.transforms import InterpolationMode, v2

            self._trivial = v2.TrivialAugmentWide(interpolation=InterpolationMode(resizer.interpolation))

    def __call__(self, picture: Picture) -> np.ndarray:
        if self._options.crop == "resized":
            region = random_region(size_of(picture), self._options.min_area, self._shape)
            pixels = self._resizer.region(picture, *region)
        else:
            pixels = self._resizer.centre(picture)
        if self._padding:
            pixels = shift(pixels[None], self._padding, torch.randint(2 * self._padding + 1, (1, 2)).numpy())[0]
        if self._options.flip and torch.rand(()).item() < 0.5:
            pixels = mirror(pixels[None])[0]
        if self._options.trivial_augment:
            pixels = pixels_of(self._trivial(image_of(pixels)))
        return pixels

    def regions(self, shapes: np.ndarray, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """The resized crops and flips that these images get under these seeds, for `DeviceImages.take_resized`."""
        areas, draws = shapes[:, 0] * shapes[:, 1], first_draws(seeds, _REGION_DRAWS + 1)
        top, left, height, width = random_regions(
            shapes[indices, :2], self._options.min_area, self._shape, draws[:, :-1]
        )
        stride = shapes[indices, 1]
        first = (areas.cumsum() - areas)[indices] + top * stride + left
        return np.column_stack([first, stride, height, width, (draws[:, -1] < 0.5) & self._options.flip])


class BatchAugment:
    """Erasing, then mixup or cutmix, on a normalised batch on its device."""

    def __init__(self, options: AugmentOptions, classes: int, samples: int, seed: int) -> None:
        from torchvision.transforms import v2

        self._seed, self._classes = seed, classes
        self._erased = generator(seed, "erase").random(samples) < options.erasing
        self._erase = v2.RandomErasing()
        alphas = ((v2.MixUp, options.mixup), (v2.CutMix, options.cutmix))
        self._mixers = [mixer(alpha=alpha, num_classes=classes) for mixer, alpha in alphas if alpha > 0]

    def __call__(self, images: Tensor, labels: Tensor, positions: np.ndarray, number: int) -> tuple[Tensor, Tensor]:
        for row in np.flatnonzero(self._erased[positions]).tolist():
            with seeded(derive(self._seed, "erase", int(positions[row]))):
                box = self._erase.make_params([images[row]])
            if box["v"] is not None:  # the transform itself would copy its fill from the host, and wait
                images[row, :, box["i"] : box["i"] + box["h"], box["j"] : box["j"] + box["w"]].zero_()
        if not self._mixers:
            return images, labels
        # Some devices' `one_hot` reads the labels back to check them.
        labels = images.new_zeros(len(labels), self._classes).scatter_(1, labels[:, None], 1)
        with seeded(derive(self._seed, "mix", number)):
            return self._mixers[int(torch.randint(len(self._mixers), ()))](images, labels)


class Normalize:
    """Turns pixels into normalised float32 on the device, crossing over while they are still bytes."""

    def __init__(
        self,
        resizer: Resizer,
        full_scale: float,
        mean: np.ndarray,
        std: np.ndarray,
        feed: Feed,
    ) -> None:
        self._put = feed.put
        self._spare: list[np.ndarray] = []
        self.layout = torch.channels_last if feed.channels_last else torch.contiguous_format
        # As whole images in the batch's layout: broadcasting over three interleaved channels does not vectorise.
        self._scale, self._offset = (
            torch.from_numpy(np.broadcast_to(values, (1, *resizer.size, resizer.channels)).astype(np.float32))
            .permute(0, 3, 1, 2)
            .contiguous(memory_format=self.layout)
            .to(feed.device)
            for values in (1 / (full_scale * std), -mean / std)
        )

    def __call__(self, pixels: np.ndarray | Tensor, labels: np.ndarray | Tensor) -> tuple[Tensor, Tensor]:
        """`pixels` is count x height x width x channels. A tensor is on the device already."""
        if isinstance(pixels, np.ndarray):
            pixels = self._put(torch.from_numpy(pixels.ravel())).view(pixels.shape)
        planes = pixels.permute(0, 3, 1, 2)
        targets = self._put(torch.from_numpy(labels)) if isinstance(labels, np.ndarray) else labels
        if pixels.is_cpu and pixels.numel() >= _HUGE_BATCH:
            images = self._recycled(pixels.shape).copy_(planes)
        else:
            images = planes.to(torch.float32, memory_format=self.layout, copy=True)
        return torch.addcmul(self._offset, images, self._scale, out=images), targets

    def _recycled(self, shape: tuple[int, ...]) -> Tensor:
        """Memory that no earlier batch still uses. Faulting in fresh pages costs more than all the arithmetic."""
        count, height, width, channels = shape
        values = math.prod(shape)
        fits = self._spare and len(self._spare[-1]) >= values + 16
        block = self._spare.pop() if fits else np.empty(values + 16, np.float32)
        lent = block[-block.ctypes.data % 64 // 4 :][:values]
        weakref.finalize(lent, self._spare.append, block)  # it lives as long as the tensor's storage
        aligned = torch.from_numpy(lent)
        if self.layout == torch.channels_last:
            return aligned.view(shape).permute(0, 3, 1, 2)
        return aligned.view(count, channels, height, width)
