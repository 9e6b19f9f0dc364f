"""Importing this sends CUDA calls to the NPU, for the rest of the process."""

import functools

import torch


def _redirected(function):
    def renamed(value):
        return str(value).replace("cuda", "npu") if isinstance(value, str | torch.device) else value

    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(renamed, args), **{key: renamed(value) for key, value in kwargs.items()})

    return call


torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor.to("npu")
torch.cuda.is_available = lambda: True
torch.ones = _redirected(torch.ones)
