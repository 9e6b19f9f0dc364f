"""Growth in a user's own loop, with the interface of msModelSlim's `sparse_model_width` and `sparse_model_depth`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from runner.errors import UserError
from runner.sparse.wrappers.growing import GrowingForward
from runner.sparse.wrappers.parallel import unwrapped
from runner.sparse.wrappers.settings import Settings, check_steps_per_epoch, check_type
from runner.sparse.wrappers.state_dicts import add_state, follow_state

Model = TypeVar("Model", bound=nn.Module)

# Stored models, pickled whole in mid-growth, may refer to these names.
_GrowingForward, _add_state, _follow_state = GrowingForward, add_state, follow_state


def sparse_model_width(
    model: Model, optimizer: Optimizer, steps_per_epoch: int, epochs_each_stage: Sequence[int], **options: Any
) -> Model:
    """Makes `model` start narrow and double in width after each stage, and returns it.

    `epochs_each_stage=[10, 20, -1]` trains a quarter of the channels for 10 epochs, half for 20, and all from then
    on. Each forward pass in training mode is a step, and the first one shrinks the model.

    The keywords `widths`, `depths`, `width_multiple`, `init`, `rescale`, `rewarm` and `rewarm_epochs` are the
    runner's `sparse` settings. `count="optimizer"` makes each optimizer step a step. `shrink_trained=True` lets the
    first stage cut down a model that has been trained.
    """
    return _wrap("width", model, optimizer, steps_per_epoch, epochs_each_stage, options)


def sparse_model_depth(
    model: Model, optimizer: Optimizer, steps_per_epoch: int, epochs_each_stage: Sequence[int], **options: Any
) -> Model:
    """As `sparse_model_width`, with a share of each run of repeated blocks in place of a share of the channels."""
    return _wrap("depth", model, optimizer, steps_per_epoch, epochs_each_stage, options)


def growth_state(model: nn.Module) -> dict[str, Any]:
    """Where a wrapped model is in its schedule, as plain values. Its `state_dict()` carries this too, as metadata."""
    return _growth_of(model).state()


def restore_growth(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Gives a wrapped model the shape it had at `growth_state`. Load its weights and optimizer state next."""
    _growth_of(model).restore(state)


def _wrap(kind: str, model: Model, optimizer: Optimizer, steps_per_epoch: int, epochs: Any, options: Any) -> Model:
    """Checks the arguments in the order that the caller gives them."""
    check_type("model", model, nn.Module, "a torch.nn.Module")
    check_type("optimizer", optimizer, Optimizer, "a torch.optim.Optimizer")
    check_steps_per_epoch(steps_per_epoch)
    settings = Settings.checked(kind, epochs, options)
    GrowingForward(unwrapped(model), settings, optimizer).follow(optimizer, steps_per_epoch)
    return model


def _growth_of(model: nn.Module) -> GrowingForward:
    check_type("model", model, nn.Module, "a torch.nn.Module")
    growth = vars(unwrapped(model)).get("_growth")
    if growth is None:
        raise UserError("This model does not grow. Pass it to sparse_model_width or sparse_model_depth first.")
    return growth
