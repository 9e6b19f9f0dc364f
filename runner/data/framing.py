"""Bringing one image to the size the model sees."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from runner.data.decoding import eight_bit, image_of, pixels_of
from runner.data.images import Picture, Size
from runner.data.jpeg import top_rows
from runner.data.options import Interpolation

_MAX_ASPECT = 32


@dataclass(frozen=True)
class Framing:
    size: Size
    cover: Size  # an image is scaled until it just covers this, and `size` is cut from its centre
    channels: int
    interpolation: Interpolation

    def centre(self, picture: Picture) -> np.ndarray:
        """torchvision's Resize and CenterCrop on a PIL image, pixel for pixel."""
        if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape[2] in (1, 3):
            if picture.shape == (*self.size, self.channels) and self.size == self.cover:
                return picture
            picture = image_of(picture)
        if isinstance(picture, np.ndarray):
            pixels = self.resize(picture[None], self.covering(size_of(picture)))[0]
        else:
            image = _without_far_ends(eight_bit(picture, self.channels), self.cover)
            height, width = self.covering(size_of(image))
            pixels = pixels_of(image.resize((width, height), Image.Resampling[self.interpolation.upper()]))
        return self.cut(pixels)

    def region(self, picture: Picture, top: int, left: int, height: int, width: int) -> np.ndarray:
        """A part of the image, resized. For training only: it is within a grey level or so of PIL's result."""
        if isinstance(picture, np.ndarray) and picture.shape[2] == self.channels:
            return self.resize(picture[None, top : top + height, left : left + width], self.size)[0]
        image = image_of(picture) if isinstance(picture, np.ndarray) else picture
        # A JPEG decodes faster at 1/2, 1/4 or 1/8 scale, when that still leaves enough pixels.
        spare = min(height // self.size[0], width // self.size[1], 8)
        if spare >= 2 and min(height, width) >= 8:
            full_width = image.width
            if drafted := image.draft(None, (image.width // spare, image.height // spare)):
                scale = round(full_width / drafted[1][2])
                top, left, height, width = top // scale, left // scale, height // scale, width // scale
        else:
            image = top_rows(image, top + height)
        part = eight_bit(image.crop((left, top, left + width, top + height)), self.channels)
        return self.resize(pixels_of(part)[None], self.size)[0]

    def covering(self, size: Size) -> Size:
        (height, width), (least_height, least_width) = size, self.cover
        if width * least_height <= height * least_width:
            return least_width * height // width, least_width
        return least_height, least_height * width // height

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        top, left = (round((have - want) / 2) for have, want in zip(pixels.shape[-3:-1], self.size, strict=True))
        return pixels[..., top : top + self.size[0], left : left + self.size[1], :]

    def resize(self, batch: np.ndarray, size: Size) -> np.ndarray:
        """Count x height x width x channels, through torch's vectorised kernels, several times faster than PIL's."""
        if batch.shape[1:3] == size:
            return batch
        planes = planes_of(batch)
        if self.interpolation == "nearest":
            planes = interpolate(planes, size, mode="nearest-exact")
        else:
            planes = interpolate(planes, size, mode=self.interpolation, antialias=True)
        return planes.permute(0, 2, 3, 1).numpy()


def planes_of(batch: np.ndarray) -> Tensor:
    """A channels_last view. Flattened first: NumPy's stride of 0 for a batch of one hides the layout from torch."""
    return torch.from_numpy(batch.ravel()).view(batch.shape).permute(0, 3, 1, 2)


def size_of(picture: Picture) -> Size:
    return (picture.shape[0], picture.shape[1]) if isinstance(picture, np.ndarray) else (picture.height, picture.width)


def _without_far_ends(image: Image.Image, cover: Size) -> Image.Image:
    """Scaling all of a 1 x 60,000 strip to a height of 256 would take gigabytes, for a crop of its middle."""
    width = min(image.width, math.ceil(image.height * _MAX_ASPECT * cover[1] / cover[0]))
    height = min(image.height, math.ceil(image.width * _MAX_ASPECT * cover[0] / cover[1]))
    if (width, height) == image.size:
        return image
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
