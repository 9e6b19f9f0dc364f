"""What accuracy a given time buys, on CIFAR-10."""

import statistics
from dataclasses import replace
from functools import partial

from omegaconf import OmegaConf

from benchmarks.harness import ROOT, Bench, Result, print_table, spread

# Found on the validation split, with the runner's `sparse=width sparse.init=copy` standing in for msModelSlim.
MSMODELSLIM_STAGES = (11, 1)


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

    def control(seed: int) -> Result:
        seconds = replace(bench, reuse=True).runner(*fast.args, seed=seed)["wall_seconds"]  # of the run just before
        return fast("sparse=none", f"time={seconds:.0f}", seed=seed)

    contenders = {
        "fast recipe: Muon and growth": fast,
        "control: Muon, dense": control,
        "SGD and growth": partial(bench.runner, "recipe=cifar10_resnet18_fast_sgd", root),
        "SGD, dense": partial(bench.runner, "recipe=cifar10_resnet18", root),
        "msModelSlim": partial(bench.script, *script, *stages),
        "plain": partial(bench.script, *script, f"--epochs={dense.epochs}"),
    }
    results = bench.alternate("time_to_accuracy", contenders, slow=list(contenders)[1:])
    _print("ResNet-18 on CIFAR-10", results)


def quick(bench: Bench) -> None:
    """The most accuracy that a few minutes of one core buy."""
    recipe = partial(bench.runner, "recipe=cifar10_quick", f"dataset.root={bench.cifar10}")
    _print("quicknet on CIFAR-10", bench.alternate("quick", {"cifar10_quick": recipe}))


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
