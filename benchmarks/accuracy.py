"""What accuracy a given time buys, on CIFAR-10."""

import statistics
from functools import partial
from pathlib import Path

from omegaconf import OmegaConf

from benchmarks.harness import ROOT, Bench, Result, print_table, spread
from runner.reporting.plotting import colours, picture

TARGET = 80.0
# Found on the validation split, with the runner's `sparse=width sparse.init=copy` standing in for msModelSlim.
MSMODELSLIM_STAGES = (11, 1)
DENSE_CONTROL_STEPS = 200  # as many of the full model as fit in the fast recipe's time on a CPU


def time_to_accuracy(bench: Bench) -> None:
    """ResNet-18 from scratch to 80%: the fast recipe against its controls, SGD, msModelSlim and the plain script."""
    root, dense = f"dataset.root={bench.cifar10}", OmegaConf.load(ROOT / "recipes" / "cifar10_resnet18.yaml")
    # The scripts get the dense recipe's tuned settings.
    script = (
        *("plain", "cifar10", "resnet18", f"--root={bench.cifar10}", "--nesterov", f"--batch-size={dense.batch_size}"),
        *(f"--lr={dense.optimizer.lr}", f"--weight-decay={dense.optimizer.weight_decay}"),
        *(f"--label-smoothing={dense.label_smoothing}", f"--warmup-epochs={dense.scheduler.warmup_epochs}"),
        f"--padding={dense.dataset.augment.padding}",
    )
    stages = (f"--epochs={sum(MSMODELSLIM_STAGES)}", "--stages", *map(str, MSMODELSLIM_STAGES))
    fast = partial(bench.runner, "recipe=cifar10_resnet18_fast", root)
    contenders = {
        "fast recipe: Muon and growth": fast,
        "control: Muon, dense": partial(fast, "sparse=none", f"steps={DENSE_CONTROL_STEPS}"),
        "SGD and growth": partial(bench.runner, "recipe=cifar10_resnet18_fast_sgd", root),
        "SGD, dense": partial(bench.runner, "recipe=cifar10_resnet18", root),
        "msModelSlim": partial(bench.script, *script, *stages),
        "plain": partial(bench.script, *script, f"--epochs={dense.epochs}"),
    }
    results = bench.alternate("time_to_accuracy", contenders, slow=list(contenders)[1:])
    _print("ResNet-18 on CIFAR-10", results)
    draw(bench.out / "time_to_accuracy.png", results)


def quick(bench: Bench) -> None:
    """The most accuracy that a few minutes of one core buy."""
    recipe = partial(bench.runner, "recipe=cifar10_quick", f"dataset.root={bench.cifar10}")
    _print("quicknet on CIFAR-10", bench.alternate("quick", {"cifar10_quick": recipe}))


def depth(bench: Bench) -> None:
    """Depth growth on a 34-layer net, against a dense run of the same duration."""
    common = ("recipe=cifar10_resnet18", f"dataset.root={bench.cifar10}", "model=convnet", "model.width=32")
    common += ("model.blocks=16",)
    grown: list[Result] = []

    def growth(seed: int) -> Result:
        grown.append(bench.runner(*common, "sparse=depth", "epochs=10", seed=seed))
        return grown[-1]

    def dense(seed: int) -> Result:
        before, last = grown[-1]["epochs"][-2:]
        steps = grown[-1]["train_seconds"] / last["train_seconds"] * (last["step"] - before["step"])
        return bench.runner(*common, f"steps={round(steps)}", seed=seed)

    _print("convnet with 16 blocks on CIFAR-10", bench.alternate("depth", {"depth growth": growth, "dense": dense}))


def inheritance(bench: Bench) -> None:
    """The ways that new units can start, on a split of the training images."""
    common = ("recipe=cifar10_resnet18", f"dataset.root={bench.cifar10}", "dataset.val_fraction=0.1", "epochs=6")
    common += ("model=convnet", "model.width=32", "model.blocks=2", "sparse=width", "sparse.epochs_each_stage=[2,2,2]")
    choices = (
        "init=preserve",
        "init=copy",
        "init=pairs",
        "init=pairs rescale=true",
        "init=pairs rescale=true cohort_lr=true",
    )
    contenders = {
        choice: partial(bench.runner, *common, *(f"sparse.{item}" for item in choice.split())) for choice in choices
    }
    _print("Width growth of a convnet on CIFAR-10", bench.alternate("inheritance", contenders))


def draw(path: Path, results: dict[str, list[Result]]) -> None:
    """Only each run's end: until its learning rate has decayed, a run says little of what that time can buy."""
    with picture(path, 8, 3.6) as figure:
        axes = figure.subplots()
        for colour, (name, runs) in zip(colours(len(results)), results.items(), strict=True):
            seconds, scores = ([run[key] for run in runs] for key in ("train_seconds", "val_acc1"))
            label = f"{name} ({statistics.median(seconds):,.0f} s)"
            axes.plot(seconds, scores, "o", color=colour, markersize=9, label=label)
        axes.axhline(TARGET, color="0.4", linestyle="--", linewidth=0.8)
        axes.margins(y=0.15)
        axes.set(xlabel="training time (seconds)", ylabel="test top-1 (%)", xlim=(0, None))
        axes.set_title("ResNet-18 from scratch on CIFAR-10; a point is the end of a run")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        figure.tight_layout()


def _print(title: str, results: dict[str, list[Result]]) -> None:
    first = statistics.median(run["train_seconds"] for run in next(iter(results.values())))
    rows = [
        [
            name,
            str(len(runs[0]["epochs"])),
            f"{runs[0]['params']:,}",
            ", ".join(f"{run['val_acc1']:.2f}" for run in runs),
            spread(run["train_seconds"] for run in runs),
            f"{runs[0]['train_flops'] / 1e12:.1f}" if "train_flops" in runs[0] else "",
            f"{statistics.median(run['train_seconds'] for run in runs) / first:.2f}",
            spread((run["wall_seconds"] for run in runs), 0),
        ]
        for name, runs in results.items()
    ]
    header = [
        "Contender",
        "Epochs",
        "Parameters",
        "Top-1 by seed",
        "Training, s",
        "TFLOP",
        "Times the first",
        "Whole process, s",
    ]
    print_table(title, header, rows)
