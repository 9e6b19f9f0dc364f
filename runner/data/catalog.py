"""From the `dataset` options to data."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.batches import Batches
from runner.data.cifar import CIFAR10, CIFAR10_CLASSES, CIFAR100, read_cifar
from runner.data.custom import read_custom
from runner.data.decoding import LEVELS
from runner.data.folders.reader import read_folders
from runner.data.folders.tables import Names
from runner.data.history import SampleKeys, Trained, keys_of
from runner.data.huggingface import read_huggingface
from runner.data.images import Corpus, DataRequest, Images, Split
from runner.data.mnist import FASHION_MNIST, MNIST, SAMPLE_FOLDER, read_mnist
from runner.data.options import DatasetOptions, HuggingFaceOptions
from runner.data.sampling import held_out_count
from runner.data.source import Data, DataInfo
from runner.data.splitting import Purpose, ValidationSplit
from runner.data.synthetic import generate
from runner.errors import UserError
from runner.utils.user_classes import accepted

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 40


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


_USUAL = {
    "sample": DataInfo((1, 28, 28), FASHION_MNIST.classes, 6_000, 2_000),
    "mnist": DataInfo((1, 28, 28), MNIST.classes, 60_000, 10_000),
    "fashion_mnist": DataInfo((1, 28, 28), FASHION_MNIST.classes, 60_000, 10_000),
    "cifar10": DataInfo((3, 32, 32), CIFAR10_CLASSES, 50_000, 10_000),
    "cifar100": DataInfo((3, 32, 32), _numbered(100), 50_000, 10_000),
    "imagenet": DataInfo((3, 224, 224), _numbered(1000), 1_281_167, 50_000),
    "synthetic": DataInfo((3, 32, 32), _numbered(10), 1_280, 256),
    "folder": DataInfo((3, 224, 224), (), 0, 0),
    "huggingface": DataInfo((3, 224, 224), (), 0, 0),
}


def describe(options: DatasetOptions) -> DataInfo | None:
    """From the config alone, with numbers for class names that only the disk knows. None when it says too little."""
    info = _declared(options)
    if not (all(info.input_shape) and info.classes and info.train_samples):
        return None
    if options.val_fraction == 0:
        return info
    count = held_out_count(info.train_samples, options.val_fraction)
    return replace(info, train_samples=info.train_samples - count, val_samples=count, test_samples=info.val_samples)


def stored_description(info: DataInfo, options: DatasetOptions) -> dict[str, Any]:
    """What a checkpoint says of the data, with nothing left to a default."""
    found = ({"split": info.split} if info.split else {}) | info.levels
    if not info.input_shape:
        return {"input_shape": [], "sample": info.sample, **found}
    channels, height, _ = info.input_shape
    resizing: dict[str, Any] = {"resize": options.resize_for(height), "interpolation": options.interpolation}
    scaling = {key: options.by_channel(key, channels) for key in ("mean", "std")}
    resizing |= {"crop_mode": options.crop_mode} if options.crop_mode != "center" else {}
    return {"input_shape": list(info.input_shape), **resizing, **scaling, **found}


def read_corpus(request: DataRequest, factory: Callable[..., Any] | None) -> Corpus:
    """The builder of every built-in dataset."""
    options, need_train = request.options, request.need_train
    if isinstance(options, HuggingFaceOptions):
        return read_huggingface(options, request)
    match options.kind:
        case "sample":
            return replace(read_mnist(FASHION_MNIST, SAMPLE_FOLDER, need_train, download=False), is_test=False)
        case "mnist" | "fashion_mnist":
            edition = MNIST if options.kind == "mnist" else FASHION_MNIST
            return read_mnist(edition, _root(options), need_train, options.download)
        case "cifar10" | "cifar100":
            return read_cifar(CIFAR10 if options.kind == "cifar10" else CIFAR100, _root(options), request)
        case "synthetic":
            return generate(_declared(options), need_train)
        case "custom":
            return read_custom(factory, options, need_train, request.classes)
    if options.root is None:
        raise UserError(f"dataset={options.kind} needs dataset.root=FOLDER, the folder that holds the images.")
    return read_folders(Path(options.root).expanduser(), request)


def open_data(
    options: DatasetOptions,
    *,
    seed: int,
    workers: int,
    classes: tuple[str, ...] | None = None,
    train: bool = True,
    read: Callable[..., Corpus] = read_corpus,
    factory: Callable[..., Any] | None = None,
    models: Sequence[Trained] = (),
    resumed: bool = False,
    imagenet_head: bool | None = None,
) -> Data:
    """`classes` is a checkpoint's class map: evaluation labels by it, and training must find the same.

    `models` are those that the run scores, resumes or learns from, its own first. Their splits are kept.
    `imagenet_head` is None unless the run has weights without class names; then it says if they have 1,000 outputs.
    """
    purpose: Purpose = "resume" if resumed else "train" if train else "score"
    is_new = purpose == "train"
    stored = None if is_new or not models else models[0].data
    request = DataRequest(
        options,
        need_train=train or options.val_fraction > 0,
        classes=None if train else classes,
        workers=workers,
        imagenet_head=None if train else imagenet_head,
        is_new=is_new,
        levels={key: stored[key] for key in LEVELS if stored.get(key) is not None} if stored else None,
    )
    try:
        corpus = read(**accepted(read, vars(request) | {"request": request, "factory": factory}))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or options.root}: {error.strerror or error}.") from None
    # A head that is trained on must keep the meaning of its outputs.
    order = _numbered(1000) if imagenet_head else models[0].classes if models else None
    if is_new and order and sorted(order) == sorted(corpus.classes):
        classes = classes or order
    if classes is not None and tuple(classes) != corpus.classes:
        corpus = _relabelled(corpus, tuple(classes), train)
    _check_declared(options, corpus)
    validation = ValidationSplit(
        _pool(corpus, options.kind), corpus.held_out is not None, options, seed, models, purpose
    )
    splits = _splits(corpus, validation.held, train)
    sizes = [len(splits.get(name, ())) for name in ("train", "val", "test")]
    shape = _input_shape(options, splits["val"].images)
    _announce_classes(corpus.classes, splits)
    info = DataInfo(shape, corpus.classes, sizes[0], sizes[1], sizes[2], corpus.is_test and "test" not in splits)
    trained_on = validation.count_trained_on(corpus.held_out)
    info = replace(info, levels=corpus.levels, split=validation.record, trained_on=trained_on)
    return Batches(info, splits, options, seed, workers)


def _declared(options: DatasetOptions) -> DataInfo:
    usual = _USUAL.get(options.kind, DataInfo((0, 0, 0), (), 0, 0))
    return DataInfo(
        (options.channels or usual.input_shape[0], *(options.size or usual.input_shape[1:])),
        _numbered(options.num_classes) if options.num_classes not in (None, len(usual.classes)) else usual.classes,
        options.train_samples or usual.train_samples,
        options.val_samples or usual.val_samples,
    )


def _root(options: DatasetOptions) -> Path:
    root = Path(options.root or "data").expanduser()
    if root.is_file():
        raise UserError(f"dataset.root is the file {root}. Set it to the folder that holds the data.")
    return root


def _check_declared(options: DatasetOptions, corpus: Corpus) -> None:
    found = {
        "num_classes": len(corpus.classes),
        "train_samples": len(corpus.train or ()),
        "val_samples": len(corpus.held_out or ()),
    }
    for key, count in found.items():
        if count and getattr(options, key) not in (None, count):
            raise UserError(
                f"dataset.{key} is {getattr(options, key):,}, but the data has {count:,}. Set it to null: it describes "
                "the data and does not select from it (limit_train_batches and limit_val_batches do)."
            )


def _relabelled(corpus: Corpus, classes: tuple[str, ...], train: bool) -> Corpus:
    """With the checkpoint's classes, which may be in another order or spelt otherwise."""
    numbers = dict(zip(corpus.classes, map(Names(enumerate(classes)).find, corpus.classes), strict=True))
    new = [name for name, number in numbers.items() if number is None]
    gone = [classes[number] for number in sorted({*range(len(classes))}.difference(numbers.values()))]
    if new or (train and gone):
        causes = [f"{words} {', '.join(names[:5])}" for words, names in (("has", new), ("lacks", gone)) if names]
        raise UserError(
            f"The data's {len(corpus.classes)} classes differ from the checkpoint's {len(classes)}: the data "
            f"{' and '.join(causes)}. Use the dataset that the checkpoint trained on."
        )
    mapping = np.array([numbers[name] for name in corpus.classes])
    if respelt := [
        f"{name} as {classes[at]}" for name, at in zip(corpus.classes, mapping, strict=True) if name != classes[at]
    ]:
        log.info("Following the checkpoint's classes, counting %s.", ", ".join(respelt[:10]))
    for images in filter(None, (corpus.train, corpus.held_out)):
        images.relabel(mapping)
    return replace(corpus, classes=classes)


