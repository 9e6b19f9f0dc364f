"""`logger=wandb`."""

import os
import uuid
from typing import Any

from runner.reporting.figures import Figures
from runner.reporting.trackers.client import Job, Picture, Point
from runner.reporting.trackers.options import WandbOptions

_EXIT_CODES = {"completed": 0, "failed": 1}
_STOPPED = 255  # wandb's own code for Ctrl-C
_LONGEST_NAME = 128


class WandbClient:
    def __init__(self, options: WandbOptions) -> None:
        self._options = options
        self._project = options.project or os.environ.get("WANDB_PROJECT") or "runner"
        self._entity = options.entity or os.environ.get("WANDB_ENTITY")
        self.place = "/".join(filter(None, (self._entity, self._project)))

    def create(self, job: Job) -> str:
        run_id = uuid.uuid4().hex[:12]
        self._init(job, run_id, 0)
        return run_id

    def reopen(self, job: Job, run_id: str, entries: int) -> bool:
        self._init(job, run_id, entries, resume="allow")  # not "must": its first part may be offline still
        return True

    def _init(self, job: Job, run_id: str, entries: int, **more: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            id=run_id,
            entity=self._entity,
            project=self._project,
            name=job.name[:_LONGEST_NAME],
            group=job.sweep and job.sweep[:_LONGEST_NAME],
            tags=self._options.tags or None,
            mode=self._options.mode,
            dir=job.folder,
            settings=wandb.Settings(console="off", save_code=False, program="-m runner"),
            **more,
        )
        if self._run.disabled:
            raise RuntimeError("it is switched off, by WANDB_MODE or `wandb disabled`")
        # wandb drops an entry whose own step is not above the last, so that only counts entries. Charts use ours.
        self._entries = max(entries, self._run.step)
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def address(self) -> str:
        return self._run.url or f"run {self._run.id}, offline in {self._run.settings.sync_dir}"

    def send_config(self, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def send_figures(self, points: list[Point]) -> None:
        for point in points:
            self._log(point.figures, point.step)

    def send_picture(self, picture: Picture) -> None:
        import wandb

        self._log({picture.path.stem: wandb.Image(str(picture.path))}, picture.step)

    def _log(self, entry: Figures, step: int) -> None:
        self._run.log(entry | {"step": step}, step=self._entries, commit=True)
        self._entries += 1

    def send_summary(self, summary: Figures) -> None:
        self._run.summary.update(summary)

    def close(self, status: str) -> None:
        import wandb

        try:
            self._run.finish(exit_code=_EXIT_CODES.get(status, _STOPPED))
        finally:
            wandb.teardown()
