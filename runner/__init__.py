"""Train networks more cheaply: grow them, prune them, in mixed precision, on any device."""

import sys
from typing import TYPE_CHECKING

from runner.moved import MovedModules

__version__ = "0.1.0"

sys.meta_path.insert(0, MovedModules())

if TYPE_CHECKING:
    from runner.loading import load_model as load_model
else:

    def __getattr__(name: str) -> object:
        """`load_model` needs torch, which the command line must not wait for before it refuses a wrong setting."""
        if name != "load_model":
            raise AttributeError(f"module 'runner' has no attribute {name!r}")
        from runner.loading import load_model

        return load_model
