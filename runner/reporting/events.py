"""TensorBoard's event files."""

from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

EVENT_FILES = "events.out.tfevents.*"
_OF_A_STEP = ("train/loss", "train/lr", "train/loss_scale", "model/stage")


class EventFile(SummaryWriter):
    """One TensorBoard run. Each tag's steps only rise: a second value for a step is dropped."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._last_step: dict[str, int] = {}

    def add(self, scalars: Mapping[str, float | None], step: int, wall_time: float) -> None:
        for tag, value in scalars.items():
            if value is not None and step > self._last_step.get(tag, -1):
                self._last_step[tag] = step
                self.add_scalar(tag, value, step, wall_time)


def read_scalars(path: Path) -> dict[int, tuple[float, dict[str, float]]]:
    """Each step's wall time and the scalars that every logged step has, up to where a killed run left off."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    steps: dict[int, tuple[float, dict[str, float]]] = {}
    for event in LegacyEventFileLoader(str(path)).Load():
        if scalars := {item.tag: item.simple_value for item in event.summary.value if item.tag in _OF_A_STEP}:
            steps.setdefault(event.step, (event.wall_time, {}))[1].update(scalars)
    return steps
