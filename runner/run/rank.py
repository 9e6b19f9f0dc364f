"""One rank's part of a run: it opens the device, hands a `Run` to the mode, and leaves a summary whatever happens."""

import logging
import platform
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from torch import nn

from runner import __version__
from runner.config.saved import label
from runner.config.schema import Config
from runner.data.history import Trained
from runner.data.source import Data, DataInfo
from runner.data.splitting import Purpose
from runner.errors import UserError
from runner.hardware.base import Device
from runner.hardware.precision import Precision
from runner.hardware.ranks import Ranks
from runner.reporting.figures import Figures
from runner.reporting.summary import new_summary, write_summary
from runner.run import build
from runner.run.logs import logging_to
from runner.run.request import Request
from runner.tasks.base import Task
from runner.utils.machine import limits_as_messages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What every mode starts from. Its methods build a part, and note in `summary` what was chosen or found."""

    request: Request
    ranks: Ranks
    device: Device
    task: Task
    summary: Figures

    @property
    def config(self) -> Config:
        return self.request.config

    def open_data(self, purpose: Purpose, model: Trained | None, teacher: Trained | None = None) -> Data:
        data = build.build_data(self.config, self.task, self.ranks, purpose, model, teacher)
        self.summary.update({f"{split}_trained_on": count for split, count in data.info.trained_on.items()})
        self.summary["val_is_test"] = data.info.val_is_test
        return data

    def build_model(self, info: DataInfo, seed: int | None = None, *, blank: bool = False) -> nn.Module:
        return build.build_model(self.config, self.task, self.device, info, seed, blank=blank)

    def choose_precision(self, model: nn.Module) -> Precision:
        precision, count = build.build_precision(self.config, self.device, model), self.ranks.world_size
        self.summary.update(amp=precision.level, amp_dtype=precision.dtype_name)
        log.info("Device: %s%s", self.device.description, f", {count} ranks" if count > 1 else "")
        log.info("Precision: %s, %s (%s)", precision.level, precision.dtype_name, precision.reason.rstrip("."))
        return precision


def run_rank(request: Request, mode: Callable[[Run], None]) -> Figures:
    config, ranks = request.config, Ranks.from_environment()
    summary = new_summary("failed", mode=config.mode, world_size=ranks.world_size, hparams=hparams_of(request.values))
    with ExitStack() as stack:
        stack.enter_context(logging_to(request.folder, quiet=not ranks.is_main))
        try:
            with limits_as_messages(request.folder):
                for group in config.user_classes:
                    build.user_class(config, group)  # a wrong `_target_` is refused before any data is read
                device = build.build_device(config, ranks)
                stack.callback(device.close)
                ranks.connect(device)
                stack.callback(lambda: ranks.close(failed=summary["status"] == "failed"))
                _require_same_run(ranks, summary["hparams"])
                device.seed(config.seed)
                summary.update(device=device.kind, versions=_versions() | device.versions())
                task = build.build_task(config)
                summary["metrics"] = [vars(metric) for metric in task.metrics]
                mode(Run(request, ranks, device, task, summary))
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


def _require_same_run(ranks: Ranks, hparams: dict[str, Any]) -> None:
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


def hparams_of(values: dict[str, Any]) -> dict[str, Any]:
    optimizer = values["optimizer"]
    return {
        **{group: label(values[group]) for group in ("model", "dataset", "sparse", "optimizer", "scheduler", "amp")},
        **{key: values[key] for key in ("epochs", "batch_size", "seed")},
        **{key: optimizer.get(key, 0.0) for key in ("lr", "weight_decay")},
    }
