"""Importing this sends CUDA calls to the NPU, for the rest of the process."""

import torch

torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor.to("npu")
torch.cuda.is_available = lambda: True
