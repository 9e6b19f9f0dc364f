"""Made-up records and run folders, and TensorBoard's own reading of them."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from runner.reporting.figures import ACCURACY, LOSS, Metric, epoch_columns
from runner.reporting.logger import RunInfo, StageOutline
from runner.reporting.run import MetricsFile
from runner.reporting.summary import new_summary, write_summary

# Three stages of two epochs of five steps.
OUTLINE = [StageOutline(name, 2, 10, flops) for name, flops in (("width 1/4", 1e9), ("width 1/2", 4e9), ("full", 16e9))]
METRICS = (ACCURACY, Metric("acc5", percent=True), LOSS)
_FIRST = [1, 5, 0, 100, 0.0, 0.1, 2.0, 2.5, 50.0, 1.5, None, 1000.0, 1e9, 28, 8, 1.0, 0, None, None, None, 0.0]


def epoch(number: int, **changes) -> dict:
    figures = {"epoch": number, "step": 5 * number, "stage": (number - 1) // 2, "val_acc1": 50.0 + number}
    return dict(zip(epoch_columns(METRICS), _FIRST, strict=True)) | figures | changes


def run_info(folder: Path, epochs=0, step=0, hparams=None) -> RunInfo:
    return RunInfo(folder, {}, hparams or {}, METRICS, OUTLINE, [epoch(number + 1) for number in range(epochs)], step)


def leave_run(folder: Path, overrides: list[str], status="completed", config=None, epochs=0, **figures) -> Path:
    (folder / ".hydra").mkdir(parents=True)
    (folder / ".hydra/overrides.yaml").write_text(yaml.safe_dump(overrides))
    (folder / ".hydra/config.yaml").write_text(yaml.safe_dump(config or {}))
    if epochs:
        MetricsFile().start(run_info(folder, epochs))
    if status is not None:
        write_summary(folder, new_summary(status, **figures))
    return folder


def board_values(folder: Path) -> dict[str, dict[str, list]]:
    """Run -> tag -> every (step, value) on disk, with none of the purging that TensorBoard may do on top."""
    runs: dict[str, dict[str, list]] = {}
    for path in sorted(folder.rglob("*tfevents*")):
        tags = runs.setdefault(str(path.parent.relative_to(folder)), {})
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                content = value.simple_value if value.HasField("simple_value") else value.metadata.plugin_data.content
                tags.setdefault(value.tag, []).append((event.step, content))
    return runs


@contextmanager
def drawn_texts(path: Path):
    """Yields the lines of text in the picture that the block draws, and checks that its edges cut nothing off."""
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    texts, save = [], Figure.savefig

    def watched(figure, *args, **kwargs):
        save(figure, *args, **kwargs)
        texts.extend(line for text in figure.findobj(Text) for line in text.get_text().splitlines())

    with mock.patch.object(Figure, "savefig", watched):
        yield texts
    with Image.open(path) as image:
        inked = np.asarray(image.convert("L")) < 255
    assert inked[5:-5, 5:-5].sum() == inked.sum() > 0
