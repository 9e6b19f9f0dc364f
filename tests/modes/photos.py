"""Photos of many shapes, and a tiny run on them."""

import csv
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.hardware.runs import completed

QUIET = ("workers=0", "device=cpu", "amp=O0")
CLASSES = ("007", "=cmd", "a,é")


def write_photos(root):
    """Noise, so that any other crop, turn or scaling gives other logits. Every other one lies on its side."""
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for name in CLASSES:
            (root / split / name).mkdir(parents=True)
            for number in range(3):
                exif = Image.Exif()
                exif[ExifTags.Base.Orientation] = (6, 1, 6)[number]
                pixels = random.integers(0, 256, (*random.integers(11, 40, 2), 3), np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{number}.jpg", exif=exif)
    return root


def train_on(run_cli, root, *more):
    data = ("dataset=folder", f"dataset.root={root}", "dataset.image_size=14")
    return completed(run_cli(*data, "model.width=4", "model.blocks=1", "epochs=1", "batch_size=3", *QUIET, *more))


def predict(run_cli, weights, inputs, *more):
    return run_cli("mode=predict", f"weights={weights}", f"inputs='{inputs}'", *QUIET, *more)


def rows_of(run):
    with (run.folder / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def all_bytes(path):
    """With those of the files inside it, if it is an archive."""
    if path.suffix != ".pt2":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return path.read_bytes() + b"".join(map(archive.read, archive.namelist()))


def quick_first(first, *rest):
    """Cases for `parametrize`, of which only the first is among the quick tests."""
    return [first, *(pytest.param(*(it if isinstance(it, tuple) else [it]), marks=pytest.mark.slow) for it in rest)]
