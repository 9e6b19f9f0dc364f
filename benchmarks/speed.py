"""How long steps, epochs and stage changes take."""

import statistics
from functools import partial

from benchmarks.harness import Bench, Result, print_table, spread

_RESNET50 = (
    *("model=resnet50", "dataset=synthetic", "dataset.image_size=224", "dataset.num_classes=1000"),
    *("dataset.val_samples=2", "batch_size=16", "optimizer.lr=0.001"),
)


def lenet(bench: Bench) -> None:
    """LeNet-300-100 on MNIST, against the plain script."""
    plain = ("mnist", "lenet300", f"--root={bench.mnist}", "--lr=0.001", "--epochs=3")
    ours = ("model=lenet300", "dataset=mnist", f"dataset.root={bench.mnist}", "optimizer=adam", "batch_size=128")
    contenders = {
        "plain": partial(bench.script, "plain", *plain),
        "plain, 2 workers": partial(bench.script, "plain", *plain, "--workers=2"),
        "runner": partial(bench.runner, *ours, "epochs=3"),
    }
    _compare("LeNet-300-100, an MNIST epoch at batch 128", bench.alternate("lenet", contenders), steps=1)


def resnet50(bench: Bench) -> None:
    """A ResNet-50 step and its peak memory, against the plain script."""
    plain = ("synthetic", "resnet50", "--samples=32", "--batch-size=16", "--lr=0.001", "--epochs=4")
    contenders = {
        "plain": partial(bench.script, "plain", *plain),
        "plain, autocast": partial(bench.script, "plain", *plain, "--autocast"),
        "runner": partial(bench.runner, *_RESNET50, "dataset.train_samples=32", "epochs=4"),
    }
    _compare("ResNet-50, a step at 224 px and batch 16", bench.alternate("resnet50", contenders), steps=2)


def overhead(bench: Bench) -> None:
    """The runner against a bare loop with the same settings, on ResNet-18."""
    ours = ("model=resnet18", "dataset=synthetic", "dataset.image_size=32", "dataset.train_samples=6400")
    contenders = {
        "bare loop": partial(bench.script, "bare", "--samples=6400", "--batch-size=256", "--epochs=4"),
        "runner": partial(bench.runner, *ours, "batch_size=256", "epochs=4", "optimizer.lr=0.01"),
    }
    _compare("ResNet-18, a step at 32 px and batch 256", bench.alternate("overhead", contenders), steps=25)


def stage_change(bench: Bench) -> None:
    """What a ResNet-50 stage change costs in time and memory."""
    common = (*_RESNET50, "dataset.train_samples=16", "epochs=5")
    contenders = {"dense": partial(bench.runner, *common)}
    for kind in ("width", "depth"):
        contenders[kind] = partial(bench.runner, *common, f"sparse={kind}", "sparse.epochs_each_stage=[1,2,2]")
    results = bench.alternate("stage_change", contenders)

    def seconds(runs: list[Result], first: int) -> str:
        pairs = (run["epochs"][first : first + 2] for run in runs)
        return spread((cold["train_seconds"] - warm["train_seconds"] for cold, warm in pairs), 2)

    rows = [
        [name, *(("", seconds(runs, 0)) if name == "dense" else (seconds(runs, 1), seconds(runs, 3))), _peak(runs)]
        for name, runs in results.items()
    ]
    title = "ResNet-50: the extra seconds of a stage's first step. The dense run's are its warm-up alone"
    print_table(title, ["Run", "To half", "To full", "Peak MiB"], rows)


def stage_steps(bench: Bench) -> None:
    """ResNet-50's step at each stage, and the 90-epoch ImageNet recipes projected from it."""
    contenders = {
        kind: partial(bench.runner, "mode=plan", f"recipe=imagenet_resnet50_{kind}", "batch_size=16")
        for kind in ("width", "depth")
    }
    rows = []
    for kind, runs in bench.alternate("stage_steps", contenders).items():
        steps = [spread((1000 * run["plan"][index]["step_seconds"] for run in runs), 0) for index in range(3)]
        totals = [sum(stage["train_seconds"] for stage in run["plan"]) for run in runs]
        shares = (100 * total / run["dense_plan"]["train_seconds"] for total, run in zip(totals, runs, strict=True))
        rows.append([kind, *steps, spread((total / 86_400 for total in totals), 0), spread(shares, 0)])
    header = ["Growth", "Quarter, ms", "Half, ms", "Full, ms", "Projected days", "% of dense"]
    print_table("ResNet-50 at 224 px and batch 16, for 10, 20 and 60 epochs of ImageNet", header, rows)


def amp_levels(bench: Bench) -> None:
    """O0 to O3 on recipe=mnist_mlp_O3."""
    recipe = ("recipe=mnist_mlp_O3", f"dataset.root={bench.mnist}")
    contenders = {level: partial(bench.runner, *recipe, f"amp={level}") for level in ("O0", "O1", "O2", "O3")}
    rows = [
        [
            level,
            runs[0]["amp_dtype"],
            spread((r["val_acc1"] for r in runs), 2),
            spread(r["train_seconds"] for r in runs),
        ]
        for level, runs in bench.alternate("amp_levels", contenders).items()
    ]
    print_table("recipe=mnist_mlp_O3 at each level", ["Level", "Type", "Top-1", "Seconds"], rows)


def _compare(title: str, results: dict[str, list[Result]], steps: int) -> None:
    """The first epoch warms up, and is left out."""
    times = {
        name: [statistics.median(1000 * row["train_seconds"] / steps for row in run["epochs"][1:]) for run in runs]
        for name, runs in results.items()
    }
    ours = statistics.median(times["runner"])
    rows = [
        [name, spread(times[name]), f"{statistics.median(times[name]) / ours:.2f}", _peak(runs)]
        for name, runs in results.items()
    ]
    print_table(title, ["Contender", "ms", "Times the runner's", "Peak MiB"], rows)


def _peak(runs: list[Result]) -> str:
    return spread((run["peak_memory_bytes"] / 2**20 for run in runs), 0) if runs[0].get("peak_memory_bytes") else ""
