"""The checkpoint format, and writing it so that no failure can cost the previous one."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from runner.errors import UserError
from runner.sparse.stages import ModelState, Stage
from runner.training.state import EpochTally, Progress, RunState
from runner.utils.files import copy_file, replacing, share_file
from runner.weights import BEST, LATEST, stage_file
from runner.weights.migration import FORMAT_VERSION
from runner.weights.read import read_torch_file


@dataclass(frozen=True)
class RunIdentity:
    """What stays the same in every checkpoint of a run, under the checkpoint's keys."""

    arch: str
    config: dict[str, Any]
    overrides: list[str]
    classes: tuple[str, ...]
    data: dict[str, Any] | None  # its shape and preprocessing
    train_samples: int
    stages: list[Stage]
    planned_budget: dict[str, int | None]  # the epochs and steps that the stages were first fitted to
    base_architecture: dict[str, Any] = field(default_factory=dict)  # of the pruned weights that it started from
    teacher_digest: str | None = None


def read_checkpoint(path: Path) -> tuple[RunIdentity, RunState]:
    content = read_torch_file(path)
    if not isinstance(content, dict) or "progress" not in content or "format_version" not in content:
        raise UserError(f"{path} is not a checkpoint of this runner, so it cannot resume. Start from it with weights=.")
    stored = {key: content[key] for key in RunIdentity.__dataclass_fields__ if key in content}
    stored.update(classes=tuple(content["classes"]), stages=[Stage(**stage) for stage in content["stages"]])
    identity = RunIdentity(**stored)
    tally, history = EpochTally(**content["progress"]["tally"]), json.loads(content["progress"]["history"])
    progress = Progress(**content["progress"] | {"tally": tally, "history": history})
    optimizer, rest = content["optimizer"], {key: content[key] for key in ("ema", "masks", "memory", "architecture")}
    model = ModelState(content["state_dict"], optimizer["state"], optimizer_groups=optimizer["group_state"], **rest)
    return identity, RunState(model, progress, optimizer["param_groups"], content["scaler"], content["rng"])


class CheckpointWriter:
    def __init__(self, folder: Path, identity: RunIdentity) -> None:
        self.folder = folder
        self.identity = identity
        self._rows: list[str] = []  # as JSON, each written once: pickling them all would make every epoch slower

    def save(self, state: RunState, *, is_best: bool = False, ends_stage: bool = False) -> list[Path]:
        """The latest checkpoint goes last: once it records a best score or a finished stage, those files exist."""
        names = [*[BEST] * is_best, *[stage_file(state.progress.stage)] * ends_stage, LATEST]
        first, *others = paths = [self.folder / name for name in names]
        try:
            with replacing(first) as partial, partial.open("wb") as file:
                torch.save(self._content(state), file)
            for path in others:
                # The latest stands alone, so that copying another file over it, or it over another, harms no third.
                (copy_file if path.name == LATEST else share_file)(first, path)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(
                f"Could not write {first}: {getattr(cause, 'strerror', None) or cause}. "
                "The previous checkpoint is intact; make room on the disk, then resume."
            ) from error
        return paths

    def end_on_stage(self, stage: int, progress: Progress) -> None:
        """Puts an earlier stage's model back as the latest, so that a control never passes for the result."""
        _, state = read_checkpoint(self.folder / stage_file(stage))
        state.progress = progress
        self.save(state)

    def _content(self, state: RunState) -> dict[str, Any]:
        identity, progress, model = self.identity, state.progress, state.model
        self._rows += map(json.dumps, progress.history[len(self._rows) :])
        optimizer = {"state": model.optimizer, "param_groups": state.param_groups}
        return {
            "format_version": FORMAT_VERSION,
            **vars(identity),
            # With `arch`, the keys of PyTorch's ImageNet example.
            "epoch": progress.epoch,
            "state_dict": model.weights,
            "best_acc1": progress.best or 0.0,
            "optimizer": optimizer | {"group_state": model.optimizer_groups},
            "scheduler": {"last_epoch": progress.epoch, **identity.config["scheduler"]},
            # What a reader of the weights needs.
            "step": progress.step,
            "stage": progress.stage,
            "architecture": model.architecture,
            "image_size": identity.stages[progress.stage].resized_to,
            "classes": list(identity.classes),
            "masks": model.masks,
            "ema": model.ema,
            # What only a resumed run needs.
            "stages": [vars(stage) for stage in identity.stages],
            "memory": model.memory,
            "scaler": state.scaler,
            "rng": state.rng,
            "progress": vars(progress) | {"tally": vars(progress.tally), "history": f"[{','.join(self._rows)}]"},
        }
