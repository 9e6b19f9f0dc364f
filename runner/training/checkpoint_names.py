"""The names of a run folder's checkpoints, for code that must not import torch."""

LATEST = "checkpoint.pth.tar"
BEST = "model_best.pth.tar"


def stage_file(index: int | str) -> str:
    return f"stage_{index}.pth.tar"
