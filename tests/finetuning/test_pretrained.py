"""Models by name. The published weights are stand-ins, handed over where each library would download them."""

import csv
import json
import re
import runpy
import shlex
import shutil

import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image

import runner
from runner.cli import main
from runner.errors import UserError
from runner.models.published import published_preprocessing, published_weights
from runner.weights.read import read_weights
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.support import ROOT, without_pictures

NAME = "test_resnet.r160_in1k"
TIMM = ("model=timm", f"model.name={NAME}", "model.pretrained=true")


@pytest.fixture
def data(uneven):
    return tuple(it for it in uneven if not it.startswith(("model.", "dataset.image_size", "epochs")))


@pytest.fixture
def hub(monkeypatch):
    """By name, what timm's hub holds. Emptied, it is out of reach."""
    torch.manual_seed(1)
    files = {f"timm/{NAME}": timm.create_model(NAME).state_dict()}

    def download(name, *_, **__):
        if name not in files:
            raise ConnectionError("no network")
        return dict(files[name])

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", download)
    return files


def test_timm_brings_weights_and_preprocessing_and_is_not_needed_online_again(run_cli, data, hub):
    published = hub[f"timm/{NAME}"]
    with stopping_at(1):
        run = interrupted(run_cli(*data, *TIMM, "steps=2", 'freeze=["*","!fc"]'), 1)
    hub.clear()
    stored = completed(run_cli(f"resume={run.folder}")).checkpoint()
    assert stored["state_dict"]["fc.weight"].shape == (4, published["fc.weight"].shape[1])
    assert all(torch.equal(stored["state_dict"][name], published[name]) for name in published if name[:3] != "fc.")

    theirs = timm.data.resolve_data_config(model=timm.create_model(NAME))
    resize = timm.data.create_transform(**theirs).transforms[0].size
    expected = {"input_shape": list(theirs["input_size"]), "resize": resize, "interpolation": theirs["interpolation"]}
    expected |= {key: list(theirs[key]) for key in ("mean", "std")}
    assert {key: stored["data"][key] for key in expected} == expected

    weights = (f"weights={run.folder}", "workers=0", "amp=O0")
    assert completed(run_cli("mode=eval", *weights)).summary["val_loss"] == pytest.approx(run.summary["val_loss"])
    exported = completed(run_cli("mode=export", *weights, "export.formats=[safetensors]"))
    assert runner.load_model(exported.folder).fc.out_features == 4
    assert completed(run_cli(*weights, "steps=1", "batch_size=4")).checkpoint()["data"]["resize"] == resize


@pytest.mark.slow
def test_what_the_user_sets_wins_and_lasts(run_cli, data, hub):
    own = ("dataset.image_size=32", "dataset.interpolation=bilinear", "dataset.channels=1")
    run = completed(run_cli(*data, *TIMM, *own, "steps=1", "freeze=conv1"))
    further = completed(run_cli(f"weights={run.folder}", "steps=1", "workers=0"))
    for stored in (run.checkpoint()["data"], further.checkpoint()["data"]):
        found = [stored[key] for key in ("input_shape", "resize", "interpolation", "mean")]
        assert found == [[1, 32, 32], 33, "bilinear", [0.5]]
    grey = hub[f"timm/{NAME}"]["conv1.0.weight"].sum(1, keepdim=True)
    torch.testing.assert_close(run.checkpoint()["state_dict"]["conv1.0.weight"], grey)


@pytest.mark.slow
def test_another_size_keeps_the_published_proportion(run_cli, data, hub):
    run = completed(run_cli(*data, *TIMM, "dataset.image_size=32", "dataset.resize=40", "steps=1"))
    larger = completed(run_cli(f"weights={run.folder}", "dataset.image_size=48", "steps=1", "workers=0"))
    assert larger.checkpoint()["data"]["resize"] == 60
    export = ("mode=export", "export.formats=[safetensors]", "export.val_samples=0")
    smaller = completed(run_cli(*export, f"weights={run.folder}", "dataset.image_size=16"))
    assert json.loads((smaller.folder / "model.json").read_text())["resize"] == 20
    assert read_weights(smaller.folder).config["dataset"]["resize"] == 20


def test_a_file_of_published_weights_serves_grey_images_too(run_cli, data, hub, tmp_path):
    published = hub.pop(f"timm/{NAME}")
    torch.save(published, file := tmp_path / "published.pth")
    run = completed(run_cli(*data, *TIMM, f"weights={file}", "dataset.channels=1", "steps=1", "freeze=conv1"))
    grey = published["conv1.0.weight"].sum(1, keepdim=True)
    torch.testing.assert_close(run.checkpoint()["state_dict"]["conv1.0.weight"], grey)


def test_a_new_head_cannot_be_frozen(run_cli, data, hub):
    run = run_cli(*data, *TIMM, 'freeze=["*","!layer4"]')
    assert run.code == 1 and 'End the list with "!fc"' in run.output


@pytest.mark.slow
def test_published_weights_label_and_export_as_they_are(run_cli, hub, tmp_path):
    hub[f"timm/{NAME}"]["fc.bias"][0] = 100
    Image.new("RGB", (8, 8)).save(image := tmp_path / "image.png")
    labelled = completed(run_cli("mode=predict", *TIMM, "dataset=imagenet", f"inputs={image}", "logger=mlflow"))
    assert "n01440764" in labelled.output and "Only training is tracked" in labelled.output
    exported = completed(run_cli("mode=export", *TIMM, "dataset=imagenet", "export.formats=[safetensors]"))
    assert runner.load_model(exported.folder).fc.bias[0] == 100


