"""Cuts a run's model with Torch-Pruning's group-norm pruner, and saves it as a file that the runner can train on."""

import argparse
from pathlib import Path

import torch
import torch_pruning

import runner
from benchmarks.convnets import IMAGE_SHAPE, forward_flops

_STEPS = 400


def cut(source: Path, share: float, multiple: int | None, target: Path) -> None:
    model, checkpoint = runner.load_model(source), torch.load(source, weights_only=True)
    image = torch.zeros(1, *IMAGE_SHAPE)
    budget = share * forward_flops(model)
    pruner = torch_pruning.pruner.GroupNormPruner(
        model,
        image,
        torch_pruning.importance.GroupMagnitudeImportance(p=2),
        global_pruning=True,
        pruning_ratio=1.0,
        iterative_steps=_STEPS,
        round_to=multiple,
        ignored_layers=[model.fc],
    )
    for _ in range(_STEPS):
        if forward_flops(model) <= budget:
            break
        pruner.step()
    weights = model.state_dict()
    shapes = {name: list(it.shape) for name, it in weights.items() if it.shape != checkpoint["state_dict"][name].shape}
    torch.save(checkpoint | {"state_dict": weights, "architecture": {"shapes": shapes, "pruned": True}}, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--share", type=float, required=True)
    parser.add_argument("--multiple", type=int)
    cut(**vars(parser.parse_args()))
