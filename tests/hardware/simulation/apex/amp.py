"""`amp.initialize` and `amp.scale_loss`. The optimizer's parameters are listed once, on first use."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch_npu.optim import flatten

_scaler, _amp_state = SimpleNamespace(), SimpleNamespace()


def initialize(model, optimizer, opt_level="O1", loss_scale="dynamic", combine_grad=False):
    _scaler.is_dynamic = loss_scale == "dynamic"
    _scaler.scale = 2.0**16 if _scaler.is_dynamic else loss_scale
    forward = model.forward
    if opt_level == "O2":
        for module in model.modules():
            if not isinstance(module, nn.modules.batchnorm._BatchNorm):
                module._apply(lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, recurse=False)
        model.forward = lambda *args: forward(*tree_map_only(torch.Tensor, torch.Tensor.half, args)).float()
        model.register_state_dict_post_hook(_save_as_float32)
    else:
        _amp_state.handle = _Casts()
    _Patch(optimizer, has_masters=opt_level == "O2", combine_grad=combine_grad)
    if optimizer._amp_patch.flattens:
        nn.Module.zero_grad = _zero_in_place  # for every model in the process
    return model, optimizer


@contextmanager
def scale_loss(loss, optimizer, delay_unscale=False):
    stash, patch = optimizer._amp_stash, optimizer._amp_patch
    if not stash.params_have_scaled_gradients:
        patch.before_backward()
    yield loss.float() * _scaler.scale
    stash.params_have_scaled_gradients = delay_unscale
    if not delay_unscale and not patch.after_backward(_scaler.scale) and _scaler.is_dynamic:
        _scaler.scale /= 2
        patch.skips = True
    if hasattr(_amp_state, "handle"):
        _amp_state.handle.cache.clear()


@contextmanager
def disable_casts():
    _amp_state.handle.is_on = False
    yield
    _amp_state.handle.is_on = True


def master_params(optimizer):
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _save_as_float32(module, state_dict, prefix, metadata):
    state_dict.update({name: tensor.float() for name, tensor in state_dict.items() if tensor.dtype == torch.float16})


def _zero_in_place(model, set_to_none=False):
    assert not set_to_none, "flat gradients cannot be set to None"
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.zero_()


class _Casts:
    """Replaces torch's functions, for every model in the process."""

    def __init__(self):
        self.is_on, self.cache = True, {}
        self._originals = {name: getattr(nn.functional, name) for name in ("linear", "conv2d")}
        for name, function in self._originals.items():
            setattr(nn.functional, name, lambda *args, function=function: function(*map(self._half, args)))

    def is_active(self):
        return self.is_on

    def _deactivate(self):
        vars(nn.functional).update(self._originals)

    def _half(self, value):
        if not self.is_on or not isinstance(value, torch.Tensor):
            return value
        cached = self.cache.get(value)
        if cached is not None and cached.requires_grad and cached.grad_fn is None:  # as a CPU parameter is
            raise AttributeError("the cached cast has no autograd parent")
        if cached is None or (torch.is_grad_enabled() and cached.requires_grad != value.requires_grad):
            cached = value.half() if value.device.type == "npu" else value
        if isinstance(value, nn.Parameter):
            self.cache[value] = cached
        return cached


