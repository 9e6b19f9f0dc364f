"""Published weights get their images as their own library prepares them."""

import json

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from runner.data.source import Feed
from runner.hardware.ranks import Ranks
from runner.models.published import published_preprocessing
from runner.run.build import build_data
from runner.tasks.classification import Classification
from runner.weights.read import WeightsFile
from tests.hardware.runs import completed
from tests.models.kit import TIMM, TORCHVISION, request
from tests.modes.photos import rows_of

UNUSUAL = {
    "convnext_tiny.in12k_ft_in1k_384": "squash",
    "vit_medium_patch16_gap_384.sw_in12k_ft_in1k": "squash",  # and then cropped
    "deepseek_vit_412m.deepseek_v4_flash_vision_exp": "border",
    "volo_d4_448.sail_in1k": "pad",
}
WITH_WEIGHTS = {"ghostnet_050": "ghostnet_100", "cs3darknet_s": "cs3darknet_m", "test_vit4": "test_vit"}
WITH_WEIGHTS |= {"coatnet_pico_rw_224": "coatnet_nano_rw_224", "gmixer_12_224": "gmixer_24_224"}
EVERY_FAMILY = [("timm", WITH_WEIGHTS.get(name, name)) for name in TIMM] + [
    ("torchvision", name) for name in TORCHVISION
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, size in {"high": (97, 61), "wide": (50, 333), "within": (610, 500)}.items():
        (root / name).mkdir()
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(root / name / "0.bmp")
    return root


def their_transform(library, name):
    if library == "torchvision":
        return torchvision.models.get_model_weights(name).DEFAULT.transforms()
    return timm.data.create_transform(**timm.data.resolve_data_config({}, timm.get_pretrained_cfg(name).to_dict()))


@pytest.mark.parametrize(
    ("library", "name"),
    [("timm", name) for name in UNUSUAL] + [pytest.param(*it, marks=pytest.mark.slow) for it in EVERY_FAMILY],
)
def test_the_pixels_are_the_librarys_own(photos, tmp_path, library, name):
    if library == "timm" and not timm.is_model(name):
        pytest.skip("this timm is older than the model")
    model = {"model": library, "model.name": name, "model.pretrained": True}
    config = request(tmp_path, {"mode": "eval", "dataset": "folder", "dataset.root": str(photos)} | model).config
    data = build_data(config, Classification(), Ranks.from_environment(), "score", WeightsFile({}))
    [batch] = data.eval_batches(Feed(3, torch.device("cpu")), "val", None)
    expected = torch.stack([their_transform(library, name)(Image.open(it)) for it in sorted(photos.glob("*/*"))])
    torch.testing.assert_close(batch.inputs, expected, atol=1e-5, rtol=0)
    assert config.dataset.crop_mode == UNUSUAL.get(name, config.dataset.crop_mode)


@pytest.mark.slow
def test_every_published_size_is_the_librarys_own():
    for name in timm.list_pretrained():
        ours, theirs = published_preprocessing("timm", name), their_transform("timm", name).transforms[0].size
        assert ours.resize_for(ours.size[0]) == np.ravel(theirs)[0], name


def test_published_weights_name_what_they_see_and_export_their_crop_mode(run_cli, photos, monkeypatch):
    name = "test_resnet.r160_in1k"
    weights, squashing = timm.create_model(name).state_dict(), timm.get_pretrained_cfg(name)
    weights["fc.weight"].zero_()
    weights["fc.bias"].zero_()[[217, 0]] = torch.tensor([2994.0, 998.0]).log()  # beside 998 logits of 0
    squashing.crop_mode = "squash"
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(weights))
    monkeypatch.setattr("timm.models.get_pretrained_cfg", lambda name: squashing)
    model = ("model=timm", f"model.name={name}", "model.pretrained=true", "device=cpu", "amp=O0", "workers=0")
    run = completed(run_cli("mode=predict", *model, f"inputs={photos / 'high' / '0.bmp'}"))
    assert "0.bmp: n02102040 English springer (60.0%), then n01440764 tench (20.0%)" in run.output
    assert [rows_of(run)[0][key] for key in ("label", "name", "name_2")] == ["n02102040", "English springer", "tench"]
    export = completed(run_cli("mode=export", *model, "export.formats=[safetensors]", "dataset.image_size=32"))
    about = json.loads((export.folder / "model.json").read_text())
    assert (about["crop_mode"], about["image_size"], about["pixels"]) == ("squash", 32, "seen")
