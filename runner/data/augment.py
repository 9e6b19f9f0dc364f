"""Augmentation and normalisation. torchvision takes seconds to import, so only what needs it imports it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from runner.data.decoding import image_of, pixels_of
from runner.data.framing import Framing, planes_of, size_of
from runner.data.images import Picture
from runner.data.options import AugmentOptions
from runner.data.sampling import derive, generator

_HUGE_BATCH = 2**21  # values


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


class SampleAugment:
    """Crop, flip and TrivialAugmentWide for one image, drawn from torch's global generator."""

    def __init__(self, options: AugmentOptions, framing: Framing, padding: int) -> None:
        self._options = options
        self._framing = framing
        self._padding = padding
        if options.crop == "resized" or options.trivial_augment:
            from torchvision.transforms import InterpolationMode, RandomResizedCrop, v2

            self._choose_region = RandomResizedCrop.get_params
            self._trivial = v2.TrivialAugmentWide(interpolation=InterpolationMode(framing.interpolation))

    def __call__(self, picture: Picture) -> np.ndarray:
        if self._options.crop == "resized":
            outline = torch.empty(()).expand(1, *size_of(picture))
            region = self._choose_region(outline, [self._options.min_area, 1.0], [3 / 4, 4 / 3])
            pixels = self._framing.region(picture, *region)
        else:
            pixels = self._framing.centre(picture)
        if self._padding:
            pixels = shift(pixels[None], self._padding, torch.randint(2 * self._padding + 1, (1, 2)).numpy())[0]
        if self._options.flip and torch.rand(()).item() < 0.5:
            pixels = mirror(pixels[None])[0]
        if self._options.trivial_augment:
            pixels = pixels_of(self._trivial(image_of(pixels)))
        return pixels


class BatchAugment:
    """Erasing, then mixup or cutmix, on a normalised batch on its device."""

    def __init__(self, options: AugmentOptions, classes: int, samples: int, seed: int) -> None:
        from torchvision.transforms import v2

        self._seed = seed
        self._erased = generator(seed, "erase").random(samples) < options.erasing
        self._erase = v2.RandomErasing(p=1, inplace=True)
        alphas = ((v2.MixUp, options.mixup), (v2.CutMix, options.cutmix))
        self._mixers = [mixer(alpha=alpha, num_classes=classes) for mixer, alpha in alphas if alpha > 0]

    def __call__(self, images: Tensor, labels: Tensor, positions: np.ndarray, number: int) -> tuple[Tensor, Tensor]:
        for row in np.flatnonzero(self._erased[positions]).tolist():
            with seeded(derive(self._seed, "erase", int(positions[row]))):
                self._erase(images[row])
        if not self._mixers:
            return images, labels
        with seeded(derive(self._seed, "mix", number)):
            return self._mixers[int(torch.randint(len(self._mixers), ()))](images, labels)


class Delivery:
    """Turns pixels on the CPU into normalised float32 on the device, crossing over while they are still bytes."""

    def __init__(
        self,
        framing: Framing,
        full_scale: float,
        mean: np.ndarray,
        std: np.ndarray,
        device: torch.device,
        channels_last: bool,
    ) -> None:
        self._device = device
        self._kind = device.type
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        # As whole images in the batch's layout: broadcasting over three interleaved channels does not vectorise.
        self._scale, self._offset = (
            torch.from_numpy(np.broadcast_to(values, (1, *framing.size, framing.channels)).astype(np.float32))
            .permute(0, 3, 1, 2)
            .contiguous(memory_format=self.layout)
            .to(device)
            for values in (1 / (full_scale * std), -mean / std)
        )

    def __call__(self, pixels: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
        planes, targets = planes_of(pixels), torch.from_numpy(labels)
        if self._kind == "cuda":
            planes, targets = (part.pin_memory().to(self._device, non_blocking=True) for part in (planes, targets))
        elif self._kind != "cpu":
            planes, targets = planes.contiguous(memory_format=self.layout).to(self._device), targets.to(self._device)
        if self._kind == "cpu" and pixels.size >= _HUGE_BATCH:
            images = self._in_huge_pages(pixels.shape).copy_(planes)
        else:
            images = planes.to(torch.float32, memory_format=self.layout, copy=True)
        return torch.addcmul(self._offset, images, self._scale, out=images), targets

    def _in_huge_pages(self, shape: tuple[int, ...]) -> Tensor:
        """NumPy asks for huge pages and torch does not; faulting in small ones costs more than all the arithmetic."""
        count, height, width, channels = shape
        block = np.empty(math.prod(shape) + 16, np.float32)
        aligned = torch.from_numpy(block[-block.ctypes.data % 64 // 4 :][: math.prod(shape)])
        if self.layout == torch.channels_last:
            return aligned.view(shape).permute(0, 3, 1, 2)
        return aligned.view(count, channels, height, width)
