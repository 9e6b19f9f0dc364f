"""Tells whether Python code has changed anything, by pickling what it can reach. Nothing is ever unpickled."""

import gc
import hashlib
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_FEW_VALUES = 8192  # a random generator's state is among the tensors that have no more
_CACHES = ("__slotnames__", "_abc_impl")  # which Python itself keeps in a class


class PythonState(pickle.Pickler):
    """Covers attributes and closures, and in a user's own files also the attributes of classes and global variables.

    Of a tensor on a device it covers the address, and not the values.
    """

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []  # those on a device
        digest = hashlib.blake2b()
        super().__init__(SimpleNamespace(write=digest.update))
        self.dump(root)
        self.digest = digest.digest()

    def reducer_override(self, value: Any) -> Any:
        # Everything is passed off as a list that has a state, which pickle lets refer back to it.
        return NotImplemented if value is list else (list, (), self._contents(value))

    def _contents(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                self.tensors.append(value)
            return _place_or_values(value), vars(value), value._backward_hooks, value._post_accumulate_grad_hooks
        if isinstance(value, nn.Module):  # its many empty tables of hooks would take most of the time
            attributes = vars(value).items()
            return type(value), {name: it for name, it in attributes if type(it) is not OrderedDict or it}
        if isinstance(value, ModuleType):
            return id(value)
        if isinstance(value, type):
            if not _is_own(value.__module__):
                return id(value)
            return value.__bases__, {name: it for name, it in vars(value).items() if name not in _CACHES}
        if isinstance(value, FunctionType):
            return value.__closure__, value.__defaults__, vars(value), _globals_of(value)
        try:
            parts = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:  # such as a generator or a lock
            return gc.get_referents(value)
        return parts if isinstance(parts, str) else (parts[:3], [list(items or ()) for items in parts[3:5]])


def _place_or_values(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:
        return id(tensor)
    if tensor.is_cpu:
        return tensor.tolist() if tensor.numel() <= _FEW_VALUES else (tensor.data_ptr(), tensor._version)
    return tensor.data_ptr(), tuple(tensor.shape), tensor.requires_grad


def _is_own(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in ("runner", "torch") or package in sys.stdlib_module_names:
        return False
    return "-packages" not in (getattr(sys.modules.get(package), "__file__", None) or "")


def _globals_of(function: FunctionType) -> list[Any]:
    """Those that it names, in its own file and in the user's modules that it names."""
    if not _is_own(function.__globals__.get("__name__")):
        return []
    names, spaces, found = list(_names_in(function.__code__)), [function.__globals__, sys.modules], []
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            found.append(value)
            if (
                isinstance(value, ModuleType)
                and _is_own(value.__name__)
                and all(it is not vars(value) for it in spaces)
            ):
                spaces.append(vars(value))
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
