"""Cuts a run's model with Torch-Pruning until it is as fast as an ONNX file, and saves it for the runner to train on.

It tries each multiple for the widths, and takes the one that keeps the most FLOPs at that speed.
"""

import argparse
import copy
import itertools
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

import runner
from benchmarks.time_onnx import latencies

_MULTIPLES, _HALVINGS = (8, 16, 32), 6
_BATCH, _BATCHES = 32, 16  # as many images as the runner scores on
_SLACK = 1.02  # it may be this much slower, so that a coarse search never counts against it


def take_gradients(model: nn.Module, photos: Path, data: dict[str, Any]) -> None:
    side, normalise = data["input_shape"][1], transforms.Normalize(data["mean"], data["std"])
    prepare = transforms.Compose([transforms.RandomResizedCrop(side, (0.5, 1)), transforms.ToTensor(), normalise])
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(ImageFolder(photos, prepare), _BATCH, shuffle=True)
    for images, labels in itertools.islice(loader, _BATCHES):
        nn.functional.cross_entropy(model(images), labels).backward()


def cut(whole: nn.Module, image: Tensor, ratio: float, multiple: int) -> nn.Module:
    model = copy.deepcopy(whole)
    for own, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        own.grad = theirs.grad.clone()
    settings = {"global_pruning": True, "isomorphic": True, "pruning_ratio": ratio, "round_to": multiple}
    importance = torch_pruning.importance.GroupTaylorImportance()
    torch_pruning.pruner.BasePruner(model, image, importance, ignored_layers=[model.fc], **settings).step()
    return model


def mildest(model: nn.Module, image: Tensor, multiple: int, like: Path) -> nn.Module:
    slow, fast = 0.0, 0.8
    with TemporaryDirectory() as folder:
        for _ in range(_HALVINGS):
            ratio, path = (slow + fast) / 2, f"{folder}/cut.onnx"
            torch.onnx.export(cut(model, image, ratio, multiple), (image,), path, dynamo=False)
            own, wanted = latencies([path, str(like)])
            slow, fast = (slow, ratio) if own <= _SLACK * wanted else (ratio, fast)
    return cut(model, image, fast, multiple)


def main(run: Path, photos: Path, like: Path, target: Path) -> None:
    source = run / "checkpoint.pth.tar"
    model, checkpoint = runner.load_model(source), torch.load(source, weights_only=True)
    image = torch.zeros(1, *checkpoint["data"]["input_shape"])
    take_gradients(model, photos, checkpoint["data"])
    cuts = {multiple: mildest(model, image, multiple, like) for multiple in _MULTIPLES}
    products = {multiple: torch_pruning.utils.count_ops_and_params(it, image)[0] for multiple, it in cuts.items()}
    best = max(products, key=products.__getitem__)
    print(f"Torch-Pruning's best multiple is {best}. Multiply-adds by multiple: {products}")
    weights = cuts[best].state_dict()
    shapes = {name: list(it.shape) for name, it in weights.items() if it.shape != checkpoint["state_dict"][name].shape}
    torch.save(checkpoint | {"state_dict": weights, "architecture": {"shapes": shapes, "pruned": True}}, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "photos", "like", "target"):
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
