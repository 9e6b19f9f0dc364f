"""A trained model that answers for another run's batches."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from runner.data.source import DataInfo
from runner.errors import UserError
from runner.training.engine import Engine
from runner.weights.read import WeightsFile


def digest_of(source: WeightsFile) -> str:
    """The same for the same weights, in any kind of file."""
    digest = hashlib.sha256()
    for name in sorted(source.tensors):
        digest.update(source.tensors[name].contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def data_of_teacher(source: WeightsFile, student: DataInfo) -> DataInfo:
    """What the teacher takes and gives. A file that does not say is taken to match the run."""
    shape = tuple((source.data or {}).get("input_shape") or student.input_shape)
    classes = source.classes or student.classes
    if odd := set(classes) ^ set(student.classes):
        raise UserError(
            f"The teacher has {len(classes)} classes and the dataset {len(student.classes)}, and only one of them has "
            f"{min(odd)}. Choose the dataset= that the teacher was trained on."
        )
    if shape[0] != student.input_shape[0]:
        raise UserError(f"The teacher's images have another number of channels. Set dataset.channels={shape[0]}.")
    theirs = DataInfo(shape, classes, 0, 0)
    return DataInfo(theirs.shape_at(source.image_size), classes, 0, 0)


class Teacher:
    """Shows a model the run's images at its own size and normalisation, and puts its classes in the run's order."""

    def __init__(
        self, engine: Engine, device: torch.device, source: WeightsFile, student: DataInfo, stored: dict[str, Any]
    ) -> None:
        """`stored` describes the run's images, as a checkpoint does."""
        info, theirs = data_of_teacher(source, student), stored | (source.data or {})
        self._engine, self._size = engine, info.input_shape[1:]
        mean, std, their_mean, their_std = (
            torch.tensor(data[key])[:, None, None] for data in (stored, theirs) for key in ("mean", "std")
        )
        self._scale, self._shift = (std / their_std).to(device), ((mean - their_mean) / their_std).to(device)
        place = {name: index for index, name in enumerate(info.classes)}
        order = range(len(info.classes)) if info.classes == student.classes else map(place.get, student.classes)
        self._order = torch.tensor(list(order)).to(device)

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self._size:
            images = interpolate(images, self._size, mode="bilinear", antialias=images.shape[2] > self._size[0])
        return self._engine.forward(images * self._scale + self._shift).index_select(1, self._order)
