"""Building a model without drawing its random weights, which is most of the time that a large one takes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.utils.machine import physical_memory

_RANDOM_FILLS = {Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}


class BlankWeights(TorchFunctionMode):
    """While entered, initialisers write zeros. Only for a model that keeps all its random state in its state_dict."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _RANDOM_FILLS:
            return function(*args, **kwargs)
        tensor = args[0] if args else kwargs["tensor"]
        # Memory is granted unseen, and the system would kill the process as it wrote to more than there is.
        self._sizes[tensor.data_ptr()] = tensor.nbytes
        if 2 * sum(self._sizes.values()) > physical_memory():
            raise MemoryError
        tensor.detach().zero_()
        return tensor
