"""`torch.load` that runs no code from the file, yet reads the harmless extras in other tools' checkpoints."""

import argparse
import re
import types
import warnings
from pathlib import Path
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


def load_without_code(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_ALLOWED), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(_explain(path, str(error))) from error


def _explain(path: Path, error: str) -> str:
    needed = re.search(r"GLOBAL (\S+)", error)
    if needed or "TorchScript" in error:
        return (
            f"{path} holds {needed[1] if needed else 'a TorchScript program'}, and loading that could run code. "
            "Save only the weights, with torch.save(model.state_dict(), ...)."
        )
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return f"{path} is empty: it was truncated while being written or copied."
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`."
    if start.startswith((b"\x80\x04", b"\x80\x05")):
        return f"{path} is a pickle that cannot be read safely. Save it with torch.save's default protocol."
    if start.startswith((b"PK", b"\x80")):
        return f"{path} is truncated or damaged. Copy it again, or use another checkpoint."
    return f"{path} is damaged, or is not a PyTorch or safetensors file."