def test_torchvision_reads_its_own_cache(run_cli, data, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    weights, theirs = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT, torchvision.models.shufflenet_v2_x0_5()
    (cache := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    torch.save(theirs.state_dict(), cache / weights.url.rpartition("/")[2])
    name = "shufflenet_v2_x0_5"
    settings = ("model=torchvision", f"model.name={name}", "model.pretrained=true", "dataset.image_size=28")
    run = completed(run_cli(*data, *settings, "steps=1", "freeze=conv1"))
    assert torch.equal(run.checkpoint()["state_dict"]["conv1.0.weight"], theirs.conv1[0].weight)
    assert run.checkpoint()["data"]["resize"] == 32

    grey, first = torch.rand(1, 1, 8, 8), published_weights("torchvision", name, (1, 28, 28))["conv1.0.weight"]
    torch.testing.assert_close(torch.conv2d(grey, first, None, 2, 1), theirs.conv1[0](grey.expand(1, 3, 8, 8)))


def test_published_weights_are_scored_as_they_are(run_cli, hub, tmp_path):
    hub[f"timm/{NAME}"]["fc.bias"][7] = 100
    Image.new("RGB", (8, 8)).save(tmp_path / "image.png")
    for label in range(1000):
        (folder := tmp_path / "data/val" / f"{label:03}").mkdir(parents=True)
        shutil.copy(tmp_path / "image.png", folder)
    data = ("dataset=folder", f"dataset.root={tmp_path / 'data'}", "dataset.image_size=8", "workers=0")
    run = completed(run_cli("mode=eval", *TIMM, *data, "batch_size=500"))
    assert run.summary["val_acc1"] == pytest.approx(0.1) and "most often taken for 007" in run.output


@pytest.mark.parametrize(
    ("library", "name", "expected"),
    [
        ("torchvision", "resnet50", (224, 232, "bilinear")),
        ("torchvision", "resnet50.IMAGENET1K_V1", (224, 256, "bilinear")),
        ("torchvision", "inception_v3", (299, 342, "bilinear")),
        ("torchvision", "efficientnet_b3", (300, 320, "bicubic")),
        ("timm", "resnet18.a1_in1k", (224, 235, "bicubic")),
    ],
)
def test_the_published_sizes(library, name, expected):
    found = published_preprocessing(library, name)
    assert (found.size[0], found.resize_for(found.size[0]), found.interpolation) == expected


@pytest.mark.parametrize(
    ("library", "name", "message"),
    [
        ("timm", "resnet18.a1_in1K", "Did you mean resnet18.a1_in1k?"),
        ("timm", "hf-hub:timm/resnet18.a1_in1k", "Did you mean resnet18.a1_in1k?"),
        ("timm", "resnet50s.nothing", "no weights named"),
        ("torchvision", "resnet50.V1", "resnet50.IMAGENET1K_V1"),
    ],
)
def test_a_wrong_name_gets_the_nearest(library, name, message):
    with pytest.raises(UserError, match=message):
        published_preprocessing(library, name)


def test_a_failed_download_never_becomes_a_fresh_start(run_cli, data, hub):
    hub.clear()
    run = run_cli(*data, *TIMM)
    assert run.code == 1 and "no network. Check the network" in run.output and "Traceback" not in run.output


def test_the_missing_extra_is_named(run_cli, data, monkeypatch):
    monkeypatch.setattr("runner.errors.find_spec", lambda module: None)
    run = run_cli(*data, *TIMM[:2])
    assert run.code == 1 and "pip install '.[timm]'" in run.output


@pytest.mark.slow
def test_the_tutorials_commands_end_in_a_smaller_int8_file(hub, tmp_path, monkeypatch):
    """As they are written, but on a tiny ResNet and for two steps each."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text().replace("\\\n", " ").replace("resnet18.a1_in1k", NAME)
    page = page.replace("sparse.speedup=4", "sparse.flops=0.25")  # what so tiny a model can gain depends on the machine
    make, *commands = map(shlex.split, re.findall(r"^python (.*)", page, re.MULTILINE))
    monkeypatch.setattr("sys.argv", make)
    runpy.run_path(str(ROOT / make[0]), run_name="__main__")
    brief = ("epochs=1", "limit_train_batches=2", "limit_val_batches=1", "export.calibration_samples=8", "workers=0")
    for _, _, *arguments in commands:
        with without_pictures():
            assert main([*arguments, *brief, "device=cpu"]) == 0
    with (tmp_path / "runs/labels/predictions.csv").open() as file:
        assert len([row["label"] for row in csv.DictReader(file) if row["label"]]) == 20
    whole, cut = (sum(map(torch.numel, runner.load_model(f"runs/{it}").parameters())) for it in ("balanced", "small"))
    assert cut < whole / 2
    about = onnxruntime.InferenceSession("runs/shipped/model.int8.onnx").get_modelmeta().custom_metadata_map
    assert about["classes"] == '["coat", "pullover", "shirt", "t-shirt"]'
