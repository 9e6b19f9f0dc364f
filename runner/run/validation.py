"""Test data chooses nothing. So where there is no other held-out data, a run that must choose makes its own."""

import logging
from dataclasses import replace

from runner.config.load import load_config
from runner.data.source import Data
from runner.errors import UserError
from runner.run.folder import record_config
from runner.run.rank import Run
from runner.run.request import Request
from runner.training.checkpoint import RunIdentity
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

_HELD_OUT = 0.1
_NO_FAIR_DATA = "Stopping early, searching and other objectives need validation, but {}, and test data must not choose."


def needs_validation(request: Request, earlier: RunIdentity | None) -> bool:
    config = request.config
    if "dataset.val_fraction" in request.named:
        return False
    if earlier and config.asks_to_choose and not load_config(earlier.config, resumed=True).asks_to_choose:
        cause = _NO_FAIR_DATA.format("this run has trained on all of its training split")
        raise UserError(f"{cause} Resume without them, or start a new run with them.")
    # Weights from another run have trained on all that could be held out, so comparing alone is no reason to.
    is_compared = request.is_searched or (request.is_compared and config.weights is None)
    return not earlier and (config.asks_to_choose or is_compared)


def with_validation_split(run: Run, source: WeightsFile | None, teacher: WeightsFile | None) -> tuple[Run, Data]:
    log.info("Test data must not choose, so this run validates on training data: dataset.val_fraction=%g", _HELD_OUT)
    request = run.request
    values = request.values | {"dataset": request.values["dataset"] | {"val_fraction": _HELD_OUT}}
    run = replace(run, request=request.with_values(values))
    data = run.open_data("train", source, teacher)
    if source and data.info.trained_on.get("val") == data.info.val_samples:
        data.close()
        cause = _NO_FAIR_DATA.format("the weights have trained on all of the training split")
        raise UserError(
            f"{cause} Leave them out, or add dataset.val_fraction=0 to let the test split choose after all."
        )
    if run.ranks.is_main:
        record_config(request.folder, values, request.overrides, keeps_first=True)
    return run, data
