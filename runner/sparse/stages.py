"""A run is a list of stages. A strategy says what they are and how the state changes between them."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from runner.hardware.ranks import Ranks
from runner.utils.model_calls import ModelInputs, logits_of
from runner.utils.patterns import is_frozen

log = logging.getLogger(__name__)
_CPU = torch.device("cpu")
Tensors = dict[str, Tensor]
Picture = Callable[[Any, dict[str, Any]], None]  # draws on a matplotlib figure, from the run's summary


@dataclass
class ModelState:
    """What is saved about the model: CPU tensors and plain values, under the plain model's key names."""

    weights: Tensors  # an fp32 state_dict, buffers included
    optimizer: dict[str, dict[str, Any]] = field(default_factory=dict)  # by parameter name; empty is a fresh start
    ema: Tensors | None = None  # the same keys and shapes as `weights`
    masks: Tensors = field(default_factory=dict)  # bool; True where a weight survives
    memory: dict[str, Any] = field(default_factory=dict)  # the strategy's own, such as the rewind snapshot
    architecture: dict[str, Any] | None = None  # for `apply_architecture`; empty is the plain model, None undecided
    optimizer_groups: dict[str, dict[str, Any]] = field(default_factory=dict)  # state kept by group, such as a count


@dataclass(frozen=True)
class Stage:
    """A stretch of training on one architecture. It starts on a new epoch; its last epoch may be cut short."""

    name: str
    steps: int  # optimizer steps
    batch_size: int
    image_size: int | None = None  # None: the dataset's
    lr_scale: float = 1.0
    architecture: dict[str, Any] = field(default_factory=dict)  # as planned; the state's own has the last word
    restarts_schedule: bool = False  # the learning-rate schedule starts again here
    inherits: bool = True  # it carries on from the last stage's model, so accuracy is compared across the change
    is_control: bool = False  # a comparison that follows the real stages: never the run's result
    is_cropped: bool = False  # it trains on windows of `image_size` cut from whole images, and not on resized ones
    scored_size: int | None = None  # where that is not `image_size`, as in a stored run with a `train_size`
    is_sketch: bool = False  # `architecture` only stands in, for estimates, for one that the strategy will choose

    @property
    def resized_to(self) -> int | None:
        """The size that the model is scored at; None is the dataset's."""
        return None if self.is_cropped else self.scored_size or self.image_size

    def is_scored_on_entry(self, before: "Stage") -> bool:
        """Larger images alone change no weight, and scoring them would only cost time."""
        return self.inherits and (self.architecture != before.architecture or self.image_size == before.image_size)


def _without_data(*_: object) -> None:
    raise RuntimeError("There is no data to take steps on: only `begin` and `enter` may, in a training run.")


@dataclass(frozen=True)
class RunFacts:
    """What a strategy may know about the run."""

    build_model: Callable[[int], nn.Module]  # seed -> the plain model, newly initialised, fp32, on the CPU
    input_shape: tuple[int, ...]  # of training images: channels, height, width. Empty for other data
    seed: int
    batch_size: int
    steps_per_epoch: Callable[[int], int]  # of a batch size
    epochs: int  # the budget; when `steps` is set, the epochs it reaches into
    steps: int | None = None
    from_weights: bool = False  # the run starts from `weights=`
    model_name: str = ""  # for messages
    example: Callable[[int | None], ModelInputs] | None = None  # the task's inputs, at an image size
    base_architecture: dict[str, Any] = field(default_factory=dict)  # of pruned `weights=`; `build_model` gives it
    # (state, live weights -> hook, steps): training steps for the hook to watch, on a copy, at a rate of zero
    rehearse: Callable[[ModelState, Callable[["LiveWeights"], "StepHook"], int], None] = _without_data
    freeze: tuple[str, ...] = ()  # the setting's patterns
    select_outputs: Callable[[Any], Any] = logits_of  # the task's choice among what the model returns
    served_size: int | None = None  # the height of the images that the model is scored on
    device: torch.device = _CPU
    ranks: Ranks = field(default_factory=Ranks)

    def frozen(self, model: nn.Module) -> set[str]:
        """The state_dict keys that must stay as they are, by `freeze` or by the model's own code."""
        own = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
        return own | {name for name in model.state_dict() if is_frozen(name, self.freeze)}

    def example_inputs(self, image_size: int | None = None) -> ModelInputs:
        """Two made-up samples."""
        return self.example(image_size) if self.example else torch.zeros(2, *self.input_shape)

    @property
    def total_steps(self) -> int:
        return self.steps if self.steps is not None else self.epochs * self.steps_per_epoch(self.batch_size)


