"""The live objects of a stage: the model on its device, masters, optimizer, scaler, DDP and compiled code.

An engine is built anew from saved state at the start, at each stage change and on resume, so none of them can
hold a stale tensor.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.errors import UserError
from runner.hardware.base import Device
from runner.hardware.capture import Capture
from runner.hardware.cpu_convolutions import guard_strided_1x1, use_matrix_products
from runner.hardware.precision import MasterWeights, Precision
from runner.hardware.ranks import Ranks
from runner.hardware.scaling import DynamicScaler, StaticScaler
from runner.hardware.sync_batchnorm import synchronize_batchnorm
from runner.optim.optimizers import NamedOptimizer, NamedState, OptimizerFactory, group_parameters, portable
from runner.optim.options import OptimizerOptions
from runner.utils.model_calls import ModelInputs, call, each_tensor, logits_of
from runner.utils.torch_private import RunningNorm, tree_map_only

_NOT_SKIPPED = torch.tensor(False)


class Engine:
    """Takes over `model`, an fp32 CPU module. Without `make_optimizer` it only evaluates.

    `still_norms` names the layers that stay in evaluation mode. Every rank must build it, and enter `evaluating`, at
    the same point.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        device: Device,
        precision: Precision,
        ranks: Ranks,
        select_outputs: Callable[[Any], Any] = logits_of,
        make_optimizer: OptimizerFactory | None = None,
        grouping: OptimizerOptions | None = None,
        optimizer_state: NamedState | None = None,
        group_state: NamedState | None = None,
        scaler_state: dict[str, Any] | None = None,
        clip_norm: float | None = None,
        sync_batchnorm: bool = False,
        compile: bool | str = False,
        may_leave_unused: bool = True,
        still_norms: Sequence[str] = (),
        capture: Capture | None = None,
    ) -> None:
        self.capture = capture or Capture()
        self.device, self.ranks, self._clip_norm = device, ranks, clip_norm
        self._is_last_micro_batch = True
        self._is_compiled = bool(compile) and make_optimizer is not None
        self.channels_last = device.wants_channels_last(model)
        if sync_batchnorm and ranks.world_size > 1:
            model = synchronize_batchnorm(model, device.torch_device, precision)
        self._model = _place(model, device.torch_device, self.channels_last)
        if device.torch_device.type == "cpu":
            guard_strided_1x1(model)
        if self.channels_last and device.kind == "cpu" and not compile:
            use_matrix_products(model)
        ranks.copy_from_main([*model.parameters(), *model.buffers()])
        self._masters = MasterWeights(model, precision)
        self.parameters = {
            name: cast(nn.Parameter, self._masters.master_of(own)) for name, own in model.named_parameters()
        }

        self._scaler: StaticScaler | DynamicScaler
        if precision.loss_scale == "dynamic":
            self._scaler = DynamicScaler(device, ranks, scaler_state or {})
        else:
            self._scaler = StaticScaler(precision.loss_scale, scaler_state or {})

        self._forward = _Forward(model, device.torch_device, precision, self.channels_last, select_outputs)
        self._still_norms = [model.get_submodule(name) for name in still_norms]
        self._training_forward: Callable[[ModelInputs], Any] = self._forward
        self._parallel: DistributedDataParallel | None = None
        if make_optimizer is not None:
            groups = group_parameters(model, grouping or OptimizerOptions())
            self._optimizer = NamedOptimizer(
                make_optimizer, self.parameters, groups, optimizer_state or {}, group_state or {}, device, self.capture
            )
            if ranks.world_size > 1:
                self._training_forward = self._parallel = self._on_all_ranks(device, may_leave_unused)
            if compile:
                # An epoch's short last batch would otherwise make every later step use slower, general kernels.
                mode = None if compile is True else compile
                self._training_forward = torch.compile(self._training_forward, dynamic=False, mode=mode)
        self.state_tensors = self._state_tensors()

    def train(self, mode: bool = True) -> None:
        self.capture.doubt()
        self._forward.train(mode)
        for norm in self._still_norms:
            norm.training = False  # and not its children, such as a dropout

    def forward(self, inputs: ModelInputs) -> Any:
        return self._training_forward(inputs)

    def replayed(self, passes: Callable[[Any], Any], batch: Any, task: Any) -> Any:
        """`passes(batch)`, which calls `forward`, the task and `backward`; or a replay of it, once it is recorded."""
        reads = self._forward, self._masters, task
        result = self.capture.run("the forward and backward passes", passes, batch, reads)
        return tree_map_only(Tensor, torch.clone, result) if self.capture.is_on else result

    def micro_batch(self, last: bool) -> contextlib.AbstractContextManager[None]:
        """Wraps a forward and backward pass. Ranks exchange gradients only in a step's last one."""
        self._is_last_micro_batch = last
        return contextlib.nullcontext() if last or self._parallel is None else self._parallel.no_sync()

    def backward(self, loss: Tensor) -> None:
        """After a step's last micro-batch, `parameters` hold its gradients, still scaled."""
        self._scaler.scaled(loss).backward()
        if self._is_last_micro_batch:
            self._masters.move_gradients()

    def step(self, lr_factor: float, with_gradients: Callable[[Tensor], None] | None = None) -> None:
        """`with_gradients` is called once they are unscaled, with whether the step will be skipped."""
        overflowed = self._scaler.unscale(self._optimizer.trained)
        if with_gradients is not None:
            with torch.no_grad():
                with_gradients(_NOT_SKIPPED if overflowed is None else overflowed > 0)
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self._optimizer.trained, self._clip_norm)
        self._optimizer.step(lr_factor, overflowed)

    def publish(self) -> None:
        """Copies the master weights into the half-precision model."""
        self._masters.copy_to_model()

    @contextlib.contextmanager
    def evaluating(self, weights: Mapping[str, Tensor] | None = None) -> Iterator[Callable[[ModelInputs], Any]]:
        """Yields inputs -> outputs, for `weights` if given. Every rank scores rank 0's model, the one that is saved."""
        own = self._model.state_dict()
        was_training = self._model.training
        with torch.no_grad():
            set_aside = {name: tensor.clone() for name, tensor in own.items()} if weights is not None else None
            try:
                if weights is not None:
                    _copy_into(own, weights)
                self.ranks.copy_from_main(list(self._model.buffers()))
                self._forward.eval()
                yield self._forward
            finally:
                self.train(was_training)
                if set_aside is not None:
                    _copy_into(own, set_aside)

    @property
    def base_lr(self) -> float:
        return self._optimizer.base_lr

    @property
    def loss_scale(self) -> float:
        return self._scaler.state()["scale"]

    @property
    def skipped_steps(self) -> int:
        return self._scaler.state()["skipped_steps"]

    def weights(self) -> dict[str, Tensor]:
        return {name: portable(tensor) for name, tensor in self._state_tensors().items()}

    def optimizer_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def moments(self, name: str) -> list[Tensor]:
        return self._optimizer.moments(name)

    def scaler_state(self) -> dict[str, Any]:
        return self._scaler.state()

    def close(self) -> None:
        """Frees the device's memory for the next stage. Read the weights first."""
        if vars(self).get("_is_compiled"):
            torch.compiler.reset()  # or each stage would count against the limit on recompilations
        if "capture" in vars(self):
            self.capture.close()
        vars(self).clear()

    def _on_all_ranks(self, device: Device, may_leave_unused: bool) -> DistributedDataParallel:
        # Without the search for unused parameters, DDP reorders its buckets after the first step. A resumed run
        # would then add the gradients of three or more ranks in another order, which rounds differently.
        must_repeat = self.ranks.world_size > 2 and (device.torch_device.type == "cpu" or device.options.deterministic)
        parallel = DistributedDataParallel(
            self._forward,
            find_unused_parameters=may_leave_unused or must_repeat,
            gradient_as_bucket_view=not self._optimizer.owns_gradients,
        )
        # A norm's statistics play no part in training, and `evaluating` shares them.
        others = (module for module in self._model.modules() if not isinstance(module, RunningNorm))
        parallel.broadcast_buffers = any(list(module.buffers(recurse=False)) for module in others)
        return parallel

    def _state_tensors(self) -> dict[str, Tensor]:
        own = self._model.state_dict(keep_vars=True)
        return {name: self._masters.master_of(tensor).detach() for name, tensor in own.items()}


