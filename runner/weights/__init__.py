"""Weights files: reading them, fitting them to a model, and export.

The names of a run's checkpoints are here, for the code that must not import torch.
"""

LATEST = "checkpoint.pth.tar"
BEST = "model_best.pth.tar"


def stage_file(index: int | str) -> str:
    return f"stage_{index}.pth.tar"
