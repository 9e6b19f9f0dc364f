"""What is observed of a run, alike by scripts/make_released_fixtures.py and by the tests."""

import csv
import json
from pathlib import Path

import torch

HERE = Path(__file__).parent
PROJECT = HERE / "project"
FORMATS = {1: HERE / "format_1", 2: HERE / "format_2"}
FORMAT_1 = FORMATS[1]
# Where the stored files say that they, and PROJECT, once lay.
GONE, GONE_PROJECT = "/gone/stored", "/gone/project"

_COUNTS = ("epoch", "step", "stage", "params", "image_size", "batch_size", "train_flops", "skipped_steps")
_FIGURES = ("lr", "sparsity", "loss_scale", "train_loss", "val_loss")


def recorded(name, version=1):
    return json.loads((FORMATS[version] / f"{name}.json").read_text(encoding="utf-8"))


def arguments(line):
    return [word.replace("PROJECT", str(PROJECT)) for word in line.split()]


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))


def checkpoint_of(folder, name="checkpoint.pth.tar"):
    return torch.load(folder / name, weights_only=True)


def course_of(folder):
    """Accuracies are left out: on so few images, rounding that flips one answer moves them by percents."""
    rows, checkpoint = table(folder / "metrics.csv"), checkpoint_of(folder)
    norms = {part: norm(checkpoint[part]) for part in ("state_dict", "ema") if checkpoint[part]}
    return {
        "classes": list(checkpoint["classes"]),
        "counts": {name: [int(float(row[name])) for row in rows] for name in _COUNTS},
        "figures": {name: [float(row[name]) for row in rows] for name in _FIGURES} | norms,
    }


def score_of(folder):
    summary = summary_of(folder)
    return {key: summary[key] for key in ("val_loss", "val_samples", "params", "sparsity")}


def predictions_of(folder):
    return {row["path"]: [row["label"], float(row["probability"])] for row in table(folder / "predictions.csv")}


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values() if tensor.is_floating_point()]).norm().item()


def probe(size):
    """Two images, the same under every version of torch."""
    return torch.arange(2.0 * 3 * size * size).sin().reshape(2, 3, size, size)
