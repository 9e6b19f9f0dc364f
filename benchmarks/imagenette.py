"""Accuracy for the time, from scratch on Imagenette: beside timm's train.py, and each growth beside a dense run."""

import csv
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast
from unittest.mock import patch

from benchmarks.harness import Bench, Result, save_table
from runner.config.overrides import quote_literal
from runner.reporting.plotting import colours, picture

PIXELS = 96
_BUDGETS = 300, 900  # seconds: within a fifth and a half of timm's times
_SHARE = 180  # seconds of the core, for each of the runs that share it
# Our precision, layout and crops. The rest is chosen, for each optimizer, from six short runs on held-out images.
_TIMM = (
    f"--model=resnet18 --num-classes=10 --img-size={PIXELS} --val-split=val --amp --amp-dtype=bfloat16 --channels-last "
    "--no-prefetcher --workers=1 --scale 0.35 1 --color-jitter=0 --crop-pct=0.875 --epochs=10 --warmup-epochs=1 "
    "--sched-on-updates --weight-decay=0.05 --checkpoint-hist=1"
)
_TIMM_OPTIMIZERS = {
    "AdamW": "--opt=adamw --lr=0.002 --batch-size=64",
    "Muon": "--opt=nmuon --lr=0.01 --momentum=0.8 --batch-size=128",  # the best for its time
}
_HEADER = ["model", "run", "time", "seed", "top1", "seconds", "tflop"]


def against_timm(bench: Bench) -> None:
    """ResNet-18 at 96 px: timm's train.py for 10 epochs, and ours, with and without small images, on the clock."""
    rows = [timm_row(bench, optimizer) for optimizer in _TIMM_OPTIMIZERS]
    rows += [cold_row(bench, sparse, seconds) for seconds in _BUDGETS for sparse in ("resolution", "none")]
    save_table(bench, "against_timm", _HEADER, rows)
    draw(bench.out / "against_timm.csv", bench.out / "time_to_accuracy.png")


def equal_time(bench: Bench) -> None:
    """Each growth beside the dense run, and small images on a model that they were not tuned on."""
    rows = []
    for seed in range(bench.repeats):
        rows += together(bench, "resnet18", ("none", "resolution", "width", "depth"), seed)
    for share in (_SHARE, 2 * _SHARE):
        rows += together(bench, "regnet_x_800mf", ("none", "resolution"), 0, share)
    save_table(bench, "equal_time", _HEADER, rows)


def best_recipe(bench: Bench) -> None:
    """recipe=imagenette."""
    runs = (bench.runner("recipe=imagenette", _root(bench), seed=seed) for seed in range(bench.slow_repeats))
    rows = [_row("resnet10t", "recipe=imagenette", "", seed, run) for seed, run in enumerate(runs)]
    save_table(bench, "best_recipe", _HEADER, rows)


def timm_row(bench: Bench, optimizer: str) -> list[str]:
    flags = f"--data-dir={bench.imagenette}", *_TIMM.split(), *_TIMM_OPTIMIZERS[optimizer].split()
    run = bench.script("timm_train", str(cast(Path, bench.timm) / "train.py"), *flags, seed=0)
    return _row("resnet18", f"timm, {optimizer}", "", 0, run)


def cold_row(bench: Bench, sparse: str, seconds: int) -> list[str]:
    """The run decodes the images itself, as timm's does."""
    with TemporaryDirectory() as cache, patch.dict(os.environ, RUNNER_CACHE_DIR=cache):
        return _our_row(bench, "resnet18", sparse, seconds, 0)


def together(bench: Bench, model: str, kinds: tuple[str, ...], seed: int, share: int = _SHARE) -> list[list[str]]:
    """All at once, to be pinned to one core: a change in the machine's speed then meets them alike."""
    with ThreadPoolExecutor(len(kinds)) as pool:
        return list(pool.map(lambda sparse: _our_row(bench, model, sparse, share * len(kinds), seed), kinds))


def _our_row(bench: Bench, model: str, sparse: str, seconds: int, seed: int) -> list[str]:
    data = "dataset=folder", _root(bench), f"dataset.image_size={PIXELS}"
    choices = "model=torchvision", f"model.name={model}", f"sparse={sparse}", f"time={seconds}"
    return _row(model, f"sparse={sparse}", str(seconds), seed, bench.runner(*data, *choices, seed=seed))


def _root(bench: Bench) -> str:
    return f"dataset.root={quote_literal(str(bench.imagenette))}"


def _row(model: str, label: str, budget: str, seed: int, run: Result) -> list[str]:
    """The last epoch's score, so that the validation images choose nothing, and the whole command's time."""
    flops = f"{run['train_flops'] / 1e12:.1f}" if "train_flops" in run else ""
    return [
        model,
        label,
        budget,
        str(seed),
        f"{run['epochs'][-1]['val_acc1']:.2f}",
        f"{run['wall_seconds']:.0f}",
        flops,
    ]


def draw(table: Path, path: Path) -> None:
    rows = list(csv.DictReader(table.read_text().splitlines()))
    names = {"sparse=resolution": "runner: small images first", "sparse=none": "runner: dense"}
    names |= {f"timm, {optimizer}": f"timm's train.py: {optimizer}, 10 epochs" for optimizer in _TIMM_OPTIMIZERS}
    with picture(path, 7.5, 4) as figure:
        axes = figure.subplots()
        for colour, (run, name) in zip(colours(len(names)), names.items(), strict=True):
            points = [(float(row["seconds"]) / 60, float(row["top1"])) for row in rows if row["run"] == run]
            axes.plot(*zip(*points, strict=True), "s" if "timm" in run else "o-", color=colour, ms=7, label=name)
            offset = (-28, 4) if run == "sparse=resolution" else (7, -10)
            for point in points:
                axes.annotate(f"{point[1]:.1f}", point, offset, textcoords="offset points", color=colour)
        axes.margins(0.1)
        axes.set(xlabel="minutes for the whole command, on one CPU core", ylabel="top-1 (%)", xlim=(0, None))
        axes.set_title(f"ResNet-18 from scratch on Imagenette at {PIXELS} px. Each point is a finished run")
        axes.legend(loc="center right")
