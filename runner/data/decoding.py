"""Image files to 8-bit pixels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, UnidentifiedImageError

from runner.errors import UserError

MAX_PIXELS = 80_000_000
EXTENSIONS = (".jpeg", ".jpg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
UNSUPPORTED_EXTENSIONS = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".exr")
# The content decides which of these reads a file. Pillow's other formats stay off: EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")

# ImageNet has broken EXIF blocks, which are never used here, and the pixel limit is enforced below.
warnings.filterwarnings("ignore", message=".*(EXIF|Metadata Warning|Truncated File Read)", module=r"PIL\.")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(UserError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(
            f"Cannot read the image {path}: {reason}. Replace or remove it, or set dataset.skip_unreadable=true."
        )
        self.reason = reason


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """The image with only its header read. Any failure to decode it inside the block names the file."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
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
