import numpy as np
import pytest
from PIL import Image

from runner.training.loop import Trainer

TRAIN = {"=ant": 16, "bee": 8, "cat": 6, "dog": 2}
VAL = {"=ant": 6, "bee": 4, "cat": 2, "dog": 3}


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """The overrides for a small run on four uneven classes of noise, each a little brighter than the last."""
    root, random = tmp_path_factory.mktemp("uneven"), np.random.default_rng(0)
    for split, counts in (("train", TRAIN), ("val", VAL)):
        for label, (name, count) in enumerate(counts.items()):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 160, (8, 8, 3)) + random.integers(0, 45) + 15 * label
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{number}.png")
    data = ("dataset=folder", f"dataset.root={root}", "dataset.image_size=8", "dataset.augment.crop=none")
    training = ("preset=none", "batch_size=8", "epochs=3", "workers=0", "device=cpu", "amp=O0")
    return (*data, "model.width=8", "model.blocks=2", *training)


@pytest.fixture
def first_epoch_wins(monkeypatch):
    evaluate = Trainer._evaluate

    def falling(self, *arguments, **more):
        scores = evaluate(self, *arguments, **more)
        if self.progress.epoch:
            scores.figures.update(acc1=-self.progress.epoch)
        return scores

    monkeypatch.setattr(Trainer, "_evaluate", falling)
