"""An export is of use on another machine, and tells it nothing of this one."""

import json
import shutil
import subprocess
import sys

import onnxruntime
import pytest
import torch

import runner
from runner.models.small import BatchNormMlp
from runner.weights.metadata import without_paths
from tests.hardware.runs import completed
from tests.modes.photos import CLASSES, QUIET, all_bytes, predict, quick_first, rows_of, train_on, write_photos
from tests.support import ROOT, assert_same_tensors
from tests.test_docs import fenced

[PROGRAM] = [text for text in fenced(ROOT / "docs" / "export.md", "python") if text.startswith("# python label.py")]
WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['runner', 'torch', 'torchvision', 'onnx']))\n"
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
USUAL = {"classes": list(CLASSES), "channels": 3, "image_size": 14, "resize": 16, "interpolation": "bilinear"}
USUAL |= IMAGENET | {"crop_mode": "center", "pixels": "seen", "white_level": 65535}


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


def export(run_cli, weights, formats, *more):
    command = ("mode=export", f"weights={weights}", f"export.formats=[{formats}]", "export.val_samples=0")
    return completed(run_cli(*command, *QUIET, *more)).folder


@pytest.mark.parametrize(
    ("training", "file", "exporting", "differences"),
    quick_first(
        ((), "", (), {}),
        (
            ("sparse=resolution", "sparse.image_sizes=[9,14]", "epochs=2", "dataset.image_size=[14,21]"),
            "stage_0.pth.tar",
            (),
            {"image_size": [9, 14], "resize": [10, 15]},
        ),
        (
            ("dataset.pixels=stored", "dataset.channels=1", "dataset.mean=0.5", "dataset.std=0.25"),
            "",
            ("dataset.image_size=21", "dataset.interpolation=bicubic"),
            {"channels": 1, "image_size": 21, "resize": 24, "interpolation": "bicubic", "mean": [0.5], "std": [0.25]}
            | {"pixels": "stored", "white_level": None},
        ),
        (("dataset.crop_mode=squash",), "", (), {"crop_mode": "squash"}),
    ),
    ids=["usual", "wide stage", "grey and overridden", "squashed"],
)
def test_the_manuals_program_gives_predicts_answers(run_cli, photos, training, file, exporting, differences):
    weights = train_on(run_cli, photos, *training).folder / file
    folder = export(run_cli, weights, "safetensors,onnx", *exporting)
    metadata = onnxruntime.InferenceSession(folder / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads((folder / "model.json").read_text()) == USUAL | differences
    assert {key: json.loads(text) for key, text in metadata.items()} == USUAL | differences

    rows = rows_of(completed(predict(run_cli, weights, photos, *exporting)))
    assert rows_of(completed(predict(run_cli, folder, photos))) == rows
    alone = shutil.copy(folder / "model.onnx", photos)
    command = [sys.executable, "-X", "utf8", "-c", WITHOUT_TORCH + PROGRAM, alone, *(row["path"] for row in rows)]
    printed = subprocess.run(command, cwd=photos, check=True, capture_output=True, encoding="utf-8").stdout
    _, labels, shares = zip(*(line.split("\t") for line in printed.splitlines()), strict=True)
    assert list(labels) == [row["label"].lstrip("'") for row in rows] and len(rows) == 18
    assert list(map(float, shares)) == pytest.approx([float(row["probability"]) for row in rows], abs=5e-6)


@pytest.mark.slow
def test_no_file_holds_a_path_and_a_moved_one_asks_for_the_data(run_cli, photos, tmp_path):
    first = train_on(run_cli, photos).folder
    taught = (f"weights={first}", "task=distillation", f"task.teacher={first}", "--config-dir", tmp_path)
    trained = train_on(run_cli, photos, "sparse=prune", *taught)
    folder = export(run_cli, trained.folder, "safetensors,compact,onnx,onnx_int8,torch_export")
    files = list(folder.glob("model.*"))
    assert len(files) == 6
    for path in files:
        for text in (tmp_path.name, "photos", str(ROOT), sys.prefix, "site-packages", '.py"', "residual.py"):
            assert text.encode() not in all_bytes(path), (path.name, text)
    metadata = onnxruntime.InferenceSession(folder / "model.int8.onnx").get_modelmeta().custom_metadata_map
    assert {key: json.loads(text) for key, text in metadata.items()} == USUAL

    # Here it lies beside the record of a training run, which is not its own.
    moved, saved = shutil.copy(folder / "model.safetensors", first), trained.checkpoint("model_best.pth.tar")
    assert_same_tensors(runner.load_model(moved).state_dict(), saved["state_dict"])
    refused = run_cli("mode=eval", f"weights={moved}", *QUIET)
    assert refused.code == 1 and "needs dataset.root=FOLDER" in refused.output
    for weights in ((f"weights={folder}",), (f"weights={moved}", f"dataset.root={photos}")):
        scored = completed(run_cli("mode=eval", *weights, *QUIET))
        assert scored.summary["val_loss"] == pytest.approx(trained.summary["val_loss"])


def test_paths_go_from_any_key_and_names_stay():
    config = {
        "model": {"kind": "timm", "name": "hf-hub:timm/resnet18"},
        "dataset": {"name": "/data/pets", "mean": [0.5], "others": ["~/a", "C:\\b", "file:///c", "user/pets"]},
        "task": {"_target_": "mine.Task", "vocabulary": "words.txt", "size": 3, "inner": {"file": "a/b"}},
        "logger": {"kind": "mlflow", "uri": "https://me:secret@host"},
    }
    assert without_paths(config) == {
        "model": config["model"],
        "dataset": {"name": None, "mean": [0.5], "others": [None, None, None, "user/pets"]},
        "task": {"_target_": "mine.Task", "vocabulary": None, "size": 3, "inner": {"file": None}},
        "logger": {"kind": "none"},
    }


@pytest.mark.slow
def test_another_tools_file_needs_nothing_named_once_it_is_exported(run_cli, photos, tmp_path):
    torch.save(BatchNormMlp((3, 14, 14), 3).state_dict(), tmp_path / "weights")
    named = ("model=mlp_bn", "dataset=folder", f"dataset.root={photos}", "dataset.image_size=14")
    folder = export(run_cli, tmp_path / "weights", "safetensors", *named)
    assert json.loads((folder / "model.json").read_text()) == USUAL
    rows = rows_of(completed(predict(run_cli, tmp_path / "weights", photos, *named)))
    assert rows_of(completed(predict(run_cli, folder, photos.rename(tmp_path / "new")))) == rows
