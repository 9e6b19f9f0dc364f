"""What the checks of one worker share: the user's device, and small runs of the real product on it."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from omegaconf import OmegaConf

from runner.config.catalog import option_values, plain_option
from runner.config.groups import GROUPS
from runner.config.load import load_config
from runner.config.schema import Config
from runner.modes import run_mode
from runner.run.job import run_job
from runner.run.request import Request
from runner.utils.typed import default_values

if TYPE_CHECKING:
    from runner.run.rank import Run

Figures = dict[str, Any]
Passed = tuple[str, Figures]  # what a check returns, unless it raises: its message and its figures

# Three epochs of three steps.
_SMALL = (
    *("dataset=synthetic", "dataset.image_size=16", "dataset.train_samples=96", "dataset.val_samples=40"),
    *("batch_size=32", "epochs=3", "workers=0", "scheduler=constant", "optimizer.lr=0.02", "objective=val_acc1"),
)
_SMALL_MODEL = ("model=convnet", "model.width=32", "model.blocks=2")
# The plainest way to compute, which shares the least with a device's fast paths.
ON_CPU = ("device=cpu", "device.channels_last=false", "device.threads=1")


class CheckError(Exception):
    status = "failed"

    def __init__(self, message: str, figures: Figures | None = None) -> None:
        super().__init__(message)
        self.figures = figures or {}


class SkipError(CheckError):
    status = "skipped"


class Hardware(NamedTuple):
    kind: str
    description: str
    cards: int  # from the chosen one on
    lacks_backend: str | None  # the back end between ranks, if this torch has none
    half_types: list[str]  # that it computes in, the one that amp.dtype=auto takes first
    fast_types: list[str]  # those that it has instructions for
    layouts: list[str]  # the one that device.channels_last=auto takes first
    can_replay: bool


class Session:
    hardware: Hardware  # the `device` check finds it
    send: Callable[..., None]  # a message to the supervising process, which also takes it as a sign of life

    def __init__(self, values: dict[str, Any], folder: Path, hardware: Hardware | None = None) -> None:
        self.asked, self._folder = values, folder
        self._references: dict[tuple[str, ...], Path] = {}
        if hardware:
            self.hardware = hardware

    def require_type(self, name: str) -> None:
        if name not in ("float32", *self.hardware.half_types):
            raise SkipError(f"this device has no {name}")

    def values(self, *settings: str) -> Any:
        """The config that the command line would compose, in a small part of Hydra's time. Groups are set first."""
        model = () if any(setting.startswith("model=") for setting in settings) else _SMALL_MODEL
        pairs = dict(setting.split("=", 1) for setting in (*_SMALL, *model, *settings))
        values = default_values(Config)
        values |= {group: option_values(group, pairs.get(group) or plain_option(group)) for group in GROUPS}
        values |= {key: self.asked[key] for key in ("device", "seed", "config_dir") if key not in pairs}
        changes = OmegaConf.from_dotlist([f"{key}={text}" for key, text in pairs.items() if key not in GROUPS])
        return OmegaConf.to_container(OmegaConf.merge(values, changes))

    @contextmanager
    def open_run(self, *settings: str) -> Iterator["Run"]:
        """With its device open."""
        from runner.hardware.ranks import Ranks  # late, so that a torch that does not load fails a check
        from runner.run.build import build_device, build_task
        from runner.run.rank import Run

        self.send()
        values, ranks = self.values(*settings), Ranks()
        request = Request(config := load_config(values), values, list(settings), self._folder)
        with closing(build_device(config, ranks)) as device:
            device.seed(config.seed)
            yield Run(request, ranks, device, build_task(config), {})

    def train(self, *settings: str, resume: Path | None = None) -> Path:
        """The folder of a finished run. A resumed one takes only the device from `settings`."""
        self.send()
        values, folder = self.values(*settings), Path(tempfile.mkdtemp(dir=self._folder))
        overrides = ["device", *(f"device.{key}" for key in values["device"])] if resume else list(settings)
        values["resume"] = resume and str(resume)
        summary = run_job(_without_pictures, OmegaConf.create(values), folder, overrides)
        if summary["status"] != "completed":
            raise RuntimeError("a signal stopped the run")
        return folder

    def reference(self, *settings: str) -> Path:
        """The same run on the CPU in fp32."""
        kept = (it.replace("npu_fused_", "") for it in settings if not it.startswith(("amp", "device", "sync_")))
        if (plain := (*kept, *ON_CPU, "amp=O0")) not in self._references:
            self._references[plain] = self.train(*plain)
        return self._references[plain]


def _without_pictures(request: Request) -> dict[str, Any]:
    """Drawing would take several times as long as the run."""
    return run_mode(replace(request, draws_pictures=False))
