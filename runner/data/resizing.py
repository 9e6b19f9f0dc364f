"""Bringing one image to the size the model sees."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor
from torch.nn.functional import interpolate

from runner.data.decoding import eight_bit, image_of, pixels_of
from runner.data.images import Picture, Size
from runner.data.options import CropMode, DatasetOptions, Interpolation

_MAX_ASPECT = 32
_BASELINE_FRAME, _SCAN = 0xC0, 0xDA
_END = b"\xff\xd9"
# Colour is stored at a lower resolution and interpolated, so a row also depends on those just below it.
_MARGIN = 8


@dataclass(frozen=True)
class Resizer:
    size: Size
    cover: Size  # an image is scaled to this as `mode` says, and `size` is cut from its centre
    channels: int
    interpolation: Interpolation
    mode: CropMode = "center"
    fill: tuple[float, ...] = (0.0,)  # where the scaled image is smaller than `size`; white is 1

    @classmethod
    def scaled(cls, shape: tuple[int, ...], options: DatasetOptions, height: int | None) -> "Resizer":
        """For inputs of `shape` that are cropped from images `options.resize` high, with both scaled to `height`."""
        channels, *sides = shape
        scale = (height or sides[0]) / sides[0]

        def times(factor: float) -> Size:
            return max(1, round(sides[0] * factor)), max(1, round(sides[1] * factor))

        cover = times(scale * (options.resize_for(sides[0]) / sides[0]))
        fill = tuple(np.ravel(options.mean if options.crop_mode == "border" else 0.0))
        return cls(times(scale), cover, channels, options.interpolation, options.crop_mode, fill)

    def centre(self, picture: Picture) -> np.ndarray:
        """torchvision's Resize and CenterCrop on a PIL image, or timm's other modes, pixel for pixel."""
        if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape[2] in (1, 3):
            if picture.shape == (*self.size, self.channels) and self.size == self.cover:
                return picture
            picture = image_of(picture)
        if isinstance(picture, np.ndarray):
            pixels = self.resize(picture[None], self.covering(size_of(picture)))[0]
        else:
            image = eight_bit(picture, self.channels)
            image = _without_far_ends(image, self.cover) if self.mode in ("center", "pad") else image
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
        if self.mode == "squash":
            return self.cover
        if self.mode == "border":
            ratio = max(height / least_height, width / least_width)
            return max(1, round(height / ratio)), max(1, round(width / ratio))
        if width * least_height <= height * least_width:
            return least_width * height // width, least_width
        return least_height, least_height * width // height

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        height, width, _ = pixels.shape[-3:]
        if height < self.size[0] or width < self.size[1]:
            sides = max(height, self.size[0]), max(width, self.size[1])
            fill = np.round(np.multiply(self.fill, 255)) if pixels.dtype == np.uint8 else self.fill
            padded = np.full((*pixels.shape[:-3], *sides, pixels.shape[-1]), fill, pixels.dtype)
            top, left = (sides[0] - height) // 2, (sides[1] - width) // 2
            padded[..., top : top + height, left : left + width, :], pixels = pixels, padded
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


def top_rows(image: Image.Image, rows: int) -> Image.Image:
    """An image whose first `rows` rows are exactly those of `image`, which must not have been drafted.

    A JPEG's decoder is given a header that declares fewer rows, which renders about 11% more images a second. It
    would not notice a file cut short below them, so one that lacks the end marker is decoded whole.
    """
    rows += _MARGIN
    if not (isinstance(image, JpegImageFile) and image.fp and image.mode in ("RGB", "L") and rows < image.height):
        return image
    image.fp.seek(0)
    content = bytearray(image.fp.read())
    at = _frame_size_at(content) if content.endswith(_END) else None
    if at is None or content[at : at + 4] != image.height.to_bytes(2) + image.width.to_bytes(2):
        return image
    content[at : at + 2] = rows.to_bytes(2)
    try:
        return Image.frombytes(image.mode, (image.width, rows), content, "jpeg", image.mode, "")
    except ValueError:
        return image  # decoding all of it gives the proper message


def _frame_size_at(content: bytearray) -> int | None:
    """Walks the segments, since a thumbnail inside one has a frame header of its own."""
    at = 2
    while at + 9 <= len(content) and content[at] == 0xFF and _BASELINE_FRAME <= content[at + 1] < 0xFF:
        if content[at + 1] == _BASELINE_FRAME:
            return at + 5
        if 0xD0 <= content[at + 1] <= _SCAN:
            break
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return None
