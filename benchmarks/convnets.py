"""The models, data and settings that the benchmarks of growth and of the other levers share."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks.harness import Bench, Result

Settings = tuple[str, ...]

DATA = ("dataset=cifar10", "dataset.val_fraction=0.1", "dataset.augment.padding=1", "label_smoothing=0.1")
MUON = ("optimizer=muon", "scheduler=wsd", "batch_size=256", "scheduler.warmup_epochs=0.2")
SGD = ("recipe=cifar10_resnet18",)  # for its optimizer, schedule and batch size
STEPS_PER_EPOCH = 176  # of 45,000 images


def convnet(width: int, blocks: int) -> Settings:
    return ("model=convnet", f"model.width={width}", f"model.blocks={blocks}")


WIDE, DEEP = convnet(64, 2), convnet(32, 8)


def train(bench: Bench, *settings: str) -> Callable[..., Result]:
    """A contender. Of two settings of one key, the later holds."""
    by_key = {setting.partition("=")[0]: setting for setting in (*DATA, *settings)}
    return partial(bench.runner, *by_key.values(), f"dataset.root={bench.cifar10}")


def mean_score(runs: list[Result]) -> float:
    return statistics.fmean(run["test_acc1"] for run in runs)


def outcome(runs: list[Result]) -> list[str]:
    """Every seed does the same work, so the least of their times is the least disturbed."""
    return [
        f"{mean_score(runs):.2f}",
        ", ".join(f"{run['test_acc1']:.2f}" for run in runs),
        f"{min(run['train_seconds'] for run in runs):.0f}",
        f"{runs[0]['train_flops'] / 1e12:.1f}",
    ]
