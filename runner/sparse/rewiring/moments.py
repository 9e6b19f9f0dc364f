"""The optimizer's state for weights that come and go.

A new weight has no momentum. But a second moment of zero is not a fresh start: Adam corrects its bias by the age of
the whole tensor, so the new weight would take steps of 3 to 6 times the learning rate. It gets an estimate instead.
"""

import torch
from torch import Tensor

from runner.sparse.stages import LiveWeights


class Moments:
    """For one rewiring."""

    def __init__(self, live: LiveWeights) -> None:
        self._moments = {name: live.moments(name) for name in live.parameters}
        # Optimizers name their state as they like. What they divide by is told by being nowhere negative.
        self._signed: set[tuple[int, int]] = set()
        for moments in self._moments.values():
            for index, moment in enumerate(moments):
                if (index, len(moments)) not in self._signed and (moment < 0).any():
                    self._signed.add((index, len(moments)))

    def move(self, name: str, before: Tensor, after: Tensor, gradient: Tensor) -> None:
        """From the mask `before` to the mask `after`. `gradient` is the dense one."""
        moments = self._moments[name]
        before, after = before.to(gradient.device), after.to(gradient.device)
        for index, moment in enumerate(moments):
            if (index, len(moments)) in self._signed:
                moment.masked_fill_(~(before & after), 0)
            else:
                moment.copy_(torch.where(before, moment.float(), _estimate(moment, before, gradient)))
                moment.masked_fill_(~after, 0)


def _estimate(moment: Tensor, active: Tensor, gradient: Tensor) -> Tensor:
    """The layer's mean, raised for a gradient above the layer's mean square. As a ratio, that holds under clipping."""
    squares = gradient.float().square()
    usual_moment, usual_square = ((values * active).sum() / active.sum() for values in (moment.float(), squares))
    steepness = (squares / usual_square).nan_to_num(nan=1, posinf=1).clamp(min=1)
    return (usual_moment * steepness).clamp(max=torch.finfo(moment.dtype).max)