def _pool(corpus: Corpus, kind: str) -> SampleKeys | None:
    if (images := corpus.train) is None:
        return None
    if images.keys is None:
        return SampleKeys.by_position(kind, corpus.classes, images.labels)
    # With the class, since two datasets' flat folders may both hold a 1.jpg.
    class_keys = keys_of(name.encode(errors="surrogateescape") for name in corpus.classes)
    return SampleKeys(corpus.classes, images.labels, images.keys ^ class_keys[images.labels], images.fingerprints())


def _splits(corpus: Corpus, held: np.ndarray, train: bool) -> dict[str, Split]:
    splits = {}
    if corpus.train is not None:
        sides = {"train": ~held & train, "val": held}
        splits = {name: Split(corpus.train, np.flatnonzero(side)) for name, side in sides.items() if side.any()}
    if corpus.held_out is not None:
        splits["test" if "val" in splits else "val"] = Split(corpus.held_out, np.arange(len(corpus.held_out)))
    return splits


def _announce_classes(classes: tuple[str, ...], splits: dict[str, Split]) -> None:
    """A wrong reading of the folders shows here at a glance."""
    counts = {
        name: np.bincount(labels[split.indices], minlength=len(classes))
        for name, split in splits.items()
        if (labels := split.images.known_labels()) is not None
    }
    totals = np.sum(list(counts.values()), axis=0) if counts else np.ones(len(classes))
    present = np.flatnonzero(totals).tolist() if len(classes) > _CLASSES_SHOWN else list(range(len(classes)))
    shown = present if len(present) <= _CLASSES_SHOWN else present[:10]
    parts = [classes[at] + f" ({'/'.join(str(each[at]) for each in counts.values())})" * bool(counts) for at in shown]
    if len(shown) < len(present):
        sizes = f"; {totals[present].min():,} to {totals.max():,} images each" if counts else ""
        parts.append(f"and {len(present) - len(shown):,} more{sizes}")
    if len(present) < len(classes):
        parts.append(f"and {len(classes) - len(present):,} without images")
    log.info("Classes%s: %s", f" ({'/'.join(counts)} images)" * bool(counts), ", ".join(parts))


def _input_shape(options: DatasetOptions, images: Images) -> tuple[int, int, int]:
    _, height, width = _declared(options).input_shape
    height, width = (height, width) if height else images.size
    channels = options.channels or images.channels
    colour = images.dtype is np.uint8 and {channels, images.channels} <= {1, 3}
    if channels != images.channels and not colour:
        raise UserError(f"dataset.channels is {channels}, but the dataset's images have {images.channels}.")
    if options.augment.trivial_augment and not colour:
        raise UserError("dataset.augment.trivial_augment needs 8-bit images with 1 or 3 channels.")
    for key in ("mean", "std"):
        options.by_channel(key, channels)
    options.check_resize(height)
    return channels, height, width
