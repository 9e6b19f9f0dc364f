"""How a model's arithmetic is counted, so that all figures in FLOPs agree."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

PASSES_PER_STEP = 3  # the forward pass, and a backward pass of twice its cost


@contextmanager
def counting_flops() -> Iterator[FlopCounterMode]:
    """A multiply-add counts as two. The random generator is left as it was."""
    counter = FlopCounterMode(display=False)
    # The counter sees attention only in its plain form, and only with gradients on.
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        yield counter
