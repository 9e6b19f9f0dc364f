import errno
import io
import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.models.small import BatchNormMlp
from runner.modes import predict as mode
from runner.modes.predict import PredictionsFile, answer_cells
from tests.hardware.runs import completed
from tests.modes.photos import QUIET, predict, rows_of, train_on, write_photos
from tests.seams.kit import PROJECT, SUMS

MLP = ("model=mlp_bn", "dataset=synthetic", "dataset.image_size=4", "dataset.num_classes=3")


def constant_model(path, logits):
    tensors = BatchNormMlp((3, 4, 4), len(logits)).state_dict()
    tensors["head.weight"].zero_()
    tensors["head.bias"].copy_(torch.tensor(logits))
    torch.save(tensors, path)
    return path


@pytest.fixture
def weights(tmp_path):
    """Whatever the image, the classes get 1/8, 5/8 and 2/8."""
    return constant_model(tmp_path / "weights", [0, math.log(5), math.log(2)])


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


def loss_and_accuracy(rows):
    """Each image's folder is its class."""
    losses, right = [], []
    for row in rows:
        shares = {row[f"label{at}"].lstrip("'"): float(row[f"probability{at}"]) for at in ("", "_2", "_3")}
        truth = row["path"].lstrip("'").partition("/")[0]
        losses.append(-math.log(shares[truth]))
        right.append(row["label"].lstrip("'") == truth)
    return pytest.approx([np.mean(losses), 100 * np.mean(right)], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "file", "scoring"),
    [
        (("dataset.pixels=stored", "dataset.channels=1", "dataset.mean=0.3", "dataset.std=0.1"), "", ("amp=O2",)),
        (("sparse=resolution", "sparse.image_sizes=[9,14]", "epochs=2"), "stage_0.pth.tar", ()),
        ((), "", ("dataset.image_size=[8,12]", "dataset.interpolation=bicubic", "dataset.std=0.1", "workers=1")),
        (("dataset.crop_mode=border",), "", ()),
    ],
    ids=["stored grey in half precision", "stage", "overridden", "border"],
)
def test_the_answers_are_those_that_eval_scores_with_the_data_gone(run_cli, photos, tmp_path, training, file, scoring):
    random = np.random.default_rng(1)
    Image.fromarray(random.integers(0, 4096, (20, 17), np.uint16)).save(photos / "val" / "007" / "deep.png")
    Image.fromarray(random.integers(0, 256, (20, 17, 4), np.uint8)).save(photos / "val" / "007" / "clear.png")
    weights = train_on(run_cli, photos, *training).folder / file
    scored = completed(run_cli("mode=eval", f"weights={weights}", *QUIET, *scoring)).summary
    inputs = (photos / "val").rename(tmp_path / "new")
    shutil.rmtree(photos)
    run = completed(predict(run_cli, weights, inputs, *scoring))
    assert [scored["val_loss"], scored["val_acc1"]] == loss_and_accuracy(rows_of(run))
    assert (run.summary["predicted"], run.summary["unreadable"], run.summary["amp"]) == (11, 0, scored["amp"])
    assert {row[f"label{at}"] for row in rows_of(run) for at in ("", "_2", "_3")} == {"007", "'=cmd", "a,é"}


@pytest.mark.slow
def test_two_ranks_write_the_same_rows_though_one_has_none_of_the_last_batch(run_cli, photos):
    weights = train_on(run_cli, photos).folder
    one, two = (
        rows_of(completed(predict(run_cli, weights, photos / "val", "batch_size=4", f"devices={n}"))) for n in (1, 2)
    )
    assert [(row["path"], row["label"]) for row in two] == [(row["path"], row["label"]) for row in one]
    assert [float(row["probability"]) for row in two] == pytest.approx([float(row["probability"]) for row in one], 1e-4)


