"""Reading a sweep's folder, and the arguments for a model that trips (project/tripwire.py)."""

import csv
import shlex
from pathlib import Path

import torch

from tests.support import TINY

TRIPPING = ("--config-dir", str(Path(__file__).with_name("project")), "model=tripwire", *TINY, "epochs=2")


def results(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def statuses(folder):
    return [row["status"] for row in results(folder)]


def job(folder, number):
    [path] = folder.glob(f"{number:02}*")
    return path


def weights(folder):
    return torch.load(folder / "checkpoint.pth.tar", weights_only=True)["state_dict"]


def log_of(folder):
    return (folder / "train.log").read_text(encoding="utf-8")


def best_arguments(output):
    [line] = [line for line in output.splitlines() if line.startswith(("Best: ", "First row: "))]
    return shlex.split(line.partition(": ")[2])[3:]
