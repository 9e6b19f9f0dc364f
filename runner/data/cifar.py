"""CIFAR-10 and CIFAR-100: the python version, the binary version, their archives, or class folders."""

import io
import logging
import pickle
import pickletools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.archives import fetch, read_members
from runner.data.cache import Entry, cached, stamp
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
    options, need_train = request.options, request.need_train
    homes = [root, root / options.kind, root / edition.name]
    unpacked = ("batches-py", "batches-bin", "python", "binary")
    incomplete = None
    for folder in (place for home in homes for place in (*(home / f"{edition.name}-{end}" for end in unpacked), home)):
        for binary in (False, True):
            names = edition.files(binary, need_train)
            missing = [name for name in names if not (folder / name).is_file()]
            if not missing:
                files = {name: folder / name for name in (*names, edition.meta[binary])}
                contents = {name: path.read_bytes() for name, path in files.items() if path.is_file()}
                return _corpus(_parse(edition, contents, folder, binary, need_train), need_train)
            if len(missing) < len(names):
                incomplete = f"{folder} lacks {', '.join(missing)}. Unpack the dataset's archive again."
    for home in homes:
        for version in ("python", "binary"):
            for suffix in (".tar.gz", ".tar"):
                if (archive := home / f"{edition.name}-{version}{suffix}").is_file():
                    return _read_archive(edition, archive, version == "binary", need_train)
    for home in reversed(homes):
        if home.is_dir() and find_layout(home).has_splits:
            corpus = read_folders(home, replace(request, imagenet_head=None))
            if len(corpus.classes) != edition.classes:
                log.warning("%s has %d classes; %s has %d.", home, len(corpus.classes), options.kind, edition.classes)
            return corpus
    if incomplete:
        raise UserError(incomplete)
    name = f"{edition.name}-python.tar.gz"
    fetch(edition.site, {name: edition.md5}, root, options.download)
    return _read_archive(edition, root / name, False, need_train)


def _read_archive(edition: Edition, archive: Path, binary: bool, need_train: bool) -> Corpus:
    def build() -> Entry:
        names = edition.files(binary, train=True)
        contents = read_members(archive, [*names, edition.meta[binary]])
        if missing := [name for name in names if name not in contents]:
            raise UserError(f"{archive} lacks {', '.join(missing)}. Replace it with a complete copy.")
        return _parse(edition, contents, archive, binary, train=True)

    return _corpus(cached("cifar", archive, stamp(archive), build), need_train)


def _corpus(arrays: Entry, need_train: bool) -> Corpus:
    train = ArrayImages(arrays["train images"], arrays["train labels"]) if need_train else None
    test = ArrayImages(arrays["test images"], arrays["test labels"])
    return Corpus(tuple(arrays["classes"]), train, test, is_test=True)


def _parse(edition: Edition, contents: dict[str, bytes], source: Path, binary: bool, train: bool) -> Entry:
    def read(name: str, reader: Callable[[Edition, bytes, bool], Any]) -> Any:
        try:
            return reader(edition, contents[name], binary)
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"Cannot read {source / name}: {error}. Replace it with a complete copy.") from None

    meta = edition.meta[binary]
    fallback = CIFAR10_CLASSES if edition.classes == 10 else map(str, range(edition.classes))
    arrays: Entry = {"classes": list(read(meta, _class_names) if meta in contents else fallback)}
    *train_files, test_file = edition.files(binary, train)
    for split, names in (("train", train_files), ("test", [test_file])):
        if names:
            rows, labels = (np.concatenate(part) for part in zip(*(read(name, _batch) for name in names), strict=True))
            planes = rows.reshape(-1, 3, 32, 32)
            arrays[f"{split} images"] = np.stack([planes[:, channel] for channel in range(3)], axis=-1)
            arrays[f"{split} labels"] = labels
    return arrays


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
