"""Image files: their kinds, their faults, and agreement with torchvision."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from runner.data.decoding import UnreadableImageError, opened
from runner.data.resizing import Resizer, top_rows
from runner.errors import UserError
from tests.data.kit import (
    as_bytes,
    checked_labels,
    class_folders,
    encoded,
    epoch,
    held_out,
    load,
    texture,
    tidy,
    tiff,
    write,
)

RED, GREY = (200, 40, 10), (128, 128, 128)
JPEG = encoded(texture(96, 96), "JPEG")


def palette(**options):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, *RED])
    return encoded(image, **options)


KINDS = {
    "a.JPEG": (encoded(Image.new("RGB", (8, 8), RED), "JPEG"), RED),
    "b.Jpg": (encoded(Image.new("RGB", (9, 12), RED), "JPEG", progressive=True), RED),
    "cmyk.jpg": (encoded(Image.new("CMYK", (8, 8), (55, 215, 245, 0)), "JPEG"), RED),
    "grey.jpg": (encoded(Image.new("L", (8, 8), 128), "JPEG"), GREY),
    "rgba.png": (encoded(Image.new("RGBA", (8, 8), (*RED, 255))), RED),
    "grey-alpha.png": (encoded(Image.new("LA", (8, 8), (128, 255))), GREY),
    "palette.png": (palette(), RED),
    "palette-alpha.png": (palette(transparency=b"\0\xff"), RED),
    "16-bit.png": (encoded(np.full((8, 8), 128 * 257, np.uint16)), GREY),
    "16-bit.tif": (encoded(np.full((8, 8), 128 * 257, np.uint16), "TIFF"), GREY),
    "1-bit.bmp": (encoded(Image.new("1", (8, 8), 1), "BMP"), (255, 255, 255)),
    "png.JPEG": (encoded(Image.new("RGB", (8, 8), RED)), RED),
    "x.avif": (encoded(Image.new("RGB", (8, 8), RED), "AVIF", quality=100), RED),
    "x.webp": (encoded(Image.new("RGB", (8, 8), RED), "WEBP", lossless=True), RED),
    "strip.png": (encoded(Image.new("RGB", (5000, 1), RED)), RED),
}


@pytest.mark.parametrize("hold_mb", [0, 10])
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_image_counts_once_with_its_colours(tmp_path, name, hold_mb):
    content, colour = KINDS[name]
    for folder in ("train/a", "train/b", "val/a"):
        write(tmp_path / folder / name, content)
    data = load(tmp_path, hold_mb=hold_mb, augment={"crop": "resized"})
    pixels = as_bytes(torch.cat([epoch(data)[0], held_out(data)[0]]))
    assert len(pixels) == 3
    assert np.abs(pixels.astype(int) - colour).max() <= 2


@pytest.mark.parametrize("content", [b"", JPEG[:-400], b"<html>Not found</html>"], ids=["empty", "cut", "html"])
@pytest.mark.parametrize(("hold_mb", "workers"), [(10, 0), (0, 0), (0, 2)])
@pytest.mark.slow_after(3)
def test_a_broken_image_is_named_or_skipped(tmp_path, notices, content, hold_mb, workers):
    broken = write(tidy(tmp_path) / "train/b/broken.jpg", content)
    with pytest.raises(UserError, match="skip_unreadable=true") as refusal:
        epoch(load(tmp_path, hold_mb=hold_mb, workers=workers, augment={"crop": "resized"}))
    assert str(broken) in str(refusal.value)
    for _ in ("checked", "cached"):
        notices.clear()
        data = load(tmp_path, hold_mb=hold_mb, workers=workers, skip_unreadable=True)
        assert sorted(checked_labels(epoch(data))) == [0, 0, 1, 1, 2, 2]
        assert any("Skipping 1 unreadable of 7" in line and str(broken) in line for line in notices)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    small = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    write(tidy(tmp_path) / "val/a/big.png", small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    with pytest.raises(UserError, match=r"big\.png: it has more than 80,000,000 pixels"):
        load(tmp_path)


def test_postscript_is_never_opened(tmp_path):
    path = write(tmp_path / "a.jpg", encoded(Image.new("L", (8, 8)), "EPS"))
    with pytest.raises(UnreadableImageError, match="not an image"), opened(str(path)):
        pass


@pytest.mark.parametrize("hold_mb", [0, 100])
@pytest.mark.parametrize(("size", "resize", "interpolation"), [(224, None, "bilinear"), (176, 232, "bicubic")])
def test_evaluation_equals_torchvisions_pil_pipeline(tmp_path, hold_mb, size, resize, interpolation):
    class_folders(tmp_path / "train")
    shapes = [(375, 500), (500, 333), (101, 67), (256, 259), (900, 1201)]
    paths = [write(tmp_path / f"val/a/{n}.jpg", encoded(texture(*shape), "JPEG")) for n, shape in enumerate(shapes)]
    norm = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    options = {"image_size": size, "resize": resize, "interpolation": interpolation, "hold_mb": hold_mb}
    ours, _ = held_out(load(tmp_path, augment={"crop": "resized"}, **options, **norm))
    scale = transforms.Resize(resize or 256, transforms.InterpolationMode(interpolation))
    theirs = transforms.Compose(
        [scale, transforms.CenterCrop(size), transforms.ToTensor(), transforms.Normalize(**norm)]
    )
    torch.testing.assert_close(ours, torch.stack([theirs(Image.open(path)) for path in paths]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("region", "tolerance"),
    [((10, 20, 60, 50), 0.5), ((0, 0, 30, 40), 0.5), ((200, 100, 40, 220), 0.5), ((16, 32, 200, 240), 4)],
)
def test_a_training_crop_is_close_to_pils(tmp_path, region, tolerance):
    path = write(tmp_path / "a.jpg", encoded(texture(240, 320), "JPEG"))
    with opened(str(path)) as image:
        ours = Resizer((48, 48), (48, 48), 3, "bilinear").region(image, *region)
    theirs = np.array(transforms.functional.resized_crop(Image.open(path), *region, [48, 48]))
    assert np.abs(ours.astype(int) - theirs).mean() < tolerance


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(1, 70),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
    options=st.fixed_dictionaries(
        {"subsampling": st.integers(0, 2), "progressive": st.booleans(), "restart_marker_rows": st.integers(0, 1)}
    ),
)
def test_the_top_of_a_jpeg_decodes_to_the_same_pixels(tmp_path_factory, rows, mode, options):
    thumbnail = b"Exif\0\0" + encoded(Image.new("RGB", (53, 70)), "JPEG")
    content = encoded(Image.fromarray(texture(70, 53)).convert(mode), "JPEG", comment=thumbnail, **options)
    path = write(tmp_path_factory.getbasetemp() / "top.jpg", content)
    with opened(str(path)) as image:
        top = np.array(top_rows(image, rows))
    assert np.array_equal(top[:rows], np.array(Image.open(path))[:rows])
    assert (len(top) < 70) == (rows < 62 and mode != "CMYK" and not options["progressive"])


def test_a_jpeg_cut_short_below_the_crop_is_still_an_error(tmp_path):
    with pytest.raises(UserError, match="truncated"), opened(str(write(tmp_path / "a.jpg", JPEG[:-50]))) as image:
        top_rows(image, 4).load()


def test_heic_is_read_or_the_extra_is_named(tmp_path, notices, monkeypatch):
    file = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (16, 16), RED)).save(file, quality=100)
    write(tidy(tmp_path) / "val/c/IMG_1.HEIC", file.getvalue())
    assert np.abs(as_bytes(held_out(load(tmp_path))[0])[3].astype(int) - RED).max() <= 3
    monkeypatch.setattr("runner.data.decoding.find_spec", lambda name: None)
    assert load(tmp_path).info.val_samples == 3
    assert any("Ignoring 1 image(s)" in line and "pip install '.[heic]'" in line for line in notices)


@pytest.mark.parametrize("size", [(12_000, 9_000), pytest.param((16_320, 12_240), marks=pytest.mark.slow)])
def test_a_phones_largest_photos_are_read_at_a_reduced_size(tmp_path, size):
    photo = Image.new("L", size, 40)
    photo.paste(200, (size[0] // 2, 0, *size))
    with opened(str(write(tmp_path / "a.jpg", encoded(photo, "JPEG")))) as image:
        assert image.size == (size[0] // 4, size[1] // 4)
        across = Resizer((8, 8), (8, 8), 1, "bilinear").region(image, 0, image.width // 4, 900, image.width // 2)
    assert across[0, [0, -1], 0].tolist() == [40, 200]


GREYS = [Image.new("L", (8, 8), level) for level in (10, 20, 30)]
TIFFS = {
    "3 pages": encoded(GREYS[0], "TIFF", save_all=True, append_images=GREYS[1:]),
    "2 pages": encoded(GREYS[0], "TIFF", save_all=True, append_images=GREYS[2:], big_tiff=True),
    "4 bands": tiff(np.zeros((8, 8, 4), np.uint8), 2),
    "13 bands": tiff(np.zeros((8, 8, 13), np.uint16), 1),
    "a plane for each colour": tiff(np.zeros((8, 8, 3), np.uint16), 2, planar=True),
    "signed or floating-point 16-bit": tiff(np.zeros((8, 8, 3), np.int16), 2),
}


@pytest.mark.parametrize("fault", TIFFS)
def test_a_tiff_that_is_not_one_picture_is_refused_with_what_it_has(tmp_path, fault):
    write(tidy(tmp_path) / "val/a/scan.tif", TIFFS[fault])
    with pytest.raises(UserError, match=rf"scan\.tif: it is a .*{fault}"):
        load(tmp_path)


def test_a_tiff_may_have_alpha_planes_of_8_bits_or_a_thumbnail(tmp_path):
    red = Image.new("RGB", (8, 8), RED)
    small = {"save_all": True, "append_images": [red.resize((2, 2))], "tiffinfo": {254: 1}}
    planes = tiff(np.array(red), 2, planar=True)
    for content in (encoded(red.convert("RGBA"), "TIFF"), planes, encoded(red, "TIFF", **small)):
        with opened("scan.tif", content) as image:
            assert (image.size, image.getpixel((7, 7))[:3]) == ((8, 8), RED)
