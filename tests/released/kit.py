"""What is observed of a run, alike by scripts/make_released_fixtures.py and by the tests."""

import csv
import json
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

HERE = Path(__file__).parent
PROJECT = HERE / "project"
FORMAT_1 = HERE / "format_1"

_COUNTS = ("epoch", "step", "stage", "params", "image_size", "batch_size", "train_flops", "skipped_steps")
_FIGURES = ("lr", "sparsity", "loss_scale", "train_loss", "val_loss")


def recorded(name):
    return json.loads((FORMAT_1 / f"{name}.json").read_text(encoding="utf-8"))


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))


def course_of(folder):
    """Accuracies are left out: on so few images, rounding that flips one answer moves them by percents."""
    rows = table(folder / "metrics.csv")
    checkpoint = torch.load(folder / "checkpoint.pth.tar", weights_only=True)
    norms = {part: _norm(checkpoint[part]) for part in ("state_dict", "ema") if checkpoint[part]}
    return {
        "counts": {name: [int(float(row[name])) for row in rows] for name in _COUNTS},
        "figures": {name: [float(row[name]) for row in rows] for name in _FIGURES} | norms,
    }


def _norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values() if tensor.is_floating_point()]).norm().item()


def names_in(folder):
    """The names that a reader of a run's folder may rely on."""
    summary = summary_of(folder)
    return {
        "files": sorted(path.name for path in folder.glob("[!.]*") if path.suffix != ".png"),
        "summary": sorted(summary),
        "stage": sorted(set.intersection(*map(set, summary["stages"]))),
        "checkpoint": sorted(torch.load(folder / "checkpoint.pth.tar", weights_only=True)),
        "tensorboard": sorted(_tags(folder / "tensorboard")),
    }


def _tags(folder):
    events = (event for path in folder.rglob("*tfevents*") for event in LegacyEventFileLoader(str(path)).Load())
    return {value.tag for event in events for value in event.summary.value}


def columns_of(path):
    return list(table(path)[0])
