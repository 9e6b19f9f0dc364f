"""A stand-in for Ascend's Apex on the simulated NPU: levels O1 and O2, and NpuFusedSGD.

It follows the library's behaviour as of November 2023, traps included, and has the names that growth relies on. O1
casts only linear layers and convolutions.
"""

from . import amp, optimizers

__all__ = ["amp", "optimizers"]
