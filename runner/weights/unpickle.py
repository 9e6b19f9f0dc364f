"""`torch.load` that runs no code from the file, yet reads the harmless extras in other tools' checkpoints."""

import argparse
import re
import types
import warnings
from importlib.resources.abc import Traversable
from typing import Any

import torch

from runner.errors import UserError


class _Ignored:
    """Stands in for a value that nothing here reads, so that its real class is never called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _rebuild_npu_tensor(storage: Any, offset: int, size: Any, stride: Any, *rest: object) -> torch.Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)


_CURE = "Save only the weights, with torch.save(model.state_dict(), ...)."
_IGNORED_NAMES = [
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
    "datetime.datetime",
    "torch.torch_version.TorchVersion",
]
_ALLOWED: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    (_rebuild_npu_tensor, "torch_npu.utils.storage._rebuild_npu_tensor"),
    *((_Ignored, name) for name in _IGNORED_NAMES),
]


def load_without_code(path: Traversable) -> Any:
    try:
        with (
            torch.serialization.safe_globals(_ALLOWED),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(f"{path} holds {needed[1]}, and loading that could run code. {_CURE}") from error
        raise UserError(
            f"{path} is empty, truncated or damaged, or is not a PyTorch or safetensors file. Copy it again, or run "
            f"`git lfs pull` if it is a Git LFS pointer. Is it a TorchScript program or a plain pickle? {_CURE}"
        ) from error
