"""A stand-in for torch_npu. With this package's parent folder on PYTHONPATH, `device=npu` runs without a card.

It checks where tensors are and how the library is called, not Ascend's kernels. A device cannot be unregistered, so
import it only in a process of its own.
"""

from types import SimpleNamespace

import torch

from . import faults, kernels, npu, optim

__all__ = ["npu", "optim"]
__version__ = "simulated"
utils = SimpleNamespace(get_cann_version=lambda module="CANN": "")  # as the real one answers when CANN does not say

if torch._C._get_privateuse1_backend_name() != "npu":
    kernels.install(npu)
    faults.install()
