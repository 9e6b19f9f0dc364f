"""Image files to 8-bit pixels."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from runner.errors import UserError

MAX_PIXELS = 80_000_000
EXTENSIONS = (".jpeg", ".jpg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
UNSUPPORTED_EXTENSIONS = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".exr")
# The content decides which of these reads a file. Pillow's other formats stay off: EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# By EXIF orientation. ImageOps.exif_transpose also writes the tags anew, which fails on some cameras' files.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# ImageNet has broken EXIF blocks, which are passed over, and the pixel limit is enforced below.
warnings.filterwarnings("ignore", message=".*(EXIF|Metadata Warning|Truncated File Read)", module=r"PIL\.")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(UserError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(
            f"Cannot read the image {path}: {reason}. Replace or remove it, or set dataset.skip_unreadable=true."
        )
        self.reason = reason


@contextmanager
def opened(path: str, content: bytes | None = None) -> Iterator[Image.Image]:
    """The image with only its header read. Any failure to decode it inside the block names the file.

    Given its `content`, `path` is only that name.
    """
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, f"it has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, "it is empty, damaged or not an image") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise UnreadableImageError(path, str(error).rstrip(".") or type(error).__name__) from None


def as_seen(image: Image.Image, white_level: int) -> Image.Image:
    """Upright, in 8 bits and on a white ground. A JPEG that needs none of it stays undecoded."""
    deep = deep_levels(image)
    if image.format not in ("JPEG", "MPO"):
        image.load()  # which turns a TIFF upright, and drops its tag
    turn = None
    with suppress(Exception):  # a viewer, too, shows a photo whose EXIF block is damaged
        turn = _TURNS.get(image.getexif()[ExifTags.Base.Orientation])
    if deep is not None:
        scale = 255 / np.array([white_level] * 3 + [65535] if image.mode == "RGBA" else white_level, np.float32)
        image = Image.fromarray((deep * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if turn is None else image.transpose(turn)


def deep_levels(image: Image.Image) -> np.ndarray | None:
    """The values of a newly opened image that has more than 8 bits to a channel."""
    if image.mode.startswith("I"):
        return np.asarray(image)
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return None
    settings = [(tile.args,) if isinstance(tile.args, str) else tile.args or ("",) for tile in image.tile]
    if not (raw := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(settings[0][0]))):
        return None
    # Of colour, Pillow keeps only the high bytes. Told the other byte order, it gives the low ones.
    is_big = raw[2] == "B" or (raw[2] == "N" and sys.byteorder == "big")
    with Image.open(image.filename or cast(IO[bytes], image.fp), formats=_FORMATS) as low:
        low.tile = [
            tile._replace(args=(raw[1] + "BL"[is_big], *rest))
            for tile, (_, *rest) in zip(low.tile, settings, strict=True)
        ]
        return np.asarray(image, np.uint16) << 8 | np.asarray(low)


def eight_bit(image: Image.Image, channels: int) -> Image.Image:
    """The image in grey or RGB. Alpha is dropped, as torchvision's loader drops it."""
    if image.mode.startswith("I"):  # 16 bits, which Pillow's own conversion would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are floating-point, with no known range")
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def pixels_of(image: Image.Image) -> np.ndarray:
    """Height x width x channels."""
    return np.array(image).reshape(image.height, image.width, -1)


def image_of(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