def test_odd_names_stay_text_and_each_unreadable_file_gets_its_row(run_cli, weights, photos, tmp_path):
    inputs, photo = tmp_path / "in", (photos / "val" / "007" / "0.jpg").read_bytes()
    (inputs / "deep" / "er").mkdir(parents=True)
    for name in ("007.jpg", "=cmd.JPG", 'a,"b"\n.png', os.fsdecode(b"\xff.jpg"), "deep/er/é.jpeg", ".hidden.jpg"):
        (inputs / name).write_bytes(photo)
    for name, content in (("cut.jpg", photo[:-40]), ("empty.png", b""), ("phone.dng", b"x"), ("notes.txt", b"x")):
        (inputs / name).write_bytes(content)
    (inputs / "gone.jpg").symlink_to("nowhere")
    run = completed(predict(run_cli, weights, inputs, *MLP, "workers=1", "batch_size=2"))
    rows = {row.pop("path"): row for row in rows_of(run)}
    faults = {"cut.jpg": "truncated", "empty.png": "empty", "gone.jpg": "No such file", "phone.dng": "convert it"}
    for name, words in faults.items():
        *answer, error = rows.pop(name).values()
        assert not any(answer) and error.startswith("unreadable: ") and words in error
    assert list(rows) == ["007.jpg", "'=cmd.JPG", 'a,"b"\n.png', "\\udcff.jpg", "deep/er/é.jpeg"]
    answer = {"label": "1", "probability": "0.625", "label_2": "2", "probability_2": "0.25"}
    assert list(rows.values()) == [answer | {"label_3": "0", "probability_3": "0.125", "error": ""}] * 5
    assert "Labelled 5 of 9 images" in run.output and (run.summary["predicted"], run.summary["unreadable"]) == (5, 4)


def test_one_images_answer_is_printed(run_cli, weights, photos):
    run = completed(predict(run_cli, weights, photos / "val" / "007" / "1.jpg", *MLP))
    assert "1.jpg: 1 (62.5%), then 2 (25.0%), 0 (12.5%)" in run.output
    assert [row["path"] for row in rows_of(run)] == ["1.jpg"]


@pytest.mark.slow
def test_a_tie_goes_to_the_first_class_as_in_scoring_and_nan_is_no_answer(run_cli, photos, tmp_path):
    tied = completed(
        predict(run_cli, constant_model(tmp_path / "tied", [0.0] * 5), photos, *MLP, "dataset.num_classes=5")
    )
    assert {row["label"] for row in rows_of(tied)} == {"0"}
    run = predict(run_cli, constant_model(tmp_path / "nan", [0, math.nan, 0]), photos, *MLP)
    assert run.code == 1 and "not finite" in run.output and {row["label"] for row in rows_of(run)} == {""}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_keeps_every_batch_that_was_begun(run_cli, weights, photos, monkeypatch, number):
    add = PredictionsFile.add

    def add_and_stop(file, rows):
        add(file, rows)
        if len(file.path.read_bytes().splitlines()) == 5:
            signal.raise_signal(number)

    monkeypatch.setattr(PredictionsFile, "add", add_and_stop)
    run = predict(run_cli, weights, photos, *MLP, "batch_size=4")
    assert (run.code, run.summary["status"], run.summary["predicted"]) == (130, "interrupted", 8)
    assert [row["probability"] for row in rows_of(run)] == ["0.625"] * 8 and "Labelled 8 of 18" in run.output


def test_a_full_disk_leaves_no_half_row(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, content):
            super().write(content[:3])
            raise OSError(errno.ENOSPC, "full")

    file = PredictionsFile(tmp_path, ["label"])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "open", lambda path, mode: Full(path, mode))
        file.add([{"path": "a.jpg", "label": "cat"}])
    assert file.path.read_bytes() == b"path,label,error\r\n"


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(run_cli, weights, photos, monkeypatch):
    monkeypatch.setattr(mode, "SECONDS_BETWEEN_LINES", 0)
    assert "10/18 images" in completed(predict(run_cli, weights, photos, *MLP, "batch_size=10")).output
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    assert "10/18 images" not in completed(predict(run_cli, weights, photos, *MLP, "batch_size=10")).output
    assert "| 0/18 [" in terminal.getvalue()


def test_another_tasks_tensor_becomes_columns():
    assert answer_cells(torch.tensor([[0.5, -2.0]]), ()) == [{"prediction": "0.5", "prediction_2": "-2"}]


@pytest.mark.slow
def test_what_cannot_be_labelled_is_refused(run_cli, weights, photos, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.jpg").write_text("no image")
    cases = {"photo": "Did you mean photos?", "empty": "has no images", "text.jpg": "text.jpg: unreadable"}
    for name, words in cases.items():
        run = predict(run_cli, weights, tmp_path / name, *MLP)
        assert run.code == 1 and words in run.output
    sums = completed(run_cli(*SUMS)).folder
    run = predict(run_cli, sums, photos, *PROJECT, "task=regression", "model=adder")
    assert run.code == 1 and "which this model does not take" in run.output
