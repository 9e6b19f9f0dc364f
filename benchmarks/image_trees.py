"""Generated stand-ins for ImageNet on disk."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

# ImageNet's commonest sizes, as width and height.
_PHOTO_SIZES = ((500, 375), (500, 333), (500, 375), (375, 500), (333, 500), (500, 400))
_LINKS_PER_FILE = 1000


def photo(width: int, height: int, random: np.random.Generator) -> bytes:
    """A JPEG with a photograph's 1/f spectrum. At 500 x 375 it takes about 130 kB."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
    planes = []
    for exponent, contrast in ((1.0, 48), (1.5, 14), (1.5, 14)):  # brightness has more detail than colour
        plane = np.fft.irfft2(np.fft.rfft2(random.normal(size=(height, width))) / frequency**exponent, (height, width))
        planes.append(
            Image.fromarray((128 + contrast * (plane - plane.mean()) / plane.std()).clip(0, 255).astype("u1"))
        )
    file = io.BytesIO()
    Image.merge("YCbCr", planes).save(file, "JPEG", quality=92)
    return file.getvalue()


def write_photos(root: Path, count: int) -> None:
    """`count` training photographs in two classes, and one of each to validate."""
    random = np.random.default_rng(0)
    photos = [photo(*size, random) for size in _PHOTO_SIZES * min(10, count // len(_PHOTO_SIZES) + 1)]
    for number in range(count + 2):
        folder = root / ("train" if number < count else "val") / f"class{number % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.JPEG").write_bytes(photos[number % len(photos)])


def linked_tree(parent: Path, entries: int) -> Path:
    """ImageNet's names and proportions, with a flat val folder and its CSV. Kept for the next run.

    The entries are hard links to a 32 x 32 JPEG, so that the tree takes little disk and an epoch takes minutes.
    """
    root = parent / f"tree-{entries}"
    if (solution := root / "LOC_val_solution.csv").is_file():  # written last
        return root
    if root.exists():
        shutil.rmtree(root)
    classes = [f"n{number:08d}" for number in range(max(2, min(1000, entries // 10)))]
    content = photo(32, 32, np.random.default_rng(0))
    for number, name in enumerate(classes):
        names = [f"{name}_{index}.JPEG" for index in range(number, entries, len(classes))]
        _link(root / "train" / name, names, content)
    held_out = [f"ILSVRC2012_val_{number + 1:08d}" for number in range(max(2, entries * 50_000 // 1_281_167))]
    _link(root / "val", [f"{name}.JPEG" for name in held_out], content)
    rows = (f"{name},{classes[number % len(classes)]} 1 2 30 31 \n" for number, name in enumerate(held_out))
    solution.write_text("ImageId,PredictionString\n" + "".join(rows))
    return root


def _link(folder: Path, names: list[str], content: bytes) -> None:
    folder.mkdir(parents=True)
    for first in range(0, len(names), _LINKS_PER_FILE):
        original = folder / names[first]
        original.write_bytes(content)
        for name in names[first + 1 : first + _LINKS_PER_FILE]:
            os.link(original, f"{folder}/{name}")
