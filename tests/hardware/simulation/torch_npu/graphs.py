"""A graph with the limits of a real one.

Recording changes no tensor and refuses whatever would make the host wait. A replay runs no Python of the caller's: it
launches the same kernels on the same memory, with the numbers that they were first given.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .chip import chip


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class NPUGraph:
    def __init__(self):
        self._launches = []
        self._earlier = {}  # by address: a storage, and its bytes from before the recording

    def add(self, kernel, args, kwargs):
        """Runs the kernel too, to learn the shapes of its results. `undo` takes that back."""
        for tensor in _tensors((args, kwargs)):
            # An empty one is an out= argument, which the kernel may resize.
            if tensor.numel() and (storage := tensor.untyped_storage()).data_ptr() not in self._earlier:
                self._earlier[storage.data_ptr()] = storage, storage.clone()
        result = kernel(*args, **kwargs)
        for tensor in _tensors(result):
            if (storage := tensor.untyped_storage()).data_ptr() not in self._earlier:
                self._earlier[storage.data_ptr()] = storage, storage.clone().fill_(255)  # rubbish, until a replay
        self._launches.append((kernel, args, kwargs, _tensors(result)))
        return result

    def undo(self):
        for storage, earlier in self._earlier.values():
            storage.copy_(earlier)
        self._earlier = {}

    def replay(self):
        chip.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for kernel, args, kwargs, places in self._launches:
                for place, result in zip(places, _tensors(kernel(*args, **kwargs)), strict=True):
                    if place.data_ptr() != result.data_ptr():
                        place.copy_(result)


@contextmanager
def graph(npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"):
    chip.recording, generator = npu_graph, chip.generator.get_state()
    try:
        yield
    finally:
        chip.recording = None
        chip.generator.set_state(generator)
        npu_graph.undo()
