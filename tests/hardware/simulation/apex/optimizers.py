"""Apex's fused SGD. It works on the flat buffers that amp has made, and keeps its views of them until told not to."""

import torch
from torch_npu.optim import flatten


class NpuFusedSGD(torch.optim.Optimizer):
    is_npu_fused_optimizer = True

    def __init__(self, params, lr, momentum=0.0, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        if not hasattr(self, "_amp_stash"):
            raise RuntimeError("this optimizer works only after amp.initialize")
        stash, advances = self._amp_stash, True
        if not stash.params_grads_are_combined_by_group:
            self._amp_combined_init()
            self._members = [[each for each in group["params"] if each.grad is not None] for group in self.param_groups]
            self._views = [[(each.data, each.grad) for each in members] for members in self._members]
            stash.params_grads_are_combined_by_group = True
        if not stash.param_states_are_combined_by_group:
            self._velocities = []
            for group, members in zip(self.param_groups, self._members, strict=True):
                for each in members if group["momentum"] else ():
                    # One parameter without momentum keeps every buffer from advancing in this step.
                    advances &= "momentum_buffer" in self.state[each]
                    self.state[each].setdefault("momentum_buffer", each.grad.add(each, alpha=group["weight_decay"]))
                buffers = [self.state[each]["momentum_buffer"] for each in members if group["momentum"]]
                if buffers:
                    flatten(buffers)
                self._velocities.append([buffer.data for buffer in buffers] or [None] * len(members))
            stash.param_states_are_combined_by_group = True
        for group, views, velocities in zip(self.param_groups, self._views, self._velocities, strict=True):
            for (weight, gradient), velocity in zip(views, velocities, strict=True):
                change = gradient.add(weight, alpha=group["weight_decay"])
                if velocity is not None:
                    change = velocity.mul_(group["momentum"]).add_(change) if advances else velocity
                weight.add_(change, alpha=-group["lr"])
