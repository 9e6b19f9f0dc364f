"""`capture`: records the kernels that a function launches on a card, and replays them in place of calling it.

A replay runs no Python, so every number in it is frozen. A function is therefore replayed only once it has been seen
to change nothing but the values of tensors on the card, and its replays have agreed with it.
"""

import logging
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from runner.errors import UserError, first_line
from runner.hardware.base import Device
from runner.hardware.devices import Card
from runner.hardware.python_state import PythonState
from runner.utils.torch_private import TorchDispatchMode, tree_leaves, tree_map_only

log = logging.getLogger(__name__)
_T = TypeVar("_T")

_COMPARISONS = 2  # the second shows that a replay takes new inputs
_MOST_TRIALS = 40  # a dynamic loss scale has stopped overflowing by then
_TOLERANCE = 0.02  # a card's kernels need not repeat, least of all in bfloat16


class Capture:
    """The recordings of one stage. By default it records nothing."""

    def __init__(
        self,
        setting: bool | Literal["auto"] = False,
        device: Device | None = None,
        obstacle: str | None = None,
        *,
        has_user_code: bool = False,
    ) -> None:
        """A user's code between steps may change the model, or keep a gradient that a replay would overwrite."""
        self._is_required, self._has_user_code = setting is True, has_user_code
        self._card = device if isinstance(device, Card) and device.can_replay else None
        self._recordings: dict[str, _Recording] = {}
        self._has_warned = False
        if not (device and (device.has_replayed if setting == "auto" else setting)):
            self._card = None
        elif obstacle or not self._card:
            self._give_up(obstacle or "only a CUDA GPU or an NPU from the 910B on replays steps")

    def run(self, name: str, function: Callable[[Any], _T], inputs: Any, reads: Any) -> _T:
        """`function(inputs)`, which may also read, and change in place, the tensors that `reads` leads to.

        The next call may overwrite the result.
        """
        if self._card is None:
            return function(inputs)
        recording = self._recordings.get(name)
        if recording and (self._has_user_code or recording.is_in_doubt) and recording.is_outdated(reads):
            if not self._has_warned:
                log.warning("The model or the task has changed between two steps. Each change means a new recording.")
            self._recordings, recording, self._has_warned = {}, None, True
        if recording is None:
            self._recordings[name] = _Recording(self._card, inputs, self._has_user_code)
            with self._card.aside():  # this call chooses kernels, and makes whatever is made on first use
                return function(inputs)
        if recording.is_trusted:
            recording.is_in_doubt = not recording.take(inputs)  # other shapes may make the model replace a cache
            return function(inputs) if recording.is_in_doubt else recording.replay()
        with self._card.aside():
            result, problem = recording.trial(function, inputs, reads)
        if problem:
            self._give_up(problem)
        elif recording.is_trusted:
            log.info("Replaying %s, within %.1g of the ordinary results", name, max(recording.errors))
        return result

    @property
    def is_on(self) -> bool:
        return self._card is not None

    @property
    def error(self) -> float | None:
        """How far the first replays were from the ordinary results. None until all are trusted."""
        recordings = self._recordings.values()
        is_trusted = recordings and all(it.is_trusted for it in recordings)
        return max(error for it in recordings for error in it.errors) if is_trusted else None

    @property
    def warmup_steps(self) -> int:
        """Those before steps take their usual time and memory."""
        return 2 + _COMPARISONS if self.is_on else 1

    def doubt(self) -> None:
        """For when other code has run the model, as in evaluation."""
        for recording in self._recordings.values():
            recording.is_in_doubt = True

    def close(self) -> None:
        self._card, self._recordings = None, {}

    def _give_up(self, reason: str) -> None:
        self.close()
        if self._is_required:
            raise UserError(f"capture=true cannot record this run's step: {reason}. Set capture=false.")
        log.info("Steps are not recorded: %s.", reason)


