"""The exports that each release wrote still score and predict, and its checkpoints export to the same models."""

import json

import onnxruntime
import pytest
import safetensors.torch
import torch

import runner
from tests.released.checks import CPU, RUNS, assert_scores, completed, each
from tests.released.kit import FORMATS, arguments, checkpoint_of, predictions_of, probe, recorded
from tests.support import assert_same_tensors

EXPORTS = {version: recorded("exports", version) for version in FORMATS}
PHOTOS = EXPORTS[2]["unsplit"]
READ_BY_WEIGHTS = {
    version: [f"{run}/{file}" for run in runs for file in runs[run]["files"] if file.endswith(".safetensors")]
    for version, runs in EXPORTS.items()
}
BUILT_IN = {
    version: [name for name in runs if "model=" not in runs[name]["to_score"]] for version, runs in RUNS.items()
}


def export(run_cli, version, name, formats):
    weights, named = f"weights=runs/{name}/checkpoint.pth.tar", arguments(RUNS[version][name]["to_score"])
    return completed(run_cli(*named, "mode=export", weights, f"export.formats={formats}"))


def logits_of(path, size):
    return onnxruntime.InferenceSession(path).run(["logits"], {"images": probe(size).numpy()})[0].flatten()


@each(READ_BY_WEIGHTS, quick={1: ["unsplit/model.safetensors"], 2: ["unsplit/model.compact.safetensors"]})
def test_an_export_scores_the_same(run_cli, stored, version, name):
    assert_scores(run_cli, stored / "exports" / name, RUNS[version][name.partition("/")[0]])


@each(
    {2: ["exports/unsplit", "exports/unsplit/model.onnx", "runs/unsplit/checkpoint.pth.tar"]},
    quick={2: ["exports/unsplit"]},
)
def test_photos_get_the_same_labels(run_cli, stored, name):
    run = completed(run_cli("mode=predict", f"weights={stored / name}", "inputs=photos/split/val", *CPU))
    assert predictions_of(run.folder) == {
        path: [label, pytest.approx(probability, abs=1e-5)]
        for path, (label, probability) in PHOTOS["predictions"].items()
    }


@pytest.mark.parametrize("version", [2])
@pytest.mark.parametrize("file", ["", "model.safetensors", "model.compact.safetensors", "model.pt2"])
def test_a_loaded_export_gives_the_same_logits(stored, file):
    logits = runner.load_model(stored / "exports" / "unsplit" / file)(probe(12))
    assert logits.flatten().tolist() == pytest.approx(PHOTOS["logits"], abs=1e-5)


@each(BUILT_IN, quick={1: ["depth"], 2: ["channels"]})
def test_a_checkpoint_exports_its_weights(run_cli, stored, version, name):
    exported = export(run_cli, version, name, "[safetensors]").folder / "model.safetensors"
    assert_same_tensors(safetensors.torch.load_file(exported), checkpoint_of(stored / "runs" / name)["state_dict"])


@each({1: ["prune"], 2: ["unsplit"]}, quick={})
def test_compact_and_onnx_files_suit_their_old_readers(run_cli, stored, version, name):
    folders = export(run_cli, version, name, "[compact,onnx]").folder, stored / "exports" / name
    assert_same_tensors(*(safetensors.torch.load_file(folder / "model.compact.safetensors") for folder in folders))
    new, old = (folder / "model.onnx" for folder in folders)
    size = RUNS[version][name]["course"]["counts"]["image_size"][-1]
    assert logits_of(new, size) == pytest.approx(logits_of(old, size), abs=1e-5)
    new, old = (onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map for path in (new, old))
    assert old.items() <= new.items()


@each({2: ["unsplit"]}, quick={})
def test_every_format_is_written_again_with_the_same_score(run_cli, stored, version, name):
    run = export(run_cli, version, name, "[safetensors,compact,onnx,onnx_int8,torch_export]")
    assert {row["file"]: row["val_acc1"] for row in run.summary["exports"]} == pytest.approx(PHOTOS["val_acc1"])
    folders = run.folder, stored / "exports" / name
    new, old = (json.loads((folder / "model.json").read_text()) for folder in folders)
    assert old.items() <= new.items()
    program = torch.export.load(run.folder / "model.pt2").module()
    assert program(probe(12)).flatten().tolist() == pytest.approx(PHOTOS["logits"], abs=1e-5)
    assert logits_of(folders[0] / "model.int8.onnx", 12) == pytest.approx(
        logits_of(folders[1] / "model.int8.onnx", 12), abs=0.02
    )
