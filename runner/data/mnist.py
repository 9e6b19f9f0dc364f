"""MNIST, Fashion-MNIST and the sample of it that ships in the package."""

import gzip
import logging
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.data.archives import fetch
from runner.data.images import ArrayImages, Corpus
from runner.errors import UserError

log = logging.getLogger(__name__)

SAMPLE_FOLDER = Path(__file__).parent / "sample"
_MAX_BYTES = 2**31
_UNSIGNED_BYTE = 0x08
_CHUNK = 2**24
_TRAIN = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
_TEST = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


@dataclass(frozen=True)
class Edition:
    kind: str
    folder: str  # as torchvision names it
    classes: tuple[str, ...]
    first_test_labels: tuple[int, ...]  # the editions' files have the same names and sizes


MNIST = Edition("mnist", "MNIST", tuple("0123456789"), (7, 2, 1, 0, 4, 1, 4, 9, 5, 9))
_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
FASHION_MNIST = Edition("fashion_mnist", "FashionMNIST", _CLOTHES, (9, 2, 1, 1, 6, 1, 4, 6, 5, 7))


def read_mnist(edition: Edition, root: Path, need_train: bool, download: bool) -> Corpus:
    names = (*_TRAIN, *_TEST) if need_train else _TEST
    own = (edition.folder, edition.kind, edition.kind.replace("_", "-"))
    places = [root / edition.folder / "raw", *(root / name for name in own), root / "raw", root]
    folder = max(places, key=lambda place: sum(_find(place, name) is not None for name in names))
    if missing := [f"{name}.gz" for name in names if _find(folder, name) is None]:
        import torchvision  # it takes seconds to load, so it only says where the files are published

        published = getattr(torchvision.datasets, edition.folder)
        checksums = {name: md5 for name, md5 in published.resources if name in missing}
        fetch(published.mirrors[0], checksums, folder, download)

    held_out = _read_split(folder, *_TEST)
    for other in (MNIST, FASHION_MNIST):
        if other.kind != edition.kind and tuple(held_out.labels[:10]) == other.first_test_labels:
            log.warning("The files in %s are those of dataset=%s, not dataset=%s.", folder, other.kind, edition.kind)
    return Corpus(edition.classes, _read_split(folder, *_TRAIN) if need_train else None, held_out, is_test=True)


def _find(folder: Path, name: str) -> Path | None:
    # Some archivers turn the last dash into a dot, and some unpack each file into a folder of its own name.
    spellings = (name, name.replace("-idx", ".idx"))
    paths = [folder / f"{spelling}{suffix}" for suffix in ("", ".gz") for spelling in spellings]
    return next((path for path in [*paths, *(folder / name / inner for inner in spellings)] if path.is_file()), None)


def _read_split(folder: Path, images_name: str, labels_name: str) -> ArrayImages:
    images_path, labels_path = (_find(folder, name) or folder / name for name in (images_name, labels_name))
    images, labels = read_idx(images_path, dimensions=3), read_idx(labels_path, dimensions=1)
    if len(images) != len(labels):
        raise UserError(f"{images_path} has {len(images):,} images, but {labels_path} has {len(labels):,} labels.")
    if labels.max() > 9:
        raise UserError(f"{labels_path} holds the label {labels.max()}, but this dataset's labels are 0 to 9.")
    return ArrayImages(images[..., None], labels)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of bytes, from a file that is gzipped or not, whatever its name says."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
                kind = "labels" if dimensions == 1 else "images"
                raise UserError(f"{path} is not an IDX file of 8-bit {kind}. Replace it with a complete copy.")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            if not 0 < (size := math.prod(shape)) <= _MAX_BYTES:
                declared = " x ".join(f"{side:,}" for side in shape)
                raise UserError(f"{path} declares {declared} bytes; an IDX file must hold between 1 byte and 2 GiB.")
            # Memory follows what the file holds, not what its header claims.
            content = bytearray()
            while len(content) <= size and (chunk := file.read(min(_CHUNK, size + 1 - len(content)))):
                content += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Replace it with a complete copy.") from None
    if len(content) != size:
        found = f"is cut short at {len(content):,}" if len(content) < size else "holds more"
        raise UserError(f"{path} declares {size:,} bytes of data but {found}. Replace it with a complete copy.")
    return np.frombuffer(content, np.uint8).reshape(shape)
