"""`sparse=width`, `sparse=depth`, `sparse=compound` and `sparse=resolution`."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from runner.errors import UserError, first_line
from runner.sparse.growth.cohorts import Cohorts
from runner.sparse.growth.from_weights import load_smaller, size_of
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.plan import AnySize, GrowthPlan, Size, stage_sizes
from runner.sparse.growth.pretrained import sign_of_loading, sign_of_training
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Stage, StepHook, Strategy, Tensors
from runner.sparse.structure.trace import Inputs, record, scratch_copy
from runner.utils.model_calls import as_arguments

log = logging.getLogger(__name__)

_SMALLEST_IMAGE_SHARE = 0.625
_SMALLEST_IMAGE = 16
_FILE_SHAPES = "grown_from"


class Growth(Strategy):
    def __init__(self, options: GrowthOptions) -> None:
        self._options = options
        self.regrows = options.kind != "resolution" or stage_sizes(options, options.stage_count or 2)[0] != Size()

    @property
    def keeps_masks(self) -> bool:
        return not self.regrows

    def plan(self, facts: RunFacts) -> list[Stage]:
        options, self._facts = self._options, facts
        model = facts.build_model(facts.seed)
        budget = facts.epochs if facts.steps is None else facts.steps
        count = options.stage_count or min(len(options.shares), budget)
        sizes = stage_sizes(options, max(2, count))
        self._is_from_file = facts.from_weights and self.regrows
        if self._is_from_file and options.kind != "resolution":
            # The plan must know all that can shrink, whatever the stages after the file are.
            sizes.insert(0, stage_sizes(GrowthOptions(options.kind), 2)[0])
            options = options if options.stage_count else replace(options, width_multiple=1)
        self._plan = GrowthPlan(model, self._probe(), sizes, options, facts.seed)
        self._plan.sample = self._probe().map(_nonzero)
        self._name = facts.model_name or type(model).__name__
        self._plan.refuse_if_nothing_shrinks(sizes[0], self._name)
        if options.stage_count is None:
            count = 1 if self._is_from_file else self._fitted_count(count)
        self._sizes = stage_sizes(options, count)
        image_sizes = self._image_sizes(model, count)
        self._batch_sizes = batch_sizes = options.batch_sizes or (facts.batch_size,) * count
        lr_scales = options.lr_scales or (1.0,) * count
        return [
            Stage(
                _name(size, image_size),
                *(steps, batch_size, image_size, lr_scale, self._plan.architecture(size)),
                is_cropped=options.shrink == "crop" and image_size is not None,
            )
            for size, steps, batch_size, image_size, lr_scale in zip(
                self._sizes, self._steps(batch_sizes), batch_sizes, image_sizes, lr_scales, strict=True
            )
        ]

    def adopt(self, model: nn.Module, tensors: Tensors) -> ModelState | None:
        return load_smaller(self._plan, model, self._name, tensors, self._sizes[0]) if self._is_from_file else None

    def begin(self, state: ModelState) -> ModelState:
        weights = super().begin(state).weights
        if state.architecture:
            shapes = {name: list(tensor.shape) for name, tensor in weights.items()}
            return self.enter(ModelState(weights, memory={_FILE_SHAPES: shapes}), 0)
        self._refuse_to_cut_a_trained_model(weights)
        return ModelState(self._plan.shrink(weights, self._sizes[0]), masks=state.masks)

    def enter(self, state: ModelState, index: int) -> ModelState:
        plan, before, after = self._plan, self._earlier_sizes(state, index)[-1], self._sizes[index]
        facts, old = self._facts, state.weights
        initial = facts.build_model(facts.seed).state_dict() if plan.added_blocks(before, after) else {}
        if widening := plan.widening(before, after):
            widening.resize_training_state(state)
        state.weights = plan.grow(state.weights, before, after, initial)
        state.ema = state.ema and plan.grow(state.ema, before, after, initial)
        if before != after:
            plan.report_change(old, before, state.weights, after)
        return state

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        if not (earlier := self._earlier_sizes(state, index)):
            return StepHook()
        steps = self.stretch * self._options.rewarm_epochs * self._facts.steps_per_epoch(self._batch_sizes[index])
        return Cohorts(self._plan, earlier, self._sizes[index], live.parameters, steps)

    def _earlier_sizes(self, state: ModelState, index: int) -> list[AnySize]:
        """The file's size is kept in the state, so that a resumed run does not need the file."""
        shapes = state.memory.get(_FILE_SHAPES)
        return [*([size_of(self._plan, shapes)] if shapes else []), *self._sizes[:index]]

    def _refuse_to_cut_a_trained_model(self, weights: Tensors) -> None:
        facts, cut = self._facts, self._plan.cut_tensors(self._sizes[0])
        if not cut or self._options.shrink_trained:
            return
        model, build_again = self._plan.model_at(weights, Size()), partial(facts.build_model, facts.seed + 1)
        if sign := sign_of_loading(model, build_again, cut) or sign_of_training(model, cut):
            raise UserError(
                f"The model comes trained ({sign}), and the first stage would discard most of that. Fine-tune it "
                "with sparse=none, or build a larger one untrained and give these as weights=. "
                "sparse.shrink_trained=true goes ahead."
            )

    def _fitted_count(self, most: int) -> int:
        count, cause = most, "the run is too short for more"
        while count > 2 and self._options.kind != "resolution" and self._repeats_a_stage(count):
            count, cause = count - 1, "the model has too few blocks or channels for more"
        if count < len(self._options.shares):
            log.warning("Training in %s: %s.", f"{count} stages" if count > 1 else "one stage, at full size", cause)
        return count

    def _repeats_a_stage(self, count: int) -> bool:
        architectures = map(self._plan.architecture, stage_sizes(self._options, count))
        return any(one == other for one, other in itertools.pairwise(architectures))

    def _steps(self, batch_sizes: tuple[int, ...]) -> list[int]:
        facts, given = self._facts, self._options.epochs_each_stage
        per_epoch = [facts.steps_per_epoch(batch_size) for batch_size in batch_sizes]
        if facts.steps is None:
            early = given[:-1] if given else _split(facts.epochs, len(per_epoch), self._options.shares)[:-1]
            last = facts.epochs - sum(early) - 1 + self._options.last_epoch_share
            return [math.ceil(epochs * steps) for epochs, steps in zip([*early, last], per_epoch, strict=True)]
        if given is None and facts.steps >= len(per_epoch):
            return _split(facts.steps, len(per_epoch), self._options.shares)
        steps = [epochs * count for epochs, count in zip(given or [1] * len(per_epoch), per_epoch, strict=True)]
        left = facts.steps - sum(steps[:-1])
        if left < 1 or (steps[-1] > 0 and steps[-1] != left):
            raise UserError(
                f"steps={facts.steps} does not fit the stages, of which the smaller ones take {sum(steps[:-1])} "
                "steps. Raise steps, and end sparse.epochs_each_stage with -1 for the rest."
            )
        return [*steps[:-1], left]

    def _image_sizes(self, model: nn.Module, count: int) -> list[int | None]:
        options = self._options
        if not self._facts.input_shape:
            if options.image_sizes is not None or options.kind == "resolution":
                raise UserError("This task reads no images, so their size cannot grow. Grow its width or depth.")
            return [None] * count
        height = self._facts.input_shape[1]
        if options.image_shares:
            return self._sides(scratch_copy(model), height, options.image_shares[:-1])
        if options.image_sizes is not None:
            if options.image_sizes[-1] != height:
                raise UserError(
                    f"sparse.image_sizes must end at the size the model is meant for, {height}. "
                    "Change its last entry, or dataset.image_size."
                )
            if options.shrink == "crop" and max(options.image_sizes) > height:
                raise UserError(f"sparse.shrink=crop cannot cut more than an image's {height} pixels. Use resize.")
            return [None if side == height else int(side) for side in options.image_sizes]
        if options.kind in ("width", "depth") or count == 1:
            return [None] * count
        shares = [_SMALLEST_IMAGE_SHARE ** (1 - index / (count - 1)) for index in range(count - 1)]
        return self._sides(scratch_copy(model), height, shares)

    def _sides(self, model: nn.Module, height: int, shares: Sequence[float]) -> list[int | None]:
        """Multiples of 4, or else of the least divisor of `height` that the model takes, as a ViT's patch size."""
        # A network that halves its maps five times wastes work on any other side.
        least = 16 if self._options.image_shares and height >= 96 else 4
        errors = []
        for step in (least, *(step for step in range(least + 1, height) if height % step == 0)):
            rounded = (step * round(height * share / step) if share < 1 else height for share in shares)
            sides = [min(height, max(_SMALLEST_IMAGE, side)) for side in rounded]
            if sides[0] < height:
                trials = (record(model, self._probe(side), training=False, operators=False) for side in sides)
                if not (error := next((trial.error for trial in trials if trial.error), None)):
                    return [None if side == height else side for side in (*sides, height)]
                errors.append(first_line(error))
        if self._options.kind == "resolution" and errors:
            raise UserError(
                f"The model takes no smaller images of the usual sizes: {errors[0]}. If it takes "
                "certain sizes, give them as sparse.image_sizes. Otherwise use sparse=none, width or depth."
            )
        if self._options.kind == "resolution":
            raise UserError(
                f"Images of {height} pixels are too small to start smaller. Give sparse.image_sizes in pixels."
            )
        if errors:
            log.warning("Every stage trains on whole images: the model takes no smaller ones.")
        return [None] * (len(shares) + 1)

    def _probe(self, image_size: int | None = None) -> Inputs:
        return Inputs(*as_arguments(self._facts.example_inputs(image_size)))


def _nonzero(tensor: Tensor) -> Tensor:
    """A made-up sample may be all zeros, which would hide most of what a growth changes in the outputs."""
    is_blank = tensor.is_floating_point() and tensor.ndim > 1 and not tensor.any()
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor) if is_blank else tensor


def _split(budget: int, count: int, usual: tuple[float, ...]) -> list[int]:
    """At least one for each stage."""
    shares = usual if count == len(usual) else [(1 - usual[-1]) / max(1, count - 1)] * (count - 1)
    parts: list[int] = []
    for index, share in enumerate(shares[: count - 1]):
        room = budget - sum(parts) - (count - 1 - index)
        parts.append(max(1, min(room, round(share * budget))))
    return [*parts, budget - sum(parts)]


def _name(size: Size, image_size: int | None) -> str:
    scales = [f"{kind} {100 * scale:.3g}%" for kind, scale in size._asdict().items() if scale < 1]
    return ", ".join(scales) or (f"{image_size} px" if image_size else "full size")
