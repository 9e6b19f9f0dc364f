"""One rank's part of a job: sets the device up, runs the mode, and leaves a summary whatever happens."""

import platform
from contextlib import ExitStack
from typing import Any

import torch
import torchvision

from runner import __version__
from runner.config.saved import label
from runner.experiment import Experiment
from runner.hardware.ranks import Ranks
from runner.logs import logging_to
from runner.modes.plan import plan
from runner.modes.request import Request
from runner.modes.score import export, score
from runner.modes.train import train
from runner.reporting.summary import new_summary, write_summary

_MODES = {"train": train, "eval": score, "plan": plan, "export": export}


def run_rank(request: Request) -> dict[str, Any]:
    ranks = Ranks.from_environment()
    summary = new_summary(
        "failed", mode=request.config.mode, world_size=ranks.world_size, hparams=_hparams(request.values)
    )
    with ExitStack() as stack:
        stack.enter_context(logging_to(request.folder, quiet=not ranks.is_main))
        try:
            experiment = Experiment(request.config, ranks, summary)
            device = experiment.device
            stack.callback(device.close)
            ranks.connect(device)
            stack.callback(ranks.close)
            device.seed(request.config.seed)
            summary.update(device=device.kind, versions=_versions() | device.versions())
            _MODES[request.config.mode](experiment, request)
        except KeyboardInterrupt:
            summary["status"] = "interrupted"
        except Exception as error:
            summary.update(status="failed", error=str(error) or type(error).__name__)
            raise
        finally:
            # A refused resume leaves the run's own summary as it was.
            if ranks.is_main and (request.checkpoint is None or summary["steps"]):
                write_summary(request.folder, summary)
    return summary


def _versions() -> dict[str, str]:
    return {
        "runner": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torchvision": str(torchvision.__version__),
    }


def _hparams(values: dict[str, Any]) -> dict[str, Any]:
    optimizer = values["optimizer"]
    return {
        **{group: label(values[group]) for group in ("model", "dataset", "sparse", "optimizer", "scheduler", "amp")},
        **{key: values[key] for key in ("epochs", "batch_size", "seed")},
        **{key: optimizer.get(key, 0.0) for key in ("lr", "weight_decay")},
    }
