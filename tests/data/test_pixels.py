"""Pixels are what a person sees, at any shape."""

import csv
import json
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.data.kit import SMALL, as_bytes, encoded, epoch, held_out, load, opened, texture, tiff, write
from tests.hardware.runs import completed

UPRIGHT = texture(8, 16)
# How a camera stores the scene under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def dataset(root, *contents):
    for split in ("train", "val"):
        for number, content in enumerate(contents):
            write(root / split / "ab"[number > 0] / f"{number}.png", content)
    return root


def seen(root, kind="folder", **options):
    return as_bytes(held_out(opened(root, kind, **options))[0])


def tagged(orientation, kind):
    exif = Image.Exif()
    exif[0x112] = orientation
    return encoded(
        np.ascontiguousarray(STORED[orientation]), kind, exif=exif, quality=100, subsampling=0, lossless=True
    )


@pytest.mark.parametrize("hold_mb", [0, 1], ids=["files", "in memory"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_photos_are_upright(tmp_path, kind, hold_mb):
    def content(orientation):
        if kind == "TIFF":
            return encoded(np.ascontiguousarray(STORED[orientation]), kind, tiffinfo={0x112: orientation})
        return tagged(orientation, kind)

    augment = {"crop": "resized", "min_area": 1}
    options = {"image_size": (8, 16), "resize": 8, "hold_mb": hold_mb, "augment": augment}
    data = opened(dataset(tmp_path, *map(content, STORED)), **options)
    assert np.abs(as_bytes(held_out(data)[0]) - UPRIGHT.astype(int)).max() <= (4 if kind == "JPEG" else 0)
    # A crop of the whole area may still lose a row or a column.
    assert np.abs(as_bytes(epoch(data)[0]) - UPRIGHT.astype(int)).mean() < 4


def test_imagenet_and_stored_runs_keep_torchvisions_pixels(tmp_path):
    clear = np.dstack([STORED[6], np.zeros((16, 8), np.uint8)])
    root = dataset(tmp_path, tagged(6, "PNG"), encoded(clear))
    assert (seen(root, image_size=(16, 8))[1] == 255).all()  # and the cache must not serve these below
    assert (seen(root, "imagenet", image_size=(16, 8)) == STORED[6]).all()
    assert (as_bytes(held_out(load(root, image_size=(16, 8)))[0]) == STORED[6]).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_a_transparent_ground_is_white(tmp_path, channels):
    alpha = np.tile(np.uint8([0, 255, 51, 0]), (8, 2))
    palette = Image.fromarray(np.uint8(alpha == 255))
    palette.putpalette([0, 0, 0, 0, 0, 0])
    files = [encoded(np.dstack([0 * alpha] * planes + [alpha])) for planes in (3, 1)]
    pixels = seen(dataset(tmp_path, *files, encoded(palette, transparency=0)), channels=channels)
    assert pixels[:, 0, :3, 0].tolist() == [[255, 0, 204], [255, 0, 204], [255, 0, 255]]


def stroke(level):
    """Its second column is drawn, and the rest is transparent."""
    alpha = np.tile(np.uint8([0, 255, 0, 0]), (8, 2))
    return encoded(np.dstack([np.full((8, 8, 3), level, np.uint8), alpha]))


@pytest.mark.parametrize(("inks", "ground"), [((255, 240), 0), ((0, 90), 255), ((255, 0), 128)])
def test_the_ground_hides_no_drawing(tmp_path, inks, ground):
    assert seen(dataset(tmp_path, *map(stroke, inks)))[:, 0, :2, 0].tolist() == [[ground, ink] for ink in inks]


def test_a_model_is_scored_on_the_ground_it_trained_on(tmp_path, notices):
    root = dataset(tmp_path, stroke(255), stroke(255))
    for record, ground in (({"background": 128}, 128), ({"input_shape": [3, 8, 8]}, 255)):
        model = SimpleNamespace(classes=("a", "b"), data=record)
        assert seen(root, classes=model.classes, train=False, models=[model])[0, 0, 0, 0] == ground
    assert sum("drawings do not show" in line for line in notices) == 1


@pytest.mark.parametrize(
    ("values", "expected"), [((-1024, -205, 3071), [0, 51, 255]), ((-1024, -819, -204), [0, 51, 204])]
)
def test_negative_values_keep_their_order_and_contrast(tmp_path, values, expected):
    root = dataset(tmp_path, *(tiff(np.full((8, 8, 1), value, np.int16), 1) for value in values))
    assert seen(root)[:, 0, 0, 0].tolist() == expected


def test_prediction_and_export_keep_the_ground_and_the_range(run_cli, tmp_path):
    scan = tiff(np.full((8, 8, 1), -500, np.int16), 1)
    root = dataset(tmp_path / "root", stroke(255), scan)
    run = completed(run_cli(*SMALL, f"dataset.root={root}", "epochs=1"))
    completed(run_cli("mode=predict", f"weights={run.folder}", f"inputs={root / 'val'}", folder=tmp_path / "out"))
    rows = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    right = [float(row["probability" if row["label"] == row["path"][0] else "probability_2"]) for row in rows]
    assert -np.log(right).mean() == pytest.approx(run.summary["val_loss"], abs=1e-3)
    export = completed(run_cli("mode=export", f"weights={run.folder}", "export.formats=[safetensors]"))
    described = json.loads((export.folder / "model.json").read_text())
    assert [described[key] for key in ("black_level", "white_level", "background")] == [-512, 1, 0]


def deep(level):
    return np.full((8, 8), level, np.uint16)


def deep_colour(*levels):
    """A PNG with 16 bits to each channel, which Pillow cannot write."""

    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    header = struct.pack(">2I5B", 8, 8, 16, 2 if len(levels) == 3 else 6, 0, 0, 0)
    rows = (b"\0" + struct.pack(f">{len(levels)}H", *levels) * 8) * 8
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize(("white", "levels"), [(255, (51, 204)), (4095, (819, 3276)), (65535, (13107, 52428))])
def test_16_bit_images_share_one_announced_scale(tmp_path, notices, kind, white, levels):
    root = dataset(tmp_path, *(encoded(deep(level), kind) for level in levels))
    assert seen(root)[:, 0, 0, 0].tolist() == [51, 204]
    assert any(f"so that {white:,} is white" in line for line in notices)


def test_16_bit_colour_is_scaled_as_grey_is(tmp_path):
    root = dataset(tmp_path, deep_colour(819, 1638, 3276), deep_colour(819, 0, 4095, 65535), deep_colour(0, 0, 0, 0))
    assert seen(root)[:, 0, 0].tolist() == [[51, 102, 204], [51, 0, 255], [255, 255, 255]]


def test_a_model_is_scored_at_the_scale_it_trained_at(tmp_path, notices):
    model = SimpleNamespace(classes=("a", "b"), data={"white_level": 4095})
    root = dataset(tmp_path, encoded(deep(819)), encoded(deep(5000)))
    assert seen(root, classes=model.classes, train=False, models=[model])[:, 0, 0, 0].tolist() == [51, 255]
    assert any("reach 5,000, and are scaled so that 4,095 or more is white" in line for line in notices)


@pytest.fixture
def strips(tmp_path):
    """Only the left end tells the classes apart."""
    for split, first in (("train", 0), ("val", 50)):
        for number in range(first, first + 16):
            pixels = np.random.default_rng(number).integers(0, 60, (16, 64, 3), np.uint8)
            pixels[:, :10, number % 2] += 180
            write(tmp_path / "wide" / split / str(number % 2) / f"{number}.png", encoded(pixels))
    return tmp_path / "wide"


@pytest.mark.parametrize("crop", ["none", "padded", "resized"])
def test_every_augmentation_keeps_the_shape(strips, crop):
    augment = {"crop": crop, "flip": True, "trivial_augment": crop == "resized", "erasing": 0.5, "cutmix": 1.0}
    data = opened(strips, image_size=(16, 64), train_size=12, augment=augment)
    feeds = ({}, {"image_size": 8}, {"window": 4})
    assert [epoch(data, **feed)[0].shape[2:] for feed in feeds] == [(12, 48), (8, 32), (4, 16)]
    assert held_out(data)[0].shape[2:] == (16, 64)


@pytest.mark.slow
def test_strips_train_grow_and_export(run_cli, strips):
    growth = ("model=toy", "sparse=resolution", "sparse.image_sizes=[8,16]", "epochs=4", "batch_size=4")
    data = (f"dataset.root={strips}", "dataset.image_size=[16,64]", "dataset.augment.crop=none")
    run = completed(run_cli(*SMALL, *data, *growth, "optimizer=adam", "optimizer.lr=0.01"))
    assert run.summary["val_acc1"] == 100
    for more, shape in (((), [16, 64]), (["dataset.image_size=[8,48]"], [8, 48])):
        export = completed(run_cli("mode=export", f"weights={run.folder}", *more))
        assert onnxruntime.InferenceSession(export.folder / "model.onnx").get_inputs()[0].shape[2:] == shape
