"""Image files to 8-bit pixels."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import IO, Any, cast

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile

from runner.data.options import DatasetOptions
from runner.errors import UserError, install_command

LEVELS = ("white_level", "black_level", "background")  # the settings of `as_seen`, which checkpoints record
_MAX_PIXELS, _MAX_JPEG_PIXELS = 80_000_000, 256_000_000
_COMMON = (".jpeg", ".jpg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_HEIC = (".heic", ".heif", ".hif")
_RAW = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef")
_UNSUPPORTED = (*_RAW, ".jxl", ".jp2", ".dcm", ".exr", ".psd", ".tga", ".pbm", ".pnm", ".mpo")
EXTENSIONS = (*_COMMON, ".avif", *_HEIC, *_UNSUPPORTED)  # of all that count as images, read or not
_NEEDS_HEIC = f"HEIC needs the heic extra. {install_command('heic')}"
_NEEDS_CONVERTING = "the format is not supported; convert it to JPEG or PNG"
# The content decides which of these reads a file. Pillow's other formats stay off: EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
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


def unread_formats(options: DatasetOptions) -> dict[str, str]:
    """The extensions of images that are left out, each with the reason."""
    unread = dict.fromkeys(_UNSUPPORTED, _NEEDS_CONVERTING)
    if options.reader_version == 1:
        return unread | dict.fromkeys((".avif", *_HEIC), "AVIF and HEIC need dataset.reader_version=2")
    return unread if find_spec("pillow_heif") else unread | dict.fromkeys(_HEIC, _NEEDS_HEIC)


@contextmanager
def opened(path: str, content: bytes | None = None, reader_version: int = 2) -> Iterator[Image.Image]:
    """The image with only its header read. Any failure to decode it inside the block names the file.

    Given its `content`, `path` is only that name.
    """
    try:
        # Not Path.open: a Path for each image is slow.
        with open(path, "rb") if content is None else io.BytesIO(content) as file:  # noqa: PTH123
            if path.lower().endswith(_UNSUPPORTED):  # many camera raw files would open as their TIFF thumbnail
                raise ValueError(_NEEDS_CONVERTING)
            yield _open(file, reader_version)
    except Image.DecompressionBombError:
        limits = f"{_MAX_PIXELS:,} pixels ({_MAX_JPEG_PIXELS:,} for a JPEG)"
        raise UnreadableImageError(path, f"it has more than {limits}") from None
    except (UnidentifiedImageError, SyntaxError):
        raise UnreadableImageError(path, "it is empty, damaged or not an image") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise UnreadableImageError(path, str(error).rstrip(".") or type(error).__name__) from None


def _open(file: IO[bytes], reader_version: int) -> Image.Image:
    start, formats = file.read(16), list(_FORMATS)
    if start.startswith(tuple(TiffImagePlugin.PREFIXES)) and reader_version > 1:
        _check_tiff(file, start)
    elif start[4:11] in (b"ftyphei", b"ftyphev") or (start[4:12] == b"ftypmif1" and find_spec("pillow_heif")):
        try:
            from pillow_heif import register_heif_opener
        except ImportError:
            raise ValueError(_NEEDS_HEIC) from None
        register_heif_opener()
        formats.append("HEIF")
    file.seek(0)
    # Image.open refuses the largest phone photos before they can be asked for at a smaller size.
    is_jpeg = start.startswith(b"\xff\xd8\xff")
    image = JpegImageFile(file) if is_jpeg else Image.open(file, formats=formats)
    if (pixels := image.width * image.height) > (_MAX_JPEG_PIXELS if is_jpeg else _MAX_PIXELS):
        raise Image.DecompressionBombError
    if pixels > _MAX_PIXELS:
        image.info["reduced"] = image.draft(None, (image.width // 4, image.height // 4))
    return image


def _check_tiff(file: IO[bytes], start: bytes) -> None:
    """Refuses what Pillow would read in part or wrongly, or would call damaged."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(start if 43 in start[2:4] else start[:8])  # 43 marks a BigTIFF
    offsets, pages = set(), list[dict[int, Any]]()
    while tags.next and tags.next not in offsets:
        offsets.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        if not pages or not tags.get(Tag.NewSubfileType, 0) & 1:  # the flag of a smaller copy, such as a thumbnail
            pages.append(dict(tags))
    if len(pages) > 1:
        raise ValueError(f"it is a TIFF with {len(pages)} pages, and a file must hold one picture")
    page = pages[0] if pages else {}
    bands, bits = page.get(Tag.SamplesPerPixel, 1), max(page.get(Tag.BitsPerSample, [1]))
    colours = {0: 1, 1: 1, 3: 1, 5: 4}.get(page.get(Tag.PhotometricInterpretation, 2), 3)  # grey, palette or CMYK
    if bands > colours + (page.get(Tag.ExtraSamples) in ((1,), (2,))):  # the two kinds of alpha
        raise ValueError(f"it is a TIFF with {bands} bands, and only grey or colour is read, with or without alpha")
    if bands > 1 and bits > 8 and page.get(Tag.PlanarConfiguration) == 2:
        raise ValueError(
            f"it is a {bits}-bit TIFF with a plane for each colour, and must be saved interleaved or as PNG"
        )
    if (bands > 1 or bits == 8) and max(page.get(Tag.SampleFormat, [1])) in (2, 3):
        raise ValueError(f"it is a TIFF with {bands} band(s) of signed or floating-point {bits}-bit values")


def as_seen(image: Image.Image, white_level: int = 65535, black_level: int = 0, background: int = 255) -> Image.Image:
    """Upright, in 8 bits and on a plain ground. A JPEG that needs none of it stays undecoded."""
    deep = deep_levels(image)
    if image.format != "JPEG":
        image.load()  # which turns a TIFF upright, and drops its tag
    turn = None
    with suppress(Exception):  # a viewer, too, shows a photo whose EXIF block is damaged
        turn = _TURNS.get(image.getexif()[Tag.Orientation])
    if deep is not None:
        span = white_level - black_level
        scale = 255 / np.array([span] * 3 + [65535] if image.mode == "RGBA" else span, np.float32)
        deep = deep.astype(np.float32) - black_level if black_level else deep
        image = Image.fromarray((deep * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image.convert("RGBA"))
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
    with Image.open(cast(IO[bytes], image.fp), formats=_FORMATS) as low:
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
