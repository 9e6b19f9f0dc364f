"""Which of a model's outputs is trained and scored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from runner.errors import UserError


def logits_of(output: Any) -> Tensor:
    """The one named `logits` or `out`, or else the first."""
    while not isinstance(output, Tensor):
        if dataclasses.is_dataclass(output):
            output = vars(output)
        if isinstance(output, Mapping) and output:
            output = output[next((key for key in ("logits", "out") if key in output), next(iter(output)))]
        elif isinstance(output, tuple | list) and output:
            output = getattr(output, "logits", output[0])
        else:
            raise UserError(f"The model returns {type(output).__name__}. Return the logits, alone or as `logits`.")
    return output
