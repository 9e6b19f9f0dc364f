"""`task=classification`: one class for each sample."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from runner.data.source import DataInfo
from runner.errors import UserError
from runner.model_calls import logits_of
from runner.reporting.figures import ACCURACY, LOSS
from runner.tasks.base import Batch, Metric, Task

_RANKED = 5


class Ranking(NamedTuple):
    """Each sample's likeliest classes, the likeliest first."""

    labels: Tensor
    probabilities: Tensor


class Classification(Task):
    metrics = (ACCURACY, Metric("acc5", label="top-5", percent=True), LOSS)
    reads_images = True

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def outputs(self, returned: Any) -> Tensor:
        return logits_of(returned)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return cross_entropy(outputs, batch.targets, label_smoothing=self.label_smoothing)

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        targets: Any = batch.targets
        sums = {
            "loss": cross_entropy(outputs, targets, reduction="sum"),
            "acc1": 100 * (outputs.argmax(1) == targets).sum(),
        }
        if outputs.shape[1] > _RANKED:
            sums["acc5"] = 100 * (self.predict(outputs).labels == targets[:, None]).sum()
        return sums

    def predict(self, outputs: Tensor) -> Ranking:
        labels = outputs.topk(min(_RANKED, outputs.shape[1])).indices
        return Ranking(labels, outputs.softmax(1).gather(1, labels))

    def check(self, outputs: Tensor, batch: Batch, info: DataInfo) -> None:
        if info.classes and tuple(outputs.shape) != (batch.size, len(info.classes)):
            raise UserError(
                f"The model gives outputs of shape {tuple(outputs.shape[1:])} for each {info.noun}, but the dataset "
                f"has {len(info.classes)} classes. Let its constructor take `num_classes`, which the runner fills in."
            )
