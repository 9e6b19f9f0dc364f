"""Growth and pruning. `sparse_model_width` and `sparse_model_depth` bring growth to a user's own loop."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.sparse.wrappers import growth_state, restore_growth, sparse_model_depth, sparse_model_width

__all__ = ["growth_state", "restore_growth", "sparse_model_depth", "sparse_model_width"]


def __getattr__(name: str) -> Any:
    # Lazy, because the config schema imports this package's options and must not load torch.
    if name in __all__:
        return getattr(importlib.import_module("runner.sparse.wrappers"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
