"""How a model is called: with one tensor, or a dictionary of them as keyword arguments. And which output counts."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from runner.errors import UserError

ModelInputs = Tensor | dict[str, Tensor]


def as_arguments(inputs: ModelInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})


def call(model: Callable[..., Any], inputs: ModelInputs) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def each_tensor(function: Callable[[Tensor], Any], inputs: ModelInputs) -> Any:
    return {name: function(tensor) for name, tensor in inputs.items()} if isinstance(inputs, dict) else function(inputs)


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
