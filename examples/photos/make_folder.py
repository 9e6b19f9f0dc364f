"""Writes some of the bundled Fashion-MNIST images as JPEG files, for docs/tutorial.md: python make_folder.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from runner.data.mnist import FASHION_MNIST, SAMPLE_FOLDER, read_mnist

# By Fashion-MNIST's label: a name, and the number of training images. Real classes are seldom even.
CLASSES = {0: ("t-shirt", 300), 2: ("pullover", 150), 4: ("coat", 60), 6: ("shirt", 20)}
VALIDATION, NEW = 50, 5


def main(root: Path) -> None:
    sample = read_mnist(FASHION_MNIST, SAMPLE_FOLDER, need_train=True, download=False)
    for label, (name, count) in CLASSES.items():
        train, held_out = (part.array[part.labels == label] for part in (sample.train, sample.held_out))
        save(train[:count], root / "train" / name, "")
        save(held_out[:VALIDATION], root / "val" / name, "")
        save(held_out[-NEW:], root.with_name(f"new_{root.name}"), f"{name}_")


def save(images: np.ndarray, folder: Path, prefix: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels[..., 0]).convert("RGB").save(folder / f"{prefix}{number}.jpg", quality=95)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
