import argparse
import contextlib
import copy
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from runner.errors import UserError
from runner.weights.fit import load_weights
from runner.weights.read import read_torch_file, read_weights

WEIGHTS = {"submodule.weight": torch.arange(6.0).view(2, 3), "submodule.bias": torch.tensor([7.0, 8.0])}


def prefixed(prefix, tensors=WEIGHTS):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def saved(path, content, **options):
    torch.save(content, path, **options)
    return path


def net(classes=3, width=4):
    return nn.Sequential(nn.Sequential(nn.Conv2d(1, width, 1), nn.BatchNorm2d(width)), nn.Linear(width, classes))


FOREIGN = {
    "state dict": WEIGHTS,
    "half precision": {name: tensor.half() for name, tensor in WEIGHTS.items()},
    "compiled inside DDP": prefixed("module._orig_mod."),
    "ImageNet example": {"epoch": 3, "state_dict": prefixed("module."), "best_acc1": torch.tensor(1.0)},
    "torchvision": {"model": WEIGHTS, "args": argparse.Namespace(lr=0.1, data=Path("data"))},
    "timm": {"state_dict": WEIGHTS, "args": argparse.Namespace(), "metric": np.float64(1), "seen": np.arange(3)},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("source", FOREIGN)
def test_other_tools_files_give_plain_fp32_tensors(tmp_path, source, zipped):
    file = read_weights(saved(tmp_path / "w.pth", FOREIGN[source], _use_new_zipfile_serialization=zipped))
    torch.testing.assert_close(file.tensors, WEIGHTS)
    assert (file.masks, file.ema, file.architecture, file.classes, file.config) == ({}, None, {}, None, None)


def test_the_format_is_told_from_the_content_not_the_name(tmp_path):
    safetensors.torch.save_file(prefixed("module."), tmp_path / "model.bin")
    torch.testing.assert_close(read_weights(tmp_path / "model.bin").tensors, WEIGHTS)
    torch.testing.assert_close(read_weights(saved(tmp_path / "model.safetensors", WEIGHTS)).tensors, WEIGHTS)


def test_torchvisions_average_is_read(tmp_path):
    content = {"model": WEIGHTS, "model_ema": {"n_averaged": torch.tensor(4), **prefixed("module.")}}
    torch.testing.assert_close(read_weights(saved(tmp_path / "w.pth", content)).ema, WEIGHTS)


@pytest.mark.parametrize("tag", [b"cuda:1", b"npu:0"])
def test_a_file_saved_on_an_accelerator_loads_on_the_cpu(tmp_path, tag):
    with zipfile.ZipFile(saved(tmp_path / "cpu.pth", WEIGHTS)) as old, zipfile.ZipFile(tmp_path / "w.pth", "w") as new:
        assert b"X\3\0\0\0cpu" in old.read("cpu/data.pkl")
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\3\0\0\0cpu", b"X" + len(tag).to_bytes(4, "little") + tag))
    torch.testing.assert_close(read_weights(tmp_path / "w.pth").tensors, WEIGHTS)


def test_a_model_pruned_by_torch_keeps_its_mask_and_gets_plain_names(tmp_path):
    layer, mask = nn.Linear(2, 1), torch.tensor([[True, False]])
    prune.custom_from_mask(layer, "weight", mask)
    file = read_weights(saved(tmp_path / "w.pth", layer.state_dict()))
    torch.testing.assert_close(file.tensors, {"weight": layer.weight.detach(), "bias": layer.bias.detach()})
    torch.testing.assert_close(file.masks, {"weight": mask})


def test_a_run_folder_means_its_best_checkpoint_else_its_last(tmp_path):
    ours = {"format_version": 1, "state_dict": WEIGHTS, "classes": ["a", "b"], "architecture": {"width": 0.5}}
    saved(tmp_path / "checkpoint.pth.tar", {**ours, "image_size": 16})
    last = read_weights(tmp_path)
    assert (last.image_size, last.classes, last.architecture) == (16, ("a", "b"), {"width": 0.5})
    saved(tmp_path / "model_best.pth.tar", {**ours, "image_size": 32})
    assert read_weights(tmp_path).image_size == 32


def test_a_file_that_carries_code_is_refused_and_the_code_does_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    with pytest.raises(UserError, match=r"open.*could run code"):
        read_weights(saved(tmp_path / "w.pth", {"state_dict": WEIGHTS, "extra": Marker()}))
    assert not (tmp_path / "marker").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (Path.mkdir, "has no model_best.pth.tar"),
        (Path.touch, "is empty"),
        (lambda path: cut(saved(path, WEIGHTS)), "truncated"),
        (lambda path: (safetensors.torch.save_file(WEIGHTS, path), cut(path)), "truncated"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a PyTorch or safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_bytes(pickle.dumps({"weight": [1.0]}, 4)), "plain pickle"),
        (lambda path: saved(path, nn.Linear(1, 1)), "Save only the weights"),
        (lambda path: saved(path, {"epoch": 1}), "no model weights: it has the keys epoch"),
        (lambda path: saved(path, [1]), "no model weights"),
        (lambda path: saved(path, {"format_version": 99, "state_dict": WEIGHTS}), "format_version 99.*Upgrade"),
        (lambda path: saved(path, {"format_version": 1, "state_dict": WEIGHTS, "masks": {"x": 1}}), "mask of x"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, make, message):
    make(tmp_path / "bad")
    with pytest.raises(UserError, match=message) as caught:
        read_weights(tmp_path / "bad")
    assert str(tmp_path / "bad") in str(caught.value)


def test_safetensors_is_not_taken_for_a_checkpoint(tmp_path):
    safetensors.torch.save_file(WEIGHTS, tmp_path / "w")
    with pytest.raises(UserError, match="pass it as weights="):
        read_torch_file(tmp_path / "w")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.booleans(), st.integers(0, 400), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, is_torch, at, noise):
    path = tmp_path_factory.getbasetemp() / "damaged"
    content = saved(path, WEIGHTS).read_bytes() if is_torch else safetensors.torch.save(WEIGHTS)
    at %= len(content)
    path.write_bytes(content[:at] + noise + (content[at + len(noise) :] if noise else b""))
    with contextlib.suppress(UserError):
        assert all(isinstance(tensor, torch.Tensor) for tensor in read_weights(path).tensors.values())


