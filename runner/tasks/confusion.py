"""Which class was taken for which: rows of (true class, predicted class, count), each pair once.

A full matrix would take gigabytes at ImageNet-21k's size, and few of its cells are ever filled.
"""

import torch
from torch import Tensor


def count_pairs(pairs: Tensor) -> Tensor:
    """From each sample's true and predicted class."""
    classes = int(pairs.max()) + 1
    cells, counts = (pairs[:, 0] * classes + pairs[:, 1]).unique(return_counts=True)
    return torch.stack([cells // classes, cells % classes, counts], dim=1)


def class_averages(confusion: Tensor) -> dict[str, float]:
    """In percent. Recall is averaged over the classes with samples, and F1 over those predicted as well."""
    true, predicted, counts = confusion.unbind(1)
    classes, counts = int(confusion[:, :2].max()) + 1, counts.double()
    samples, guesses = true.bincount(counts, classes), predicted.bincount(counts, classes)
    hits = true.bincount(counts * (true == predicted), classes)
    return {
        "balanced_acc1": 100 * float((hits / samples).nanmean()),
        "f1": 100 * float((2 * hits / (samples + guesses)).nanmean()),
    }
