"""Fused optimizers with the traps of the real ones: they flatten everything once, and never look again."""

import torch


def flatten(tensors):
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = part.view(tensor.shape)
    return flat


class _Flattening(torch.optim.Optimizer):
    is_fused_optimizer = True

    def __init__(self, params, defaults):
        super().__init__(params, defaults)
        self._runs = []  # for each group and dtype: the group, its parameters, flat weights and flat gradients
        self.is_params_grads_combined = self.is_states_combined = self.is_grads_masks_combined = False

    def _flatten_once(self):
        if self.is_params_grads_combined:
            return
        freed, self._runs = self._runs, []
        for group in self.param_groups:
            with_gradients = [parameter for parameter in group["params"] if parameter.grad is not None]
            if any(parameter.dtype == torch.bfloat16 for parameter in with_gradients):
                raise TypeError("fused optimizers take float32 or float16 parameters")
            for dtype in (torch.float32, torch.float16):
                if alike := [parameter for parameter in with_gradients if parameter.dtype == dtype]:
                    self._runs.append((group, alike, flatten(alike), flatten([each.grad for each in alike])))
        self.is_params_grads_combined = bool(self._runs)
        for *_, weights, gradients in freed:  # whatever still points into them reads freed memory
            weights.fill_(torch.nan)
            gradients.fill_(torch.nan)

    @torch.no_grad()
    def zero_grad(self, set_to_none=False):
        if set_to_none:
            raise ValueError("fused optimizers cannot set gradients to None")
        self._flatten_once()
        for *_, gradients in self._runs:
            gradients.zero_()

    @torch.no_grad()
    def step(self, closure=None):
        self._flatten_once()
        if not self.is_states_combined:
            self.is_states_combined = True
            self._flat_states = [self._flat_state(group, parameters) for group, parameters, *_ in self._runs]
        for (group, parameters, weights, gradients), state in zip(self._runs, self._flat_states, strict=True):
            self._update(group, parameters, weights, gradients.add(weights, alpha=group["weight_decay"]), state)


class NpuFusedSGD(_Flattening):
    def __init__(self, params, lr, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False):
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings})
        self._has_momentum = False

    def _flat_state(self, group, parameters):
        if not group["momentum"]:
            return None
        for parameter in parameters:
            # One flag serves every parameter, so the last one decides whether any buffer is advanced.
            self._has_momentum = "momentum_buffer" in self.state[parameter]
            first = parameter.grad.add(parameter, alpha=group["weight_decay"])
            self.state[parameter].setdefault("momentum_buffer", first)
        return flatten([self.state[parameter]["momentum_buffer"] for parameter in parameters])

    def _update(self, group, parameters, weights, gradients, velocity):
        if velocity is not None:
            if self._has_momentum:
                velocity.mul_(group["momentum"]).add_(gradients, alpha=1 - group["dampening"])
            gradients = gradients.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
        weights.add_(gradients, alpha=-group["lr"])

    def step(self, closure=None):
        super().step()
        self._has_momentum = True


class NpuFusedAdam(_Flattening):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _flat_state(self, group, parameters):
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        # The first parameter's count serves them all. A tensor there is shared, and so is counted twice.
        flat = {key: flatten([state[key] for state in states]) for key in ("exp_avg", "exp_avg_sq")}
        return {"step": states[0]["step"], **flat}

    def _update(self, group, parameters, weights, gradients, flat):
        for state in (*(self.state[parameter] for parameter in parameters), flat):
            state["step"] += 1
        (beta1, beta2), step = group["betas"], flat["step"]
        flat["exp_avg"].mul_(beta1).add_(gradients, alpha=1 - beta1)
        flat["exp_avg_sq"].mul_(beta2).addcmul_(gradients, gradients, value=1 - beta2)
        spread = (flat["exp_avg_sq"].sqrt() / (1 - beta2**step) ** 0.5).add_(group["eps"])
        weights.addcdiv_(flat["exp_avg"], spread, value=-group["lr"] / (1 - beta1**step))
