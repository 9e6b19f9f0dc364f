"""A checkpoint says what its inputs were, so that scoring and export need not guess."""

import shutil

import onnxruntime
import pytest
import torch
from PIL import Image

from tests.hardware.runs import completed
from tests.support import TINY

SMALL = ("model=toy", "epochs=1", "batch_size=4", "workers=0", "device=cpu", "amp=O0")


def write_photos(root, classes, side):
    for split in ("train", "val"):
        for name in classes:
            (root / split / name).mkdir(parents=True)
            for number in range(2):
                Image.effect_noise((side, side), 60).convert("RGB").save(root / split / name / f"{number}.png")
    return root


@pytest.mark.parametrize("dataset", ["folder", "imagenet"])
@pytest.mark.slow_after(1)
def test_export_needs_no_dataset_in_either_format(run_cli, tmp_path, dataset):
    root = write_photos(tmp_path / "photos", "abc", 20)
    run = completed(run_cli(*SMALL, f"dataset={dataset}", f"dataset.root={root}", "dataset.image_size=14"))
    scaling = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    stored = run.checkpoint()["data"]
    assert stored.pop("split")["fraction"] == 0.1
    assert stored == {
        "input_shape": [3, 14, 14],
        "resize": 16,
        "interpolation": "bilinear",
        **scaling,
    }
    shutil.rmtree(root)
    old = {key: run.checkpoint()[key] for key in ("state_dict", "classes", "config")}
    torch.save(old | {"format_version": 1}, tmp_path / "old.pth")
    for weights in (run.folder, tmp_path / "old.pth"):
        export = completed(run_cli("mode=export", f"weights={weights}"))
        session = onnxruntime.InferenceSession(export.folder / "model.onnx")
        assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape[1]) == (["batch", 3, 14, 14], 3)


def test_other_images_are_prepared_as_the_models_own_were(run_cli, tmp_path):
    run = completed(run_cli(*TINY, "epochs=1"))
    root = write_photos(tmp_path / "photos", "0123456789", 12)
    scoring = ("mode=eval", f"weights={run.folder}", "dataset=folder", f"dataset.root={root}", "workers=0", "amp=O0")
    spelled_out = ("dataset.image_size=8", "dataset.resize=8", "dataset.mean=0.5", "dataset.std=0.25")
    losses = [completed(run_cli(*scoring, *more)).summary["val_loss"] for more in ((), spelled_out, ["dataset.std=1"])]
    assert losses[0] == losses[1] != losses[2]
