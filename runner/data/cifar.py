"""CIFAR-10 and CIFAR-100: the python version, the binary version, their archives, or class folders."""

import io
import logging
import pickle
import pickletools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.archives import fetch, unpacked
from runner.data.folders.layout import find_layout
from runner.data.folders.reader import read_folders
from runner.data.images import ArrayImages, Corpus, DataRequest
from runner.errors import UserError

log = logging.getLogger(__name__)

CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Edition:
    name: str
    classes: int
    train: tuple[str, ...]
    test: str
    meta: tuple[str, str]  # the file of class names in the python and in the binary version
    prefix: str  # of the keys for labels and their names
    label_bytes: int  # before each image in the binary version; the last is the label
    md5: str
    site: str = "https://www.cs.toronto.edu/~kriz/"

    def files(self, binary: bool, train: bool) -> list[str]:
        return [name + ".bin" * binary for name in (*(self.train if train else ()), self.test)]


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_MD5 = "c58f30108f718f92721af3b95e74349a", "eb9058c3a382ffc7106e4002c42a8d85"
CIFAR10 = Edition("cifar-10", 10, _BATCHES, "test_batch", ("batches.meta", "batches.meta.txt"), "", 1, _MD5[0])
CIFAR100 = Edition("cifar-100", 100, ("train",), "test", ("meta", "fine_label_names.txt"), "fine_", 2, _MD5[1])


def read_cifar(edition: Edition, root: Path, request: DataRequest) -> Corpus:
    homes = [root, root / request.options.kind, root / edition.name]
    ends = ("batches-py", "batches-bin", "python", "binary")
    folders = [place for home in homes for place in (*(home / f"{edition.name}-{end}" for end in ends), home)]
    if corpus := _from_batches(edition, folders, request.need_train):
        return corpus
    names = [f"{edition.name}-{version}{suffix}" for version in ends[2:] for suffix in (".tar.gz", ".tar")]
    archive = next((home / name for home in homes for name in names if (home / name).is_file()), None)
    if archive is None:
        for home in reversed(homes):
            if home.is_dir() and find_layout(home).has_splits:
                corpus = read_folders(home, replace(request, imagenet_head=None))
                if (count := len(corpus.classes)) != edition.classes:
                    log.warning("%s has %d classes; %s has %d.", home, count, edition.name, edition.classes)
                return corpus
        for folder, binary in product(folders, (False, True)):
            needed = edition.files(binary, train=True)
            if len(missing := [name for name in needed if not (folder / name).is_file()]) < len(needed):
                raise UserError(f"{folder} lacks {', '.join(missing)}. Unpack the dataset's archive again.")
        fetch(edition.site, {names[0]: edition.md5}, root, request.options.download)
    inside = unpacked(archive or root / names[0])
    if corpus := _from_batches(edition, [inside, *inside.rglob("*/")], request.need_train):
        return corpus
    raise UserError(f"{archive} lacks some of {edition.name}'s files. Replace it with a complete copy.")


def _from_batches(edition: Edition, folders: list[Path], need_train: bool) -> Corpus | None:
    """From the first folder that has all the files of one version."""

    def read(name: str, reader: Callable[[Edition, bytes, bool], Any]) -> Any:
        try:
            return reader(edition, (folder / name).read_bytes(), binary)
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"Cannot read {folder / name}: {error}. Replace it with a complete copy.") from None

    def images(names: list[str]) -> ArrayImages:
        rows, labels = map(np.concatenate, zip(*(read(name, _batch) for name in names), strict=True))
        return ArrayImages(np.stack([*rows.reshape(-1, 3, 32, 32).swapaxes(0, 1)], axis=-1), labels)

    for folder, binary in product(folders, (False, True)):
        *train, test = edition.files(binary, need_train)
        if all((folder / name).is_file() for name in (*train, test)):
            unnamed = CIFAR10_CLASSES if edition.classes == 10 else map(str, range(edition.classes))
            classes = read(meta, _class_names) if (folder / (meta := edition.meta[binary])).is_file() else unnamed
            return Corpus(tuple(classes), images(train) if train else None, images([test]), is_test=True)
    return None


def _batch(edition: Edition, content: bytes, binary: bool) -> tuple[np.ndarray, np.ndarray]:
    if binary:
        if len(content) % (edition.label_bytes + _IMAGE_BYTES):
            raise ValueError("it ends in the middle of an image")
        records = np.frombuffer(content, np.uint8).reshape(-1, edition.label_bytes + _IMAGE_BYTES)
        rows, labels = records[:, edition.label_bytes :], records[:, edition.label_bytes - 1].astype(np.int64)
    else:
        fields = _unpickle(content)
        rows = fields["data"].array().reshape(-1, _IMAGE_BYTES)
        listed = fields[f"{edition.prefix}labels"]
        labels = np.array(listed.array() if isinstance(listed, _Array) else listed, np.int64)
    if rows.dtype != np.uint8 or labels.shape != (len(rows),) or len(rows) == 0:
        raise ValueError(f"it has {len(rows)} images of {rows.dtype} and {labels.size} labels")
    if labels.min() < 0 or labels.max() >= edition.classes:
        raise ValueError(f"it has labels outside 0 to {edition.classes - 1}")
    return rows, labels


def _class_names(edition: Edition, content: bytes, binary: bool) -> list[str]:
    names = content.decode("utf-8-sig").split() if binary else _unpickle(content)[f"{edition.prefix}label_names"]
    if len(names) != edition.classes:
        raise ValueError(f"it names {len(names)} classes, not {edition.classes}")
    return [_text(name) for name in names]


def _text(value: bytes | str) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _unpickle(content: bytes) -> dict[str, Any]:
    # A dry pass first: the unpickler allocates whatever a damaged length or memo index asks for.
    with warnings.catch_warnings(action="ignore"):
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(content):
                raise ValueError("it is cut short or damaged")
    return {_text(key): value for key, value in _Unpickler(io.BytesIO(content), encoding="bytes").load().items()}


class _Array:
    """Collects what a pickle says about an array or its dtype. NumPy's own classes would take raw pointers from it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if len(state) == 5:  # an array's; protocol 5 passes the same as arguments
            _, shape, dtype, fortran, content = state
            self.arguments = content, dtype, shape, "F" if fortran else "C"

    def array(self) -> np.ndarray:
        content, dtype, shape, order = self.arguments[:4]
        if (code := _text(dtype.arguments[0])) not in ("u1", "i4", "i8"):
            raise ValueError(f"it holds an array of {code}")
        return np.frombuffer(content, f"<{code}").reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    """Builds plain values only, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        # Wrapped, since a pickle can also set attributes on whatever it is handed.
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return lambda *arguments: _Array(*arguments)
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no CIFAR file does")
