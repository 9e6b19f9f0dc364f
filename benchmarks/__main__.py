"""Runs the benchmarks and prints their tables. Keep the machine otherwise idle."""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import accuracy, card, channels, growth, imagenette, presets, speed
from benchmarks.harness import Bench


def masks(bench: Bench) -> None:
    """What holding pruning masks adds to a ResNet-50 step."""
    bench.show("mask_overhead", "--device", bench.device)


def operations(bench: Bench) -> None:
    """The operations that the host dispatches for a step, with and without capture. It needs no card."""
    bench.show("operations", "--device", bench.device)


def decoding(bench: Bench) -> None:
    """JPEG decoding and augmentation, against ImageFolder."""
    bench.show("data_pipeline", "--only", "decoding")


def scale(bench: Bench) -> None:
    """The start and the workers' memory, on a generated tree of 1.28 million files (Linux)."""
    bench.show("data_pipeline", "--only", "scale")


# Each with the flags for the data that it needs.
BENCHMARKS: dict[Callable[[Bench], None], str | None] = {
    speed.lenet: "mnist",
    speed.resnet50: None,
    speed.overhead: None,
    speed.stage_change: None,
    speed.stage_steps: None,
    speed.amp_levels: "mnist",
    card.card: None,
    operations: None,
    masks: None,
    decoding: None,
    scale: None,
    presets.finetune: "photos",
    presets.recovery: "photos",
    presets.scratch: "photos",
    presets.strategies: None,
    accuracy.inheritance: "cifar10",
    accuracy.time_to_accuracy: "cifar10",
    accuracy.quick: "cifar10",
    growth.from_trained: "cifar10",
    imagenette.against_timm: "imagenette timm",
    imagenette.equal_time: "imagenette",
    imagenette.best_recipe: "imagenette",
    channels.channels: "imagenette",
    channels.speedups: "imagenette",
}
# The packages that a benchmark needs beside the runner's own.
PACKAGES = {"time_to_accuracy": ["msmodelslim"], "channels": ["torch_pruning", "timm", "onnxruntime"]}
PACKAGES |= {"finetune": ["timm", "fastai"], "recovery": ["timm"], "speedups": ["timm", "onnxruntime"]}
PACKAGES |= {"against_timm": ["timm"], "best_recipe": ["timm"]}


def main() -> None:
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    listing = "\n".join(f"  {name:<18}{benchmark.__doc__}" for name, benchmark in by_name.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, f"benchmarks:\n{listing}", [], argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all whose data is given")
    parser.add_argument("--mnist", type=_folder, metavar="DIR")
    parser.add_argument("--cifar10", type=_folder, metavar="DIR")
    parser.add_argument("--imagenette", type=_folder, metavar="DIR")
    parser.add_argument("--timm", type=_folder, metavar="DIR", help="a checkout of timm, for its train.py")
    parser.add_argument("--photos", type=_folder, metavar="DIR", help="holds the datasets of benchmarks/presets.py")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "npu", "mps"])
    parser.add_argument("--repeats", type=int, default=3, help="rounds, each with its own seed (default: 3)")
    parser.add_argument("--slow-repeats", type=int, help="fewer rounds for baselines, controls and ablations")
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"), help="for raw results and the plot")
    parser.add_argument("--reuse", action="store_true", help="continue: do not repeat the runs that --out holds")
    flags = parser.parse_args()

    def lacks(name: str) -> str | None:
        for data in (BENCHMARKS[by_name[name]] or "").split():
            if getattr(flags, data) is None:
                return f"{name} needs --{data} DIR"
        if missing := [package for package in PACKAGES.get(name, ()) if importlib.util.find_spec(package) is None]:
            return f"{name} needs more packages: pip install {' '.join(missing)}"
        return None

    if flags.repeats < 1 or (flags.slow_repeats or 1) < 1:
        parser.error("repeats must be 1 or more")
    for name in flags.names:
        if problem := (lacks(name) if name in by_name else f"there is no {name}; choose from {', '.join(by_name)}"):
            parser.error(problem)
    flags.out.mkdir(parents=True, exist_ok=True)
    repeats = flags.repeats, flags.slow_repeats or flags.repeats
    data = flags.mnist, flags.cifar10, flags.photos, flags.imagenette
    bench = Bench(flags.device, *repeats, flags.out, *data, flags.reuse, flags.timm)
    for name in flags.names or by_name:
        if problem := lacks(name):
            print(f"Skipped: {problem}", file=sys.stderr)
        else:
            by_name[name](bench)


def _folder(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if not path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return path


if __name__ == "__main__":
    main()
