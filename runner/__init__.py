"""Train networks more cheaply: grow them, prune them, in mixed precision, on any device."""

from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from runner.run.models import load_model as load_model
else:

    def __getattr__(name: str) -> object:
        """`load_model` needs torch, which the command line must not wait for before it refuses a wrong setting."""
        if name != "load_model":
            raise AttributeError(f"module 'runner' has no attribute {name!r}")
        from runner.run.models import load_model

        return load_model