class _Forward(nn.Module):
    """fp32 in and fp32 out, at any level. DDP wraps this, so it sees only the outputs that are used."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        precision: Precision,
        channels_last: bool,
        select: Callable[[Any], Any],
    ) -> None:
        super().__init__()
        self.model = model
        self._device, self._select = device, select
        self._input_dtype = precision.dtype if precision.casts_model else torch.float32
        self._autocast_dtype = precision.dtype if precision.autocasts else None
        self._layout = torch.channels_last if channels_last else torch.contiguous_format

    def forward(self, inputs: ModelInputs) -> Any:
        inputs = each_tensor(self._placed, inputs)
        try:
            if self._autocast_dtype is None:
                output = call(self.model, inputs)
            else:
                with torch.autocast(self._device.type, self._autocast_dtype):
                    output = call(self.model, inputs)
        except RuntimeError as error:
            if self._layout == torch.channels_last and "view size is not compatible" in str(error):
                raise UserError(
                    "The model calls .view() on a channels_last tensor. "
                    "Change that call to .reshape(), or set device.channels_last=false."
                ) from error
            raise
        return tree_map_only(Tensor, lambda it: it.float() if it.is_floating_point() else it, self._select(output))

    def _placed(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._device, self._input_dtype if tensor.is_floating_point() else None)
        return tensor.contiguous(memory_format=self._layout) if tensor.ndim == 4 else tensor


def _place(model: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    model.zero_grad()
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    model.to(device)
    for first, *others in names.values():  # on some back ends, moving a tied parameter makes two of it
        for name in others:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, model.get_parameter(first))
    for parameter in model.parameters():
        # The layout must not depend on where the weights came from, or a resumed run would use other kernels.
        layout = torch.channels_last if channels_last and parameter.dim() == 4 else torch.contiguous_format
        parameter.data = torch.empty_like(parameter, memory_format=layout).copy_(parameter.data)
    return model


def _copy_into(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
