"""Small tasks drawn from public datasets. `--photos` holds each dataset as a folder of class folders."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Bench, Result
from runner.config.overrides import quote_literal

TEST_IMAGES = 1000


@dataclass(frozen=True)
class Task:
    name: str
    dataset: str
    per_class: int  # to train on. A fifth as many validate, which is all that a user with such a folder would spare
    pixels: int
    model: str = ""  # timm's name of the published weights
    rate: float = 0.0  # the middle of its grid
    classes: tuple[str, ...] = ()  # none: all
    settings: tuple[str, ...] = ()

    def folder(self, bench: Bench) -> Path:
        """With `images/train`, `images/val`, and other images to test on in `unseen/val`."""
        root = bench.out.absolute() / "tasks" / self.name.replace(" ", "_")
        if not root.exists():
            classes = self.classes or sorted(path.name for path in (bench.photos / self.dataset).iterdir())
            sizes = {"images/train": self.per_class, "images/val": min(self.per_class // 5, 50)}
            for name in classes:
                files = sorted((bench.photos / self.dataset / name).iterdir())
                random.Random(1).shuffle(files)
                for split, count in (sizes | {"unseen/val": TEST_IMAGES // len(classes)}).items():
                    (root / split / name).mkdir(parents=True)
                    for _ in range(count):
                        shutil.copy(files.pop(), root / split / name)
        return root

    def data(self, bench: Bench) -> tuple[str, ...]:
        root = quote_literal(str(self.folder(bench) / "images"))
        return "dataset=folder", f"dataset.root={root}", f"dataset.image_size={self.pixels}", *self.settings

    def run(self, bench: Bench, *settings: str, keep: str = "") -> Result:
        """A run's summary, with its result's score on the unseen images. Its folder stays only under a name."""
        root = self.folder(bench)
        folder = root / (keep or "latest")
        result = bench.runner(*settings, seed=0, keep=folder)
        scoring = f"weights={quote_literal(str(folder))}", f"dataset.root={quote_literal(str(root / 'unseen'))}"
        unseen = bench.runner("mode=eval", *scoring, seed=0, of=settings)["val_acc1"]
        shutil.rmtree(root / "latest", ignore_errors=True)
        return result | {"unseen_acc1": unseen}
