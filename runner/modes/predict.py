"""`mode=predict`."""

from runner.experiment import Experiment
from runner.modes.request import Request


def predict(experiment: Experiment, request: Request) -> None:
    raise NotImplementedError
