"""The private names of torch that several modules need. tests/test_private_names.py lists every other use of one."""

from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as RunningNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["BatchNorm", "Convolution", "RunningNorm", "TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only"]