@dataclass(frozen=True)
class LiveWeights:
    """The tensors being trained, on the device. Change them only in place: some optimizers flatten them."""

    parameters: dict[str, nn.Parameter]  # what the optimizer updates (the fp32 masters, if any); frozen ones too
    ema: Tensors | None
    snapshot: Callable[[], Tensors]  # an fp32 CPU copy of the state_dict
    moments: Callable[[str], list[Tensor]] = lambda name: []  # a parameter's per-element optimizer state
    multiplies_integers: bool = True  # the device's capability of that name
    model: nn.Module = field(default_factory=nn.Module)  # to watch, with hooks


class StepHook:
    """What happens in place around each optimizer step. `step` counts the stage's steps, this one included.

    The calls run under `torch.no_grad()`, on every rank, and for a step skipped on overflow too.
    """

    def before_step(self, step: int) -> None:
        """Runs after the backward pass and before unscaling and clipping."""

    def with_gradients(self, step: int, skipped: Tensor) -> None:
        """Runs once the gradients are unscaled, before clipping.

        `skipped` is true if they overflowed, so that the optimizer will not step. Reading it waits for the device.
        """

    def after_step(self, step: int) -> None:
        """Runs after the optimizer, before the copy to half precision and before the EMA update."""

    def figures(self) -> dict[str, float]:
        """More columns for the row of the epoch that has just ended."""
        return {}

    def save(self, state: ModelState) -> None:
        """Writes what changed during the stage into `state.masks` and `state.memory`."""


class Strategy:
    """Dense training, and the base of every other strategy.

    `plan` runs first, once in each process, resumed ones included. Randomness comes from `RunFacts.seed` alone, so
    that ranks and resumed runs agree; the global generators are left untouched.
    """

    # Whether `weights=` with channels removed grow back to the plain model, and do not keep their shape.
    regrows = False
    # Under time=, a stage has `stretch` times the steps that `plan` gave it, which may change at any step.
    stretch = 1.0
    least_steps = 1  # that a stage may be squeezed to

    @property
    def keeps_masks(self) -> bool:
        """Whether the runner holds the masks of pruned `weights=`, for a strategy that has none of its own."""
        return type(self) is Strategy

    def plan(self, facts: RunFacts) -> list[Stage]:
        """The stages. Raises UserError for a schedule or a model that cannot work."""
        return [Stage("dense", facts.total_steps, facts.batch_size)]

    def adopt(self, model: nn.Module, tensors: Tensors) -> ModelState | None:
        """For a strategy that starts from a smaller model's `weights=`: their state, which `begin` then gets.

        `model` is the plain one, newly initialised. With None, the tensors are loaded into it.
        """
        return None

    def begin(self, state: ModelState) -> ModelState:
        """The state of stage 0, from the plain model's starting weights."""
        is_pruned = any(not mask.all() for mask in state.masks.values())
        if is_pruned and self.keeps_masks:
            log.info("The starting weights are pruned, and stay so. sparse=prune sparse.sparsity=0 would lift that.")
            return state
        if is_pruned:
            log.warning("The starting weights are pruned, and this run lets the zeros grow back.")
        state.masks = {}
        return state

    def enter(self, state: ModelState, index: int) -> ModelState:
        """The state of stage `index`, from the state at the end of the stage before. It may consume `state`.

        To give the model another shape than the planned one, return a state with a new `architecture`.
        """
        return state

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        """The hook for stage `index`. Runs whenever the live objects are built, so also in mid-stage."""
        return StepHook()

    def as_planned(self, step: int) -> int:
        """Where a step of the present stage lies in the plan, for whatever must end before the stage does."""
        return round(step / self.stretch)

    def is_target(self, index: int, step: int) -> bool:
        """Whether the model is as the user asked, `step` steps into stage `index`: the last one that is no control."""
        return True

    def pictures(self) -> dict[str, Picture]:
        """By file name. They are drawn when the run ends."""
        return {}


def enter_stage(strategy: Strategy, stages: list[Stage], index: int, state: ModelState) -> ModelState:
    """Has the strategy begin or enter a stage, and settles the architecture: the strategy's, or else the plan's."""
    before, had_moments = copy.deepcopy(state.architecture), bool(state.optimizer)
    state = strategy.enter(state, index) if index else strategy.begin(state)
    if state.architecture in (None, before) and not stages[index].is_sketch:
        planned = stages[index].architecture
        state.architecture = before if index and planned == stages[index - 1].architecture else copy.deepcopy(planned)
    if had_moments and not state.optimizer:
        state.optimizer_groups = {}
    return state
