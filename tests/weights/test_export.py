import json

import pytest
import safetensors.torch
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.errors import UserError
from runner.models.residual import ConvNet
from runner.weights import compact, onnx_file
from runner.weights.export import export_model
from runner.weights.options import ExportOptions
from runner.weights.read import WeightsFile, read_weights

SHAPE = (1, 16, 16)
needs_onnx = pytest.mark.skipif(not onnx_file.is_installed(), reason="needs the onnx extra")


def export(model, folder, formats=None, masks=None, shape=SHAPE, **about):
    source = WeightsFile(model.state_dict(), masks or {}, **about)
    return export_model(model, source, onnx_file.Signature(torch.zeros(3, *shape)), folder, ExportOptions(formats))


def prune_90_percent(model):
    masks = {}
    for name, weight in model.state_dict().items():
        if weight.ndim > 1:
            masks[name] = torch.arange(weight.numel()).view(weight.shape) % 10 == 0
            weight.masked_fill_(~masks[name], 0)
    return masks


def test_safetensors_loads_strictly_elsewhere_and_keeps_what_the_runner_needs(tmp_path):
    model = ConvNet(width=8, blocks=1).to(memory_format=torch.channels_last)
    about = {"architecture": {"a": [1, 2]}, "classes": ("é", "猫"), "image_size": 16, "config": {"seed": 0}}
    (path,) = export(model, tmp_path, ("safetensors",), **about)
    torch.testing.assert_close(safetensors.torch.load_file(path), model.state_dict(), rtol=0, atol=0)
    assert {key: getattr(read_weights(path), key) for key in about} == about


def test_the_compact_file_is_5_times_smaller_at_90_percent_and_loses_nothing(tmp_path):
    model = ConvNet()
    masks = prune_90_percent(model)
    model.head.weight.data[0, 0] = 0  # a survivor that is zero stays a survivor
    plain, small = export(model, tmp_path, ("safetensors", "compact"), masks)
    assert plain.stat().st_size > 5 * small.stat().st_size
    torch.testing.assert_close(read_weights(small).tensors, model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(read_weights(small).masks, masks)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(width=32), st.booleans()), min_size=1, max_size=20))
def test_packing_keeps_every_bit(entries):
    mask = torch.tensor([[alive for _, alive in entries]])
    weight = torch.tensor([[value if alive else 0.0 for value, alive in entries]])
    tensors, masks = compact.unpack(compact.pack({"w": weight}, {"w": mask}), {"w": weight.shape})
    assert torch.equal(tensors["w"].view(torch.int32), weight.view(torch.int32)) and torch.equal(masks["w"], mask)


@pytest.mark.parametrize("shapes", [{"w": [10**6, 10**6]}, {"w": [-2, -4]}, {"w": [3]}, {"w": "x"}, {"v": [8]}, 1])
def test_a_compact_file_whose_shapes_are_wrong_is_refused(tmp_path, shapes):
    packed = compact.pack({"w": torch.ones(8)}, {"w": torch.ones(8, dtype=torch.bool)})
    safetensors.torch.save_file(packed, tmp_path / "w", {"runner": json.dumps({"packed_shapes": shapes})})
    with pytest.raises(UserError, match="damaged"):
        read_weights(tmp_path / "w")


def test_without_the_extra_onnx_is_left_out_with_a_notice_or_refused_if_asked_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(onnx_file, "is_installed", lambda: False)
    model = ConvNet(width=8, blocks=1)
    with pytest.raises(UserError, match=r"runner\[onnx\]"):
        export(model, tmp_path, ("safetensors", "onnx"))
    with pytest.raises(UserError, match="for pruned models"):
        export(model, tmp_path, ("compact",))
    assert not list(tmp_path.iterdir())
    with caplog.at_level("INFO", logger="runner"):
        paths = export(model, tmp_path, masks=prune_90_percent(model))
    assert [path.name for path in paths] == ["model.safetensors", "model.compact.safetensors"]
    assert "Not writing ONNX" in caplog.text


def small_transformer():
    model = torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=10)
    nn.init.normal_(model.heads.head.weight)
    return model


def rms_norms():
    model = nn.Sequential(nn.RMSNorm((16, 16), eps=0.1), nn.Flatten(), nn.RMSNorm(768, elementwise_affine=False))
    nn.init.normal_(model[0].weight)
    return model


def uneven_pools():
    return nn.Sequential(nn.AdaptiveAvgPool2d((5, None)), nn.AdaptiveAvgPool2d(7), nn.Flatten())


@needs_onnx
@pytest.mark.parametrize("make", [lambda: ConvNet(3, width=8, blocks=1), small_transformer, rms_norms, uneven_pools])
def test_onnx_gives_the_models_logits_at_any_batch_size(tmp_path, make):
    import onnx
    import onnxruntime

    model = make()
    (path,) = export(model, tmp_path, ("onnx",), shape=(3, 16, 16), classes=tuple("abcdefghij"))
    assert [entry.version for entry in onnx.load(path).opset_import] == [14]
    session, images = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), torch.rand(5, 3, 16, 16)
    logits = session.run(["logits"], {"images": images.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), model.eval()(images), rtol=1e-4, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("abcdefghij")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@needs_onnx
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.flatten(1) * len(x), "batch of 3, .* logits differ .* fixed the batch of 2"),
        (lambda x: x.view(int(x.shape[0] * 4 / 4), -1), r"batch of 3, .* shape \[2, 384\], and the model \[3, 256\]"),
        (lambda x: x.view(int(x.shape[0]), 256), "batch of 3, .* fails in onnxruntime .* fixed the batch of 2"),
    ],
)
def test_an_onnx_file_that_computes_something_else_is_not_kept(tmp_path, function, words):
    with pytest.raises(UserError, match=words):
        export(Calling(function), tmp_path, ("onnx",))
    assert not list(tmp_path.iterdir())


@needs_onnx
def test_an_operator_that_onnx_lacks_is_named_in_one_line_and_spoils_no_other_file(tmp_path, capfd):
    with pytest.raises(UserError, match="aten::fft_fft"):
        export(Calling(lambda x: torch.fft.fft(x.flatten(1)).abs()), tmp_path, ("safetensors", "onnx"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "model.safetensors"]
    assert capfd.readouterr() == ("", "")
