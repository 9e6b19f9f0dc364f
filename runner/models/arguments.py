"""What a model's constructor is told about the data."""

from collections.abc import Sequence
from typing import Any


def data_arguments(input_shape: Sequence[int], num_classes: int) -> dict[str, Any]:
    """Data that is not images has no shape, and data that is not labelled has no classes."""
    offered: dict[str, Any] = {"num_classes": num_classes} if num_classes else {}
    if input_shape:
        offered |= {"in_channels": input_shape[0], "image_size": input_shape[1], "input_shape": tuple(input_shape)}
    return offered
