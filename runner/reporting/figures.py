"""A run's figures are dictionaries, under the names of metrics.csv and summary.json. A task's metrics name its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Figures = dict[str, Any]


@dataclass(frozen=True)
class Metric:
    """Something that a task scores. `acc1` is logged as `val_acc1`, and on the test split as `test_acc1`."""

    name: str
    smaller_is_better: bool = False
    label: str = ""  # for people; unset: the name
    percent: bool = False
    short_label: str = ""  # for columns; unset: the label

    @property
    def key(self) -> str:
        return f"val_{self.name}"

    @property
    def title(self) -> str:
        return self.label or self.name.replace("_", " ")

    @property
    def short_title(self) -> str:
        return self.short_label or self.title

    @property
    def axis_title(self) -> str:
        return self.title + " (%)" * self.percent

    def number(self, value: float) -> str:
        return f"{value:.{2 if self.percent else 4}f}"

    def show(self, value: float) -> str:
        return self.number(value) + "%" * self.percent

    def best(self, values: Sequence[float]) -> float:
        return min(values) if self.smaller_is_better else max(values)


LOSS = Metric("loss", smaller_is_better=True)
ACCURACY = Metric("acc1", label="top-1", percent=True, short_label="acc")

_COSTS = ("train_seconds", "train_flops", "params", "peak_memory_bytes", "epochs", "steps", "skipped_steps")


def epoch_columns(metrics: Sequence[Metric]) -> list[str]:
    """Of metrics.csv. Any other figure that a row holds comes after them."""
    headline, *others = (metric.key for metric in metrics)
    columns = ["epoch", "step", "stage", "params", "sparsity", "lr", "train_loss", "val_loss", headline]
    columns += [
        "train_seconds",
        *others[:1],
        "images_per_second",
        "train_flops",
        "image_size",
        "batch_size",
        "loss_scale",
    ]
    columns += ["skipped_steps", f"ema_{headline}", f"{headline}_before_change", f"{headline}_after_change"]
    columns += [*others[1:], "data_wait_seconds"]
    return list(dict.fromkeys(columns))


def objectives(metrics: Sequence[Metric] = (LOSS,)) -> dict[str, bool]:
    """The figures of the summary that runs can be ranked by, each with whether smaller is better."""
    scores = {f"{split}_{each.name}": each.smaller_is_better for each in (*metrics, LOSS) for split in ("val", "test")}
    scores |= dict.fromkeys((f"best_{metrics[0].name}", f"ema_{metrics[0].key}"), metrics[0].smaller_is_better)
    return scores | dict.fromkeys(_COSTS, True) | {"sparsity": False, "val_samples": False}


def metrics_of(summary: Mapping[str, Any]) -> list[Metric]:
    """A summary that names none is of a classifier, or of a run that never began."""
    return [Metric(**fields) for fields in summary.get("metrics") or ()] or [ACCURACY, LOSS]
