"""Cuts `dataset=sample` from Fashion-MNIST: the first 600 training and 200 test images of each class.

    python scripts/make_sample.py FOLDER

FOLDER holds the four .gz files, as Debian's dataset-fashion-mnist package installs them.
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from runner.data.mnist import read_idx

PER_CLASS = {"train": 600, "t10k": 200}


def idx_bytes(array: np.ndarray) -> bytes:
    return struct.pack(f">2xBB{array.ndim}I", 0x08, array.ndim, *array.shape) + array.tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "runner/data/sample")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for split, count in PER_CLASS.items():
        images_name, labels_name = f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"
        images = read_idx(arguments.source / images_name, dimensions=3)
        labels = read_idx(arguments.source / labels_name, dimensions=1)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))
        for name, array in ((images_name, images), (labels_name, labels)):
            (arguments.out / name).write_bytes(gzip.compress(idx_bytes(array[chosen]), mtime=0))


if __name__ == "__main__":
    main()
