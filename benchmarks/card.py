"""What a card does with small and large steps, on generated data."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Bench, Result, print_table
from benchmarks.image_trees import write_photos

# Each stage has an epoch to choose its kernels and be recorded, and one that is timed.
_STAGES = ("sparse.epochs_each_stage=[2,2,2]", "epochs=6", "optimizer=sgd", "optimizer.lr=0.001")
_AUGMENT = ("dataset.augment.crop=padded", "dataset.augment.flip=true")


def card(bench: Bench) -> None:
    """Each stage of ResNet-18 and of ResNet-50 on a card, with and without capture. On the CPU, a tiny trial."""
    is_card = bench.device in ("cuda", "npu")
    small_batch, small_steps, batch, steps = (256, 200, 128, 48) if is_card else (2, 1, 2, 1)
    with TemporaryDirectory() as photos:
        write_photos(Path(photos), batch * steps)
        small = (
            *("model=resnet18", "dataset=synthetic", "dataset.image_size=32", "dataset.val_samples=2", *_AUGMENT),
            *(f"batch_size={small_batch}", f"dataset.train_samples={small_batch * small_steps}", "sparse=width"),
        )
        large = (
            *("model=resnet50", "dataset=folder", f"dataset.root={photos}", "dataset.hold_mb=0", f"batch_size={batch}"),
            *("dataset.image_size=224", "dataset.augment.crop=resized", "dataset.augment.min_area=0.08"),
            *("sparse=resolution", "sparse.image_sizes=[96,160,224]"),
        )
        rows = []
        for title, settings, stages in (
            (f"ResNet-18 at 32 px, batch {small_batch}", small, ("quarter width", "half width", "full width")),
            (f"ResNet-50 from JPEG files, batch {batch}", large, ("96 px", "160 px", "224 px")),
        ):
            run = partial(bench.runner, *settings, *_STAGES)
            ordinary = _rates(partial(run, "capture=false"), 3)
            replayed = _rates(partial(run, "capture=true"), 3) if is_card else [""] * 3
            rows += [[f"{title}, {stage}", *rates] for stage, *rates in zip(stages, ordinary, replayed, strict=True)]
        timm = partial(bench.script, "timm_loop", f"--root={photos}", f"--batch-size={batch}")
        baseline = _rates(timm, 1) if find_spec("timm") else ["needs timm"]
        rows.append(["the same at 224 px with timm's loader, autocast and channels_last", *baseline, ""])
    path = bench.out / "card.md"
    with path.open("w") as file, redirect_stdout(file):
        print_table(f"Images a second on {bench.device}", ["Work", "`capture=false`", "`capture=true`"], rows)
    print(f"{path.read_text()}\nThe table is in {path}.")


def _rates(run: Callable[..., Result], stages: int) -> list[str]:
    """Of every second epoch. One run that fails does not cost the others their rows."""
    try:
        return [f"{epoch['images_per_second']:,.0f}" for epoch in run(seed=0)["epochs"][1::2]]
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return ["failed"] * stages