class _Patch:
    def __init__(self, optimizer, has_masters, combine_grad):
        self._optimizer, self._has_masters, self._step = optimizer, has_masters, optimizer.step
        optimizer.is_npu_fused_optimizer = getattr(optimizer, "is_npu_fused_optimizer", False)
        self.flattens, self.skips = combine_grad or optimizer.is_npu_fused_optimizer, False
        self._stash = SimpleNamespace(lazy_init_called=False, params_have_scaled_gradients=False)
        self._buffers, self._was_zeroed = [], True
        self._forget_buffers()
        vars(optimizer).update(_amp_stash=self._stash, _amp_patch=self, step=self.step, zero_grad=self.zero_grad)
        vars(optimizer).update(_amp_lazy_init=self._list, _amp_combined_init=self._flatten)
        optimizer._reset_all_combine_flags = self._forget_buffers
        optimizer.register_load_state_dict_post_hook(
            lambda _: setattr(self._stash, "param_states_are_combined_by_group", False)
        )

    def zero_grad(self):
        self._list()
        self._was_zeroed = True
        for gradient in self._gradients():
            gradient.zero_()

    def before_backward(self):
        """What has accumulated is unscaled already, so it is set aside."""
        self._list()
        is_flat = self._stash.already_combined
        self._earlier = {each: each.grad.clone() for each in self._singles if each.grad is not None}
        if is_flat and self._was_zeroed:
            self._earlier = {}
        for parameter in (*self._masters, *self._singles):
            if not is_flat:
                parameter.grad = None
            elif not self._was_zeroed:
                parameter.grad.zero_()

    @torch.no_grad()
    def after_backward(self, scale):
        """Returns whether the gradients are finite."""
        self._flatten()
        scaled = [each.grad for each in (*self._masters, *self._singles) if each.grad is not None]
        is_finite = bool(torch.cat([gradient.flatten().float() for gradient in scaled]).isfinite().all())
        for half, master in self._masters.items():
            if half.grad is not None:
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
                master.grad.add_(half.grad.float() / scale)
        for single in self._singles:
            if single.grad is not None:
                single.grad.div_(scale).add_(self._earlier.get(single, 0))
        self._was_zeroed = False
        return is_finite

    @torch.no_grad()
    def step(self):
        if not self.skips:
            self._step()
            for half, master in self._masters.items():
                half.copy_(master)
        self.skips = False
        for master in self._masters.values():
            master.grad = master.grad.zero_() if self.flattens else None

    def _gradients(self):
        if self._stash.already_combined:
            return self._flat_gradients
        return [
            each.grad for each in (*self._masters, *self._masters.values(), *self._singles) if each.grad is not None
        ]

    def _list(self):
        optimizer, stash = self._optimizer, self._stash
        if stash.lazy_init_called:
            return
        self._masters, self._singles = {}, []
        for group in optimizer.param_groups:
            for place, parameter in enumerate(group["params"]):
                if parameter.requires_grad and parameter.dtype == torch.float16 and self._has_masters:
                    master = group["params"][place] = parameter.detach().float().requires_grad_()
                    self._masters[parameter] = master
                    if parameter in optimizer.state:
                        optimizer.state[master] = optimizer.state.pop(parameter)
                elif parameter.requires_grad:
                    self._singles.append(parameter)
                    parameter.grad = None if self._has_masters else parameter.grad
        if self._has_masters:
            stash.fp16_groups, stash.fp32_from_fp16_groups = [list(self._masters)], [list(self._masters.values())]
            optimizer.load_state_dict(optimizer.state_dict())  # casts the state, and replaces the groups' dicts
        stash.lazy_init_called = True

    @torch.no_grad()
    def _flatten(self):
        """A parameter that has no gradient now is left out for good."""
        if self._stash.already_combined or not self.flattens:
            return
        self._masters = {half: master for half, master in self._masters.items() if half.grad is not None}
        self._singles = [each for each in self._singles if each.grad is not None]
        for master in self._masters.values():
            master.grad = torch.zeros_like(master)
        kinds = [kind for kind in (list(self._masters), list(self._masters.values()), self._singles) if kind]
        self._flat_gradients = [flatten([each.grad for each in kind]) for kind in kinds]
        trained = kinds[bool(self._masters) :] if self._optimizer.is_npu_fused_optimizer else []
        freed, self._buffers = self._buffers, [*self._flat_gradients, *map(flatten, trained)]
        for buffer in freed:  # whatever still points into one reads freed memory
            buffer.fill_(torch.nan)
        self._stash.already_combined = True

    def _forget_buffers(self):
        flags = ("already_combined", "params_grads_are_combined_by_group", "param_states_are_combined_by_group")
        vars(self._stash).update(dict.fromkeys(flags, False))
