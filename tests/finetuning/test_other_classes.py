"""Training on from weights whose classes are partly the dataset's."""

import shutil
from pathlib import Path

import pytest
import torch

from runner.weights.fit import with_head_for
from runner.weights.read import WeightsFile
from tests.hardware.runs import completed


@pytest.mark.parametrize(
    ("theirs", "ours", "rows", "has_new"),
    [
        ("abc", "bcz", [2, 6, 3], True),
        ("abc", "ac", [1, 6], False),
        ("abc", "Aabc", [3, 1, 2, 6], True),
        ("abc", "axc", [1, 2, 6], False),
        ("abc", "xyz", [1, 2, 6], False),
        ("012", "12x", [1, 2, 6], False),
    ],
)
def test_outputs_follow_their_names(theirs, ours, rows, has_new):
    values, model = torch.tensor([1.0, 2.0, 6.0]), torch.nn.Linear(1, len(ours))
    tensors, masks = {"weight": values[:, None], "bias": -values}, {"weight": values[:, None] != 2}
    fitted, untrained = with_head_for(ours, model, WeightsFile(tensors, masks, classes=tuple(theirs)))
    assert fitted.tensors["weight"].flatten().tolist() == (-fitted.tensors["bias"]).tolist() == rows
    assert fitted.masks["weight"].flatten().tolist() == [row != 2 for row in rows]
    assert untrained == ["weight", "bias"] * has_new


@pytest.mark.parametrize("first", [(), ("sparse=channels",)])
@pytest.mark.slow
def test_a_renamed_and_an_added_folder_leave_the_other_classes_their_outputs(run_cli, uneven, tmp_path, first):
    before = completed(run_cli(*uneven, *first)).checkpoint("model_best.pth.tar")
    torch.save(before, weights := tmp_path / "before.pth.tar")
    root = Path(shutil.copytree(uneven[1].partition("=")[2], tmp_path / "data"))
    for split in ("train", "val"):
        shutil.copytree((root / split / "=ant").rename(root / split / "emmet"), root / split / "fox")
    still = ("preset=none", "optimizer.lr=0", "steps=1", "workers=0")  # a preset would fit the head anew
    after = completed(run_cli(f"weights={weights}", f"dataset.root={root}", *still))
    assert after.checkpoint()["classes"] == ["bee", "cat", "dog", "emmet", "fox"]
    assert torch.equal(after.checkpoint()["state_dict"]["head.weight"][:3], before["state_dict"]["head.weight"][1:])
