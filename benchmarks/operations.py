"""Counts the operations that the host dispatches for a step of recipe=cifar10_quick and its batch, views aside.

Without a card it counts on the tests' simulated NPU. The launch of a recording counts as one.
"""

import argparse
import contextlib
import io
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.cli import main as run
from runner.training.loop import Trainer

# The count does not depend on the batch size, but for how many batches a card prepares at once: 11, of the recipe's.
STEPS, _BATCH = 11, 4
_RUN = (
    *("recipe=cifar10_quick", "dataset=synthetic", "dataset.augment.crop=padded", "dataset.augment.flip=true"),
    *(f"batch_size={_BATCH}", f"dataset.train_samples={STEPS * _BATCH}", "dataset.val_samples=2", "epochs=2"),
)


class Counting(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if operator.namespace == "aten" and not operator.is_view and name != "_unsafe_view":
            self._counts[name] += 1
        return operator(*args, **kwargs or {})


def count(device: str, *settings: str) -> Counter[str]:
    """By name, over the whole second epoch. By then the step is recorded."""
    counts: Counter[str] = Counter()
    graph = torch.npu.NPUGraph if device == "npu" else torch.cuda.CUDAGraph  # type: ignore[attr-defined]
    train_epoch, replay = Trainer._train_epoch, graph.replay

    def counted_epoch(trainer: Trainer) -> bool:
        counts.clear()
        with Counting(counts) if trainer.progress.epoch else contextlib.nullcontext():
            return train_epoch(trainer)

    with (
        TemporaryDirectory() as folder,
        mock.patch.object(Trainer, "_train_epoch", counted_epoch),
        mock.patch.object(graph, "replay", lambda self: counts.update(["replay"]) or replay(self)),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        if run([*_RUN, f"device={device}", *settings, f"hydra.run.dir={folder}/run"]):
            sys.exit(output.getvalue())
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    if device not in ("cuda", "npu"):
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests/hardware/simulation"))
    if device != "cuda":
        import torch_npu  # noqa: F401
    print("\n| A step of `cifar10_quick` with its batch | Operations |\n| --- | --- |")
    for setting in ("capture=false", "capture=true"):
        print(f"| `{setting}` | {count('cuda' if device == 'cuda' else 'npu', setting).total() / STEPS:.1f} |")


if __name__ == "__main__":
    main()
