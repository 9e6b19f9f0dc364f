"""What growing a trained model buys on CIFAR-10."""

import statistics
from functools import partial

from benchmarks.harness import Bench, Result, print_table
from runner.config.overrides import quote_literal

_SETTINGS = (
    "dataset=cifar10 dataset.val_fraction=0.1 dataset.augment.padding=1 label_smoothing=0.1 optimizer=muon "
    "scheduler=wsd batch_size=256 scheduler.warmup_epochs=0.2 model=convnet model.blocks=2"
)


def from_trained(bench: Bench) -> None:
    """A wide convnet grown from a trained one of half its width, against the same time from scratch."""
    train = partial(bench.runner, *_SETTINGS.split(), f"dataset.root={bench.cifar10}")

    def small(seed: int) -> Result:
        return train("model.width=32", "epochs=8", seed=seed, keep=bench.out.absolute() / f"small_{seed}")

    def grown(seed: int) -> Result:
        weights = f"weights={quote_literal(str(bench.out.absolute() / f'small_{seed}'))}"
        return train("model.width=64", "epochs=3", "sparse=width", weights, seed=seed)

    contenders = {"the small model, 8 epochs": small, "grown from it, 3 epochs": grown} | {
        f"from scratch, {epochs} epochs": partial(train, "model.width=64", f"epochs={epochs}") for epochs in (3, 6)
    }
    rows = [[label, *_outcome(runs)] for label, runs in bench.alternate("from_trained", contenders).items()]
    print_table("Growth from trained weights", ["Run", "Test top-1", "By seed", "Seconds", "TFLOP"], rows)


def _outcome(runs: list[Result]) -> list[str]:
    return [
        f"{statistics.fmean(run['test_acc1'] for run in runs):.2f}",
        ", ".join(f"{run['test_acc1']:.2f}" for run in runs),
        f"{statistics.median(run['train_seconds'] for run in runs):.0f}",
        f"{statistics.median(run['train_flops'] for run in runs) / 1e12:.1f}",
    ]