def test_a_wrapper_around_part_of_the_model_and_a_missing_batch_counter_do_not_matter():
    source, model = net(), net()
    wrapped = nn.Sequential(nn.ModuleDict({"module": source[0]}), source[1]).state_dict()
    del wrapped["0.module.1.num_batches_tracked"]
    assert load_weights(model, wrapped, replace_head=False) == []
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_another_class_count_replaces_only_the_head_and_says_so(caplog):
    source, model = net(classes=1000), net(classes=2)
    fresh = copy.deepcopy(model[1].state_dict())
    with caplog.at_level("INFO", logger="runner"):
        assert load_weights(model, source.state_dict(), replace_head=True) == ["1.weight", "1.bias"]
    torch.testing.assert_close(model[0].state_dict(), source[0].state_dict())
    torch.testing.assert_close(model[1].state_dict(), fresh)
    assert "1000 classes and the dataset has 2: replacing the head" in caplog.text


@pytest.mark.parametrize(
    ("tensors", "replace_head", "message"),
    [
        (net(classes=5).state_dict(), False, "for 5 classes and the dataset has 3"),
        (net(width=8).state_dict(), True, r"is \[8\] in the file and \[4\] in the model"),
        ({**net().state_dict(), "extra": torch.ones(1)}, True, "the model has no extra"),
        (WEIGHTS, True, "lacks 0.0.weight, 0.0.bias and 6 more"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tensors, replace_head, message):
    with pytest.raises(UserError, match=message):
        load_weights(net(), tensors, replace_head=replace_head)


@pytest.mark.parametrize(
    ("body", "head", "extra", "notice"),
    [
        ("model.", "model.", {"criterion.weight": torch.ones(3)}, "Dropping the prefix model. from"),
        ("backbone.", "", {}, "Dropping the prefix backbone. from"),
        ("model.", "model.", {"model.AuxLogits.1.bias": torch.ones(1)}, "Leaving out model.AuxLogits.1.bias"),
        ("backbone.", "head.", {}, "Dropping the prefix backbone. and head. from"),
        ("", "", {"aux1.fc.weight": torch.ones(1), "AuxLogits.fc.bias": torch.ones(1)}, "Leaving out aux1.fc.weight"),
    ],
)
def test_this_models_weights_load_from_inside_another_tools(caplog, body, head, extra, notice):
    source, model = net(), net()
    theirs = {(head if name.startswith("1.") else body) + name: value for name, value in source.state_dict().items()}
    with caplog.at_level("INFO", logger="runner"):
        assert load_weights(model, theirs | extra, replace_head=False) == []
    torch.testing.assert_close(model.state_dict(), source.state_dict())
    assert notice in caplog.text


def test_weights_without_a_head_get_a_new_one_for_training_only(caplog):
    source, model = net(), net()
    fresh = copy.deepcopy(model[1].state_dict())
    headless = {name: value for name, value in source.state_dict().items() if name.startswith("0.")}
    with pytest.raises(UserError, match="have no head"):
        load_weights(model, headless, replace_head=False)
    with caplog.at_level("INFO", logger="runner"):
        assert load_weights(model, headless, replace_head=True) == ["1.weight", "1.bias"]
    torch.testing.assert_close((model[0].state_dict(), model[1].state_dict()), (source[0].state_dict(), fresh))
    assert "starting a new one (1.weight, 1.bias)" in caplog.text


def test_a_projection_head_is_not_taken_for_the_classifier():
    theirs = {("projector." if name[0] == "1" else "backbone.") + name: it for name, it in net().state_dict().items()}
    with pytest.raises(UserError, match="have no head"):
        load_weights(net(), theirs, replace_head=False)


def test_a_file_with_the_model_twice_or_only_part_of_it_is_refused():
    twice = {f"{copy}.{name}": value for copy in ("student", "teacher") for name, value in net().state_dict().items()}
    with pytest.raises(UserError, match="more than once, as under teacher"):
        load_weights(net(), twice, replace_head=True)
    with pytest.raises(UserError, match=r"lacks 0\.0\.weight"):
        load_weights(
            net(), {f"model.{name}": value for name, value in list(net().state_dict().items())[1:]}, replace_head=True
        )
