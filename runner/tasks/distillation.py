"""`task=distillation`: classification that also learns from a trained model's outputs."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, kl_div

from runner.data.folders.imagenet import imagenet_ids
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.tasks.base import Batch, TrainingContext
from runner.tasks.classification import Classification
from runner.weights.read import WeightsFile, read_weights

log = logging.getLogger(__name__)


class Distillation(Classification):
    """Held-out data is scored as in classification, so only training needs the teacher."""

    def __init__(
        self,
        teacher: str = "",
        temperature: float = 2.0,
        weight: float = 0.5,
        label_smoothing: float = 0.0,
        class_weights: str | Sequence[float] | None = None,
    ) -> None:
        super().__init__(label_smoothing, class_weights)
        self.temperature, self.weight = temperature, weight
        self._path = teacher
        self._source: WeightsFile | None = None

    def teacher_weights(self) -> WeightsFile:
        if self._source is None:
            if not Path(self._path).exists():
                raise UserError(
                    f"task.teacher={self._path} does not exist. Give the teacher's run folder or weights file."
                )
            self._source = read_weights(Path(self._path))
        return self._source

    def prepare_training(self, context: TrainingContext) -> None:
        super().prepare_training(context)
        source = self.teacher_weights()
        info = data_of_teacher(source, context.info)
        if (theirs := len(info.classes)) > (ours := len(context.info.classes)):
            log.info("Of the teacher's %d classes, the %d with the names of the dataset's are used.", theirs, ours)
        forward, flops = context.load_teacher(source, info)
        self.learn_from(Teacher(forward, context.device, source, context.info, context.preprocessing), flops)

    def learn_from(self, teacher: Callable[[Tensor], Tensor], flops: float) -> None:
        """`teacher` gives logits for the run's own inputs and classes, at `flops` a sample."""
        self._teacher, self.extra_flops = teacher, flops

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        with torch.no_grad():
            soft_targets = (self._teacher(batch.inputs) / self.temperature).softmax(1)
        gaps = kl_div((outputs / self.temperature).log_softmax(1), soft_targets, reduction="none").sum(1)
        gap = self.weighted_mean(gaps, batch.targets)
        # Softening divides the gradients by the temperature's square (Hinton et al., 2015).
        return (1 - self.weight) * super().loss(outputs, batch) + self.weight * self.temperature**2 * gap


def data_of_teacher(source: WeightsFile, student: DataInfo) -> DataInfo:
    """What the teacher takes and gives. A file that does not say is taken to match the run."""
    shape = tuple((source.data or {}).get("input_shape") or student.input_shape)
    classes = source.classes or tuple((source.data or {}).get("classes", ()))
    if not classes:
        is_imagenet = source.has_imagenet_head and set(student.classes) <= set(imagenet_ids())
        classes = imagenet_ids() if is_imagenet else student.classes
    if unknown := set(student.classes) - set(classes):
        raise UserError(
            f"The teacher has {len(classes)} classes and lacks {len(unknown)} of the dataset's, such as "
            f"{min(unknown)}. Choose a teacher that was trained on them all."
        )
    if shape[0] != student.input_shape[0]:
        raise UserError(f"The teacher's images have another number of channels. Set dataset.channels={shape[0]}.")
    theirs = DataInfo(shape, classes, 0, 0)
    return DataInfo(theirs.shape_at(source.image_size), classes, 0, 0)


class Teacher:
    """Shows a model the run's images at its own size and normalisation, and puts its classes in the run's order."""

    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        device: torch.device,
        source: WeightsFile,
        student: DataInfo,
        stored: dict[str, Any],
    ) -> None:
        """`stored` describes the run's images, as a checkpoint does."""
        info, theirs = data_of_teacher(source, student), stored | (source.data or {})
        self._forward, self._size = forward, info.input_shape[1:]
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
        return self._forward(images * self._scale + self._shift).index_select(1, self._order)
