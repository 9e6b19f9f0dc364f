"""`weights=` and `mode=export` in real runs."""

import argparse

import pytest
import safetensors.torch
import torch

from runner.models.small import BatchNormMlp
from runner.training.live import LiveStage
from tests.modes.photos import quick_first
from tests.support import TINY, assert_same_tensors

MLP = (*(word for word in TINY if not word.startswith("model.")), "model=mlp_bn", "dataset.image_size=4", "epochs=1")
QUIET = ("workers=0", "device=cpu", "amp=O0")


def completed(run):
    assert run.code == 0, run.output
    return run


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


SOURCES = {
    "imagenet_example": lambda tensors, path: torch.save(
        {"epoch": 3, "arch": "x", "state_dict": prefixed("module.", tensors), "best_acc1": torch.tensor(1.0)}, path
    ),
    "torchvision": torch.save,
    "torchvision_references": lambda tensors, path: torch.save(
        {"model": prefixed("_orig_mod.", tensors), "args": argparse.Namespace(lr=0.1)}, path
    ),
    "timm": lambda tensors, path: torch.save({"state_dict": tensors, "version": 2, "args": argparse.Namespace()}, path),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("source", quick_first(*SOURCES))
def test_another_tools_file_evaluates_and_starts_a_run_with_a_new_head(run_cli, tmp_path, monkeypatch, source):
    tensors = BatchNormMlp((3, 4, 4), 10).state_dict()
    # Whatever the image, class 3 gets a logit of ln 9 and the other nine get 0.
    tensors["head.weight"].zero_()
    tensors["head.bias"].zero_()[3] = torch.tensor(9.0).log()
    SOURCES[source](tensors, tmp_path / "weights")

    summary = completed(run_cli(*MLP, "mode=eval", f"weights={tmp_path / 'weights'}")).summary
    right = summary["val_acc1"] / 100
    assert 0 < right < 0.5
    assert summary["val_loss"] == pytest.approx(right * 0.693147 + (1 - right) * 2.890372, abs=1e-5)  # ln 2, ln 18

    starts, train_step = [], LiveStage.train_step
    monkeypatch.setattr(
        LiveStage, "train_step", lambda live, *rest: starts.append(live.engine.weights()) or train_step(live, *rest)
    )
    run = completed(run_cli(*MLP, "dataset.num_classes=4", f"weights={tmp_path / 'weights'}"))
    assert "for 10 classes and the dataset has 4: replacing the head" in run.output
    assert starts[0]["head.weight"].shape == (4, 100)
    body = [name for name in tensors if not name.startswith("head.")]
    assert_same_tensors({name: starts[0][name] for name in body}, {name: tensors[name] for name in body})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("mode=eval", "dataset.num_classes=4"), "for 10 classes and the dataset has 4"),
        (("model=lenet300",), "do not fit the model"),
        (("mode=export", "export.formats=[compact]"), "these weights have no masks"),
        (("mode=export", "export.ema=true"), "no moving average"),
    ],
)
def test_weights_that_cannot_serve_are_refused(run_cli, tmp_path, overrides, words):
    torch.save(BatchNormMlp((3, 4, 4), 10).state_dict(), tmp_path / "weights")
    run = run_cli(*MLP, f"weights={tmp_path / 'weights'}", *overrides)
    assert run.code == 1
    assert words in run.output


def test_a_pruned_run_exports_three_files_that_are_the_same_model(run_cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    trained = completed(run_cli(*MLP, "dataset.image_size=16", "sparse=prune"))
    saved = trained.checkpoint("model_best.pth.tar")
    export = completed(run_cli("mode=export", f"weights={trained.folder}", *QUIET))
    plain, compact = export.folder / "model.safetensors", export.folder / "model.compact.safetensors"
    assert all(str(path) in export.output for path in (plain, compact))

    model = BatchNormMlp((3, 16, 16), 10).eval()
    model.load_state_dict(safetensors.torch.load_file(plain))
    assert_same_tensors(model.state_dict(), saved["state_dict"])
    images = torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(1))
    session = onnxruntime.InferenceSession(export.folder / "model.onnx", providers=["CPUExecutionProvider"])
    logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    torch.testing.assert_close(logits, model(images).detach(), atol=1e-4, rtol=1e-4)

    assert plain.stat().st_size >= 5 * compact.stat().st_size
    scored = completed(run_cli("mode=eval", f"weights={compact}", *QUIET)).summary
    for key in ("val_acc1", "val_loss", "sparsity"):
        assert scored[key] == pytest.approx(trained.summary[key])
    tuned = completed(run_cli(f"weights={compact}", "sparse=prune", "epochs=1", *QUIET))
    assert_same_tensors(tuned.checkpoint()["masks"], saved["masks"])


def test_the_moving_average_is_exported_on_request(run_cli):
    trained = completed(run_cli(*MLP, "sparse=prune", "ema.decay=0.9"))
    export = completed(
        run_cli("mode=export", f"weights={trained.folder}", "export.ema=true", "export.formats=[safetensors,compact]")
    )
    exported, saved = safetensors.torch.load_file(export.folder / "model.safetensors"), trained.checkpoint()
    assert_same_tensors(exported, saved["ema"])
    assert not torch.equal(exported["head.weight"], saved["state_dict"]["head.weight"])
