"""One model of each family goes through a user's whole course."""

import re
import shutil

import pytest
import timm
import torch
import torchvision
from torch import nn

import runner
from runner.modes import run_mode
from tests.models.kit import TIMM, TORCHVISION, request
from tests.support import without_pictures

pytestmark = pytest.mark.slow

FAMILIES = [("torchvision", *it) for it in TORCHVISION.items()] + [("timm", *it) for it in TIMM.items()]


def run(folder, settings):
    folder.mkdir()
    with without_pictures():
        return run_mode(request(folder, settings))


def shortened(build):
    """A block that repeats the one before it shows nothing new, and a cut's time grows with the square of the depth."""

    def form(block):
        return type(block), [(key, value.shape) for key, value in block.state_dict().items()]

    def built(name, **arguments):
        model = build(name, **arguments)
        for path, blocks in list(model.named_modules()):
            if type(blocks) in (nn.Sequential, nn.ModuleList) and not re.search("fuse|head", path):
                for at in reversed(range(1, len(blocks))):
                    is_repeat = at > 1 and len(form(blocks[at])[1]) > 4 and form(blocks[at]) == form(blocks[at - 1])
                    if is_repeat or (name == "maxvit_t" and re.fullmatch(r"blocks.\d.layers", path)):
                        del blocks[at]
        return model

    return built


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.weights.latency._MOST_TURNS", 1)
    for library, name in ((timm, "create_model"), (torchvision.models, "get_model")):
        monkeypatch.setattr(library, name, shortened(getattr(library, name)))
    yield tmp_path
    shutil.rmtree(tmp_path)  # together they would take gigabytes


def test_no_family_of_torchvision_is_left_out():
    def families(names):
        return {torchvision.models.get_model_builder(name).__module__ for name in names}

    assert families(TORCHVISION) == families(torchvision.models.list_models(torchvision.models))


@pytest.mark.parametrize(("library", "name", "side"), FAMILIES)
def test_it_trains_and_is_reloaded_scored_given_other_classes_cut_and_exported(folder, library, name, side):
    step = {"steps": 1, "optimizer.momentum": 0.0, "optimizer.lr": 1e-9}
    data = {"dataset": "synthetic", "dataset.image_size": side, "dataset.train_samples": 4, "dataset.val_samples": 2}
    trained = run(folder / "trained", {"model": library, "model.name": name, "dataset.num_classes": 3} | data | step)
    assert (trained["steps"], trained["skipped_steps"]) == (1, 0)
    weights = {"weights": str(folder / "trained")}
    assert run(folder / "scored", {"mode": "eval"} | weights)["val_loss"] == pytest.approx(trained["val_loss"], 1e-4)

    other = weights | step | {"dataset.num_classes": 5}
    cutting = {"sparse": "channels", "sparse.flops": 0.95, "sparse.score": "magnitude"}
    assert run(folder / "cut", other | cutting)["train_flops"] < 0.96 * trained["train_flops"]

    # The export keeps an ONNX file only if it gives the model's logits.
    run(folder / "shipped", {"mode": "export", "weights": str(folder / "cut"), "export.val_samples": 0})
    assert (folder / "shipped" / "model.onnx").exists()
    with torch.no_grad():
        logits = runner.load_model(folder / "shipped")(torch.ones(1, 3, side, side))
    assert logits.shape == (1, 5) and logits.isfinite().all()
