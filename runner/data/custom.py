"""A user's own map-style dataset of (image, label)."""

import inspect
import logging
import operator
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from runner.data.augment import seeded
from runner.data.decoding import eight_bit, pixels_of
from runner.data.images import Corpus, Images, Picture
from runner.data.options import MOST_CLASSES, DatasetOptions
from runner.data.sampling import derive
from runner.errors import UserError

log = logging.getLogger(__name__)

_GREY_MODES = ("1", "L", "LA", "I", "F")


@contextmanager
def seeded_everywhere(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class CustomImages(Images):
    """Labels come with the samples. `labels` is all zeros unless the dataset lists them as `targets`."""

    def __init__(self, dataset: Any, channels: int | None) -> None:
        self._dataset = dataset
        self._name = type(dataset).__name__
        self._wanted_channels = channels
        self._mapping: np.ndarray | None = None
        first, _ = self._sample(0, seed=0)
        self.size, self.channels, self.dtype = (first.shape[0], first.shape[1]), first.shape[2], first.dtype.type
        self._wanted_channels = self.channels
        try:
            self.labels = np.asarray(dataset.targets, np.int64).reshape(len(dataset))
            self._listed = True
        except (AttributeError, TypeError, ValueError):
            self.labels = np.zeros(len(dataset), np.int64)
            self._listed = False

    def highest_label(self) -> int:
        if self._listed:
            return int(self.labels.max())
        log.info("Reading all of %s to count its classes; dataset.num_classes saves this.", self._name)
        return max(self._sample(index, seed=0)[1] for index in range(len(self)))

    def known_labels(self) -> np.ndarray | None:
        return self._mapping.take(self.labels, mode="clip") if self._listed and self._mapping is not None else None

    def relabel(self, mapping: np.ndarray) -> None:
        self._mapping = mapping if self._mapping is None else mapping[self._mapping]

    @contextmanager
    def open(self, index: int, seed: int) -> Iterator[tuple[Picture, int]]:
        pixels, label = self._sample(index, derive(seed, "custom"))
        assert self._mapping is not None
        if not 0 <= label < len(self._mapping):
            raise UserError(
                f"Sample {index} of {self._name} has the label {label}; labels must be 0 to {len(self._mapping) - 1}."
            )
        if pixels.dtype.type is not self.dtype or pixels.shape[2] != self.channels:
            raise UserError(
                f"Sample {index} of {self._name} is {pixels.dtype} with {pixels.shape[2]} channel(s), unlike the "
                f"first, which is {np.dtype(self.dtype)} with {self.channels}."
            )
        yield pixels, int(self._mapping[label])

    def _sample(self, index: int, seed: int) -> tuple[np.ndarray, int]:
        with explained(f"Sample {index} of {self._name} failed"), seeded_everywhere(seed):
            sample = self._dataset[index]
            if not isinstance(sample, tuple | list) or len(sample) != 2:
                raise UserError(f"Sample {index} of {self._name} is not a pair of an image and a label.")
            label = sample[1].item() if isinstance(sample[1], np.ndarray | torch.Tensor) else sample[1]
            if not hasattr(label, "__index__"):
                raise UserError(f"Sample {index} of {self._name} has the label {label!r}; it must be an integer.")
            return self._pixels(sample[0]), operator.index(label)

    def _pixels(self, image: Any) -> np.ndarray:
        if isinstance(image, Image.Image):
            grey = image.mode.split(";")[0] in _GREY_MODES
            return pixels_of(eight_bit(image, self._wanted_channels or (1 if grey else 3)))
        channels_first = isinstance(image, torch.Tensor)
        if channels_first:
            image = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or image.dtype.char not in "Befd":
            found = f"{image.dtype} of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
            raise UserError(
                f"{self._name} gave an image that is {found}. It must be a PIL image, or a uint8 or float tensor or "
                "array with 2 or 3 dimensions."
            )
        if image.ndim == 2:
            image = image[..., None]
        elif channels_first or self._looks_channels_first(image.shape):
            image = image.transpose(1, 2, 0)
        return np.array(image, np.uint8 if image.dtype == np.uint8 else np.float32, order="C")

    def _looks_channels_first(self, shape: tuple[int, ...]) -> bool:
        usual = (self._wanted_channels,) if self._wanted_channels in (shape[0], shape[2]) else (1, 3)
        return shape[2] not in usual and (shape[0] in usual or shape[0] < shape[2])


@contextmanager
def explained(context: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(f"{context} at {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}") from None


def make_datasets(factory: Callable[..., Any] | None, options: DatasetOptions, need_train: bool) -> list[Any]:
    """The training split, where it is needed, and the held-out one."""
    if factory is None:
        raise UserError("dataset.kind=custom needs dataset._target_, the class or function that makes the data.")
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "train" not in parameters and not takes_any:
        raise UserError("dataset._target_ must take an argument `train`, which is True or False for the two splits.")
    arguments = {"root": options.root} if options.root is not None and ("root" in parameters or takes_any) else {}
    datasets = []
    for train in (True, False) if need_train else (False,):
        # One seed for both calls and every run, so that a random split inside the factory stays one split.
        with explained("dataset._target_ failed"), seeded_everywhere(0):
            dataset = factory(train=train, **arguments)
        # torch's base class has a __getitem__ that only raises.
        has_items = getattr(type(dataset), "__getitem__", None) is not Dataset.__getitem__
        if isinstance(dataset, IterableDataset) and not (has_items and hasattr(dataset, "__len__")):
            raise UserError(
                f"dataset._target_ gave an IterableDataset ({type(dataset).__name__}), which can be read only in "
                "its own order. Shuffling, dividing batches among ranks and exact resume all need any sample by its "
                "number. Give it __len__ and __getitem__ as a map-style Dataset. For WebDataset shards use "
                "dataset=folder, and for a Hugging Face dataset use dataset=huggingface."
            )
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise UserError(f"dataset._target_ gave a {type(dataset).__name__}; it must have __len__ and __getitem__.")
        if len(dataset) == 0:
            raise UserError(f"dataset._target_ gave a {type(dataset).__name__} with no samples.")
        datasets.append(dataset)
    return datasets


def read_custom(
    factory: Callable[..., Any] | None, options: DatasetOptions, need_train: bool, classes: tuple[str, ...] | None
) -> Corpus:
    known, datasets = classes, make_datasets(factory, options, need_train)
    splits = [CustomImages(datasets[0], options.channels)]
    splits += [CustomImages(dataset, splits[0].channels) for dataset in datasets[1:]]
    if splits[-1].channels != splits[0].channels:
        raise UserError(f"The dataset's two splits have {splits[0].channels} and {splits[-1].channels} channels.")
    names = [tuple(map(str, getattr(dataset, "classes", ()))) for dataset in datasets]
    classes = names[0] or (known if known and not options.num_classes else None)
    if not classes:
        count = options.num_classes or 1 + max(split.highest_label() for split in splits)
        if count > MOST_CLASSES:
            raise UserError(
                f"The dataset has the label {count - 1:,}. Number the classes from 0, to a million at most."
            )
        classes = known if known and len(known) == count else tuple(map(str, range(count)))
    for split, own in zip(splits, names, strict=True):
        if unknown := [name for name in own if name not in classes]:
            raise UserError(f"The validation split has the class {unknown[0]}, which the training split lacks.")
        same = not own or own == classes
        split.relabel(np.arange(len(classes)) if same else np.array([classes.index(name) for name in own]))
    return Corpus(classes, splits[0] if need_train else None, splits[-1])
