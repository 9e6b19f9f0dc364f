"""One rank's part of a job: sets the device up, runs the mode, and leaves a summary whatever happens."""

import platform
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torchvision

from runner import __version__
from runner.config.saved import label
from runner.errors import UserError
from runner.hardware.ranks import Ranks
from runner.modes.export import export
from runner.modes.plan import plan
from runner.modes.predict import predict
from runner.modes.score import score
from runner.modes.train import train
from runner.reporting.summary import new_summary, write_summary
from runner.run.build import Experiment
from runner.run.logs import logging_to
from runner.run.request import Request
from runner.utils.machine import limits_as_messages

_MODES = {"train": train, "eval": score, "plan": plan, "export": export, "predict": predict}


def run_rank(request: Request) -> dict[str, Any]:
    ranks = Ranks.from_environment()
    summary = new_summary(
        "failed", mode=request.config.mode, world_size=ranks.world_size, hparams=_hparams(request.values)
    )
    with ExitStack() as stack:
        stack.enter_context(logging_to(request.folder, quiet=not ranks.is_main))
        try:
            with limits_as_messages(request.folder):
                experiment = Experiment(request.config, ranks, summary)
                device = experiment.device
                stack.callback(device.close)
                ranks.connect(device)
                stack.callback(lambda: ranks.close(failed=summary["status"] == "failed"))
                _check_one_run(ranks, summary["hparams"])
                device.seed(request.config.seed)
                summary.update(device=device.kind, versions=_versions() | device.versions())
                _MODES[request.config.mode](experiment, request)
        except KeyboardInterrupt:
            summary["status"] = "interrupted"
        except Exception as error:
            cause = ranks.first_failure(error)
            summary.update(status="failed", error=str(cause) or type(cause).__name__)
            if cause is not error:
                raise cause from None
            raise
        finally:
            # A refused resume leaves the run's own summary as it was, and a full disk must not hide an error.
            if ranks.is_main and (request.checkpoint is None or summary["steps"]):
                with suppress(OSError) if summary["error"] else limits_as_messages(request.folder):
                    write_summary(request.folder, summary)
    return summary


def _check_one_run(ranks: Ranks, hparams: dict[str, Any]) -> None:
    everyone = ranks.gather(hparams)
    if differing := [key for key in hparams if any(other[key] != hparams[key] for other in everyone)]:
        raise UserError(
            f"These {ranks.world_size} processes are the ranks of one run, but differ in {differing[0]}. "
            "Give them one command, or start separate runs as separate jobs."
        )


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