class _Recording:
    def __init__(self, card: Card, inputs: Any, copies_gradients: bool) -> None:
        self._card, self._copies_gradients = card, copies_gradients
        self._form, self._inputs = _form(tree_leaves(inputs)), tree_map_only(Tensor, torch.clone, inputs)
        self._slots = _tensors(self._inputs)
        self._state: PythonState | None = None  # it also keeps alive the tensors that the graph points to
        self._operations: list[Any] | None = None
        self._launch: Callable[[], None] | None = None
        self._trials = 0
        self.errors: list[float] = []
        self.is_in_doubt = False

    @property
    def is_trusted(self) -> bool:
        return len(self.errors) >= _COMPARISONS

    def is_outdated(self, reads: Any) -> bool:
        self.is_in_doubt = False
        return self._state is not None and self._state.digest != PythonState(reads).digest

    def take(self, inputs: Any) -> bool:
        """Copies them to where the graph reads them, if they are like the first."""
        if fits := _form(leaves := tree_leaves(inputs)) == self._form:
            torch._foreach_copy_(self._slots, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        return fits

    def replay(self) -> Any:
        assert self._launch
        self._launch()
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient.clone() if self._copies_gradients else gradient
        return self._result

    def trial(self, function: Callable[[Any], _T], inputs: Any, reads: Any) -> tuple[_T, str | None]:
        """The ordinary call's result, which the run goes on from, and any reason not to replay it."""
        if not self.take(inputs):
            return function(inputs), "its inputs differ in shape"
        self._trials += 1
        if self._trials > _MOST_TRIALS:
            return function(inputs), "its results or buffers are not finite, so a replay cannot be checked"
        self._state, draws = PythonState(reads), _host_generators()
        before, spare = _Values(self._card, self._state.tensors), tree_map_only(Tensor, torch.clone, inputs)
        with _Watch() as watch:
            result = function(spare)
        earlier, self._operations = self._operations, watch.operations
        if self._launch is None:
            self._borrowed = watch.borrowed  # a cache could otherwise free a tensor that the graph points to
        if watch.problem:
            return result, watch.problem
        if draws != _host_generators():
            return result, "it draws random numbers on the host"
        if self.is_outdated(reads):
            return result, "it changes a Python value or replaces a tensor that it keeps, such as a counter or a cache"
        if earlier is not None and earlier != watch.operations:
            return result, "its operations, or the numbers in them, differ from step to step"
        before.restore()
        result = function(inputs)  # again, since torch takes other paths when it is watched, which round otherwise
        return result, None if earlier is None else self._compare(function, result, before)

    def _compare(self, function: Callable[[Any], Any], result: Any, before: "_Values") -> str | None:
        after = _Values(self._card, before.tensors)
        changed = before.restore()
        try:
            if self._launch is None:
                with self._card.recording() as self._launch:
                    self._result = function(self._inputs)
                fresh = (it for it, gradient in before.gradients.items() if gradient is None)
                self._gradients = {it: it.grad for it in fresh if it.grad is not None}
            replayed = self.replay()
            gradients = {it.grad: gradient for it, gradient in after.gradients.items() if gradient is not None}
            errors = [
                _error(_tensors(replayed), _tensors(result)),
                _error(list(gradients), [after.copies[it] for it in gradients.values()]),
                _error(changed, [after.copies[it] for it in changed]),
            ]
        except RuntimeError as failure:
            return f"the recording failed ({first_line(failure)})"
        finally:
            after.restore()
        if None in errors:  # an overflow, which proves nothing
            return None
        self.errors.append(error := max(it for it in errors if it is not None))
        return f"a replay differs from the ordinary step by {error:.0%}" if error > _TOLERANCE else None


class _Values:
    """What a call may change on the card: these tensors, their gradients and the random generator."""

    def __init__(self, card: Card, tensors: list[Tensor]) -> None:
        self._card, self._generator, self.tensors = card, card.api.get_rng_state(), tensors
        self.gradients = {it: it.grad for it in tensors if it.requires_grad and it.is_leaf}
        everything = _tensors([tensors, self.gradients])
        self.copies = {it: it.detach().clone() for it in everything if it.layout == torch.strided}

    def restore(self) -> list[Tensor]:
        """Returns the tensors that had changed."""
        self._card.api.set_rng_state(self._generator)
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        changed = [tensor for tensor, copy in self.copies.items() if not torch.equal(tensor, copy)]
        for tensor in changed:
            tensor.detach().copy_(self.copies[tensor])
        return changed


class _Watch(TorchDispatchMode):
    """Finds what cannot be recorded beforehand, since a recording that fails can leave the card unusable."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []
        self.problem: str | None = None
        self.borrowed: list[Tensor] = []  # read, but made before
        self._addresses: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        self.operations.append((operator, repr(_form(tree_leaves((args, kwargs))))))
        given, made = _tensors((args, kwargs)), _tensors(result)
        if all(tensor.is_cpu for tensor in given + made):
            return result
        dense = [[it for it in tensors if it.layout == torch.strided] for tensors in (given, made)]
        self.borrowed += [tensor for tensor in dense[0] if tensor.data_ptr() not in self._addresses]
        self._addresses.update(tensor.data_ptr() for tensors in dense for tensor in tensors)
        waits = torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags
        if name in ("index", "index_put", "index_put_"):  # only a mask has to be counted first
            waits = any(tensor.dtype == torch.bool for tensor in _tensors(args[1]))
        copies = name in ("_to_copy", "copy_") and any(tensor.is_cpu for tensor in given + made)
        if waits or any(tensor.layout != torch.strided for tensor in made):
            self.problem = self.problem or f"the host needs a value from the card (in {name})"
        elif copies or name == "lift_fresh" or any(tensor.is_cpu and tensor.ndim for tensor in given):
            self.problem = self.problem or f"it moves a tensor between the host and the card (in {name})"
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _form(leaves: list[Any]) -> list[Any]:
    return [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _host_generators() -> bytes:
    return PythonState([random.getstate(), np.random.get_state(), torch.get_rng_state()]).digest


def _error(actual: Sequence[Any], expected: Sequence[Tensor]) -> float | None:
    """Relative to all of `expected` together, since a gradient may be rounding alone. None if that is not finite."""
    # Rounding may tip a choice, such as the likeliest class, so whole numbers are left out.
    pairs = [(one.detach(), it.float()) for one, it in zip(actual, expected, strict=True) if it.is_floating_point()]
    size = math.hypot(*(float(it.norm()) for _, it in pairs))
    gap = math.hypot(*(float((one - it).norm()) for one, it in pairs))
    if not math.isfinite(size):
        return None
    return gap / (size or 1) if math.isfinite(gap) else math.inf
