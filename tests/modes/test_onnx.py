"""`mode=eval` and `mode=predict` on the files that are shipped."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from tests.hardware.runs import ANY_MODEL, completed
from tests.modes.photos import QUIET, predict, rows_of, train_on, write_photos
from tests.seams.kit import PROJECT, SUMS


@pytest.fixture
def shipped(run_cli, tmp_path):
    """The scores of a run on a folder with no split, which is then deleted, and its export."""
    trained = train_on(run_cli, write_photos(tmp_path / "photos") / "train", "dataset.mean=0.3", "dataset.resize=20")
    export = completed(run_cli("mode=export", f"weights={trained.folder}", "export.formats=[onnx,onnx_int8]", *QUIET))
    scores = trained.summary
    shutil.rmtree(trained.folder)
    return scores, export.folder


def shares(run):
    return [float(row["probability"]) for row in rows_of(completed(run))]


def test_an_export_is_scored_on_its_runs_split_and_a_moved_file_labels_images(run_cli, shipped, tmp_path):
    scores, folder = shipped
    scored = completed(run_cli("mode=eval", f"weights={folder}")).summary
    assert scored["val_samples"] == scores["val_samples"] < 9
    assert scored["val_loss"] == pytest.approx(scores["val_loss"], 1e-4)
    assert (scored["hparams"]["model"], scored["amp"], scored["device"]) == ("model.onnx", "O0", "cpu")

    moved = shutil.copy(folder / "model.int8.onnx", tmp_path / "moved.onnx")
    Image.new("RGB", (30, 20), (255, 0, 51)).save(tmp_path / "red.png")
    colour = (np.array([1, 0, 0.2]) - 0.3) / [0.229, 0.224, 0.225]
    images = np.broadcast_to(colour[:, None, None], (1, 3, 14, 14)).astype(np.float32)
    logits = torch.from_numpy(onnxruntime.InferenceSession(moved).run(None, {"images": images})[0])
    likeliest = logits.softmax(1).max().item()
    assert shares(predict(run_cli, moved, tmp_path / "red.png")) == [pytest.approx(likeliest, abs=1e-6)]


@pytest.mark.slow
def test_a_file_with_only_its_metadata_is_prepared_for_alike(run_cli, shipped, tmp_path):
    (_, folder), photos = shipped, tmp_path / "photos"
    data = ("dataset=folder", f"dataset.root={photos}", *QUIET)
    labelled = shares(predict(run_cli, folder, photos))
    loss = completed(run_cli("mode=eval", f"weights={folder}", f"dataset.root={photos}")).summary["val_loss"]
    model = onnx.load(folder / "model.onnx")
    model.doc_string = ""
    for path, named in ((folder / "model.onnx", data[1:]), (tmp_path / "bare.onnx", data)):
        onnx.save(model, path)
        assert shares(predict(run_cli, path, photos)) == labelled
        assert completed(run_cli("mode=eval", f"weights={path}", *named)).summary["val_loss"] == loss


@pytest.mark.slow
def test_a_users_model_class_is_not_needed_but_a_task_that_scores_one_tensor_is(run_cli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "own.yaml").write_text("_target_: runner.models.small.Toy")
    own = ("--config-dir", tmp_path, *ANY_MODEL, "model=own")
    trained = completed(run_cli(*own, "epochs=1"))
    export = completed(run_cli(*own, "mode=export", f"weights={trained.folder}"))
    scored = completed(run_cli("mode=eval", f"weights={export.folder / 'model.onnx'}"))
    assert scored.summary["val_loss"] == pytest.approx(trained.summary["val_loss"], 1e-4)

    trained, own = completed(run_cli(*SUMS)), (*PROJECT, "task=regression", "dataset=sums", *QUIET)
    export = completed(run_cli(*own, "model=adder", "mode=export", f"weights={trained.folder}"))
    refused = run_cli(*own, "mode=eval", f"weights={export.folder / 'model.onnx'}")
    assert refused.code == 1 and "A graph gives one tensor" in refused.output


@pytest.mark.slow
def test_what_a_graph_cannot_do_is_refused(run_cli, shipped, tmp_path):
    _, folder = shipped
    (tmp_path / "cut.onnx").write_bytes((folder / "model.onnx").read_bytes()[:500])
    (tmp_path / "empty.onnx").touch()
    for arguments, words in [
        (("mode=eval", f"weights={folder}", "amp=O2"), "Leave amp= out"),
        (("mode=eval", f"weights={folder}", "dataset.image_size=16"), "inputs of shape [2, 3, 16, 16]"),
        (("mode=eval", f"weights={tmp_path / 'cut.onnx'}"), "truncated or damaged"),
        (("mode=eval", f"weights={tmp_path / 'empty.onnx'}"), "cannot load the graph"),
        ((f"weights={folder}",), "safetensors among its export.formats"),
        (("mode=export", f"weights={folder}"), "safetensors among its export.formats"),
    ]:
        run = run_cli(*arguments)
        assert run.code == 1 and words in run.output, run.output
