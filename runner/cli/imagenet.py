"""The command line of PyTorch's ImageNet example, translated into the runner's."""

import argparse
import os
import re
import shlex
import sys
import uuid
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from runner import cli
from runner.cli.links import linked_into
from runner.config.overrides import quote, split_arguments, value_of
from runner.errors import UserError
from runner.hardware.startup import is_first_rank, prepare_process, under_torchrun

_DEFAULTS = {"arch": "resnet18", "workers": 4, "epochs": 90, "batch_size": 256, "lr": 0.1, "momentum": 0.9}
_DEFAULTS |= {"weight_decay": 1e-4, "print_freq": 10}
_KEYS = {"workers": "workers", "epochs": "epochs", "batch_size": "batch_size", "seed": "seed", "gpu": "device.index"}
_KEYS |= {"print_freq": "log_every", **{name: f"optimizer.{name}" for name in ("lr", "momentum", "weight_decay")}}
_DUMMY = {"image_size": 224, "num_classes": 1000, "train_samples": 1_281_167, "val_samples": 50_000}
_SCHEDULE = ["preset=none", "scheduler=step", "scheduler.step_size=30", "scheduler.gamma=0.1"]


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    settings = [word for word in arguments if re.match(r"[+~]*[a-z_][\w.]*=", word) and not Path(word).exists()]
    flags = _parser().parse_args([word for word in arguments if word not in settings])
    prepare_process(["cpu" if flags.no_accel else "auto"])
    try:
        return _run(flags, split_arguments(settings)[1])
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return cli.FAILED
    except KeyboardInterrupt:
        return cli.INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m runner.imagenet",
        description="Takes the flags of PyTorch's ImageNet example. The runner's key=value settings may follow them.",
    )
    add = parser.add_argument
    add("data", metavar="DIR", nargs="?", help="the dataset (default: imagenet)")
    add("-a", "--arch", help="any torchvision classifier (default: resnet18)")
    add("-j", "--workers", type=int, help="data-loading processes on this machine (default: 4)")
    add("--epochs", type=int, help="in all (default: 90); the rate falls tenfold every 30")
    add("--start-epoch", type=int, default=0, help="epochs to count as done")
    add("-b", "--batch-size", type=int, help="over this machine's cards (default: 256)")
    add("--lr", "--learning-rate", type=float, help="default: 0.1")
    add("--momentum", type=float, help="default: 0.9")
    add("--wd", "--weight-decay", dest="weight_decay", type=float, help="default: 1e-4")
    add("-p", "--print-freq", type=int, help="steps between logged losses (default: 10)")
    add("--resume", metavar="PATH", help="a checkpoint of the runner or of the original script")
    add("-e", "--evaluate", action="store_true", help="only score the validation images")
    add("--pretrained", action="store_true", help="start from torchvision's IMAGENET1K_V1 weights")
    add("--dummy", action="store_true", help="generated images instead of DIR")
    add("--seed", type=int, help="default: 0")
    add("--gpu", type=int, help="one card, NPU or GPU (default: all)")
    add("--no-accel", action="store_true", help="use the CPU")
    add("--world-size", type=int, default=-1, help="machines")
    add("--rank", type=int, default=-1, help="this machine's number")
    add("--dist-url", default="", help="tcp://HOST:PORT of machine 0")
    add("--dist-backend", help="accepted; the device decides it")
    add("--multiprocessing-distributed", action="store_true", help="accepted; each card always gets a process")
    return parser


def _run(flags: argparse.Namespace, settings: list[str]) -> int:
    name = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:4]}"
    folder = Path(value_of(settings, "hydra.run.dir") or name)
    cards = _count_cards(flags, settings)
    launcher = _torchrun_arguments(flags, cards)
    start, resumed = _starting_point(flags, folder)
    translated = translate(flags, resumed=resumed is not None, cards=cards, machines=_count_machines(flags))
    overrides = [*translated, *start, *([f"devices={cards}"] if cards > 1 and not launcher else []), *settings]
    program = ["torchrun", *launcher] if launcher else ["python"]
    _say(f"Equivalent command:\n{shlex.join([*program, '-m', 'runner', *overrides])}")

    if resumed is None:
        overrides.append(f"hydra.run.dir={quote(str(folder))}")
    saves = not flags.evaluate and is_first_rank() and not (launcher and flags.rank)
    with linked_into(Path.cwd(), resumed or folder) if saves else nullcontext():
        return _torchrun([*launcher, "-m", "runner", *overrides]) if launcher else cli.main(overrides)


def translate(flags: argparse.Namespace, *, resumed: bool, cards: int, machines: int) -> list[str]:
    """A resumed run has its own settings, so it gets only the flags that were given."""
    given = {name: value for name, value in vars(flags).items() if value is not None}
    values: dict[str, Any] = given if resumed else _DEFAULTS | given
    conversions = {
        "batch_size": lambda size: size * machines,
        "workers": lambda workers: -(-workers // cards),
    }
    values |= {name: convert(values[name]) for name, convert in conversions.items() if name in values}

    overrides = ["mode=eval"] if flags.evaluate else []
    if arch := values.get("arch"):
        overrides += (
            [f"model={arch}"] if arch in ("resnet18", "resnet50") else ["model=torchvision", f"model.name={arch}"]
        )
    if flags.dummy and not resumed:
        overrides += ["dataset=synthetic", *(f"dataset.{key}={value}" for key, value in _DUMMY.items())]
    elif not flags.dummy and (flags.data or not resumed):
        overrides += ["dataset=imagenet", f"dataset.root={quote(str(Path(flags.data or 'imagenet').expanduser()))}"]
    if not resumed and not flags.evaluate:
        overrides += [*_SCHEDULE, *([f"start_epoch={flags.start_epoch}"] if flags.start_epoch else [])]
    wanted = [name for name in _KEYS if not flags.evaluate or name in ("workers", "batch_size", "seed", "gpu")]
    overrides += [f"{_KEYS[name]}={values[name]}" for name in wanted if name in values]
    return [*overrides, "device=cpu"] if flags.no_accel else overrides


def _starting_point(flags: argparse.Namespace, folder: Path) -> tuple[list[str], Path | None]:
    """The overrides for --resume or --pretrained, and the folder of a run of ours that goes on.

    Fills in the flags that the checkpoint knows.
    """
    if not flags.resume and not flags.pretrained:
        if flags.evaluate:
            raise UserError("--evaluate needs weights to score. Add --resume PATH or --pretrained.")
        return [], None
    from runner.cli import imagenet_weights as example

    if not flags.resume:
        path, centres_inputs = example.save_pretrained(flags.arch or str(_DEFAULTS["arch"]), folder)
        return [
            f"weights={quote(str(path))}",
            *(["dataset.mean=0.5", "dataset.std=0.5"] if centres_inputs else []),
        ], None

    path = Path(flags.resume).expanduser().resolve()
    path = path / "checkpoint.pth.tar" if path.is_dir() else path
    checkpoint = example.read_position(path)
    flags.arch = flags.arch or (checkpoint.arch if flags.evaluate or not checkpoint.is_ours else None)
    if checkpoint.is_ours and not flags.evaluate:
        return [f"resume={quote(str(path))}"], path.parent
    if not checkpoint.is_ours and not flags.dummy:
        path = example.trim_head(path, Path(flags.data or "imagenet").expanduser(), folder, _say)
    if not flags.evaluate:
        if checkpoint.epoch is None:
            raise UserError(f"{flags.resume} does not record its epoch. Start from it with weights={flags.resume}.")
        flags.start_epoch = checkpoint.epoch
        flags.lr = checkpoint.initial_lr if flags.lr is None else flags.lr
    return [f"weights={quote(str(path))}"], None


def _count_cards(flags: argparse.Namespace, settings: list[str]) -> int:
    """Like the original, every card is used unless one is chosen."""
    chosen = flags.gpu is not None or "DEVICE_ID" in os.environ or under_torchrun()
    if chosen or flags.no_accel or any(value_of(settings, key) for key in ("device", "devices", "device.index")):
        return 1
    import torch

    from runner.hardware import ascend

    if ascend.is_installed():
        with suppress(UserError):  # the run itself says why it is not using the NPU
            ascend.load_torch_npu()
            return int(torch.get_device_module("npu").device_count())
    return max(1, torch.cuda.device_count())


def _count_machines(flags: argparse.Namespace) -> int:
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"]) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, flags.world_size)


def _torchrun_arguments(flags: argparse.Namespace, cards: int) -> list[str]:
    if flags.world_size <= 1 or under_torchrun():
        return []
    address = re.fullmatch(r"tcp://(.+):([0-9]+)/?", flags.dist_url)
    if not address or not 0 <= flags.rank < flags.world_size:
        raise UserError(
            f"--world-size {flags.world_size} needs --dist-url tcp://HOST:PORT of machine 0, "
            f"and --rank from 0 to {flags.world_size - 1}."
        )
    machines = [f"--nnodes={flags.world_size}", f"--node-rank={flags.rank}", f"--nproc-per-node={cards}"]
    return [*machines, f"--master-addr={address[1]}", f"--master-port={address[2]}"]


def _torchrun(arguments: list[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        run.run(run.parse_args(arguments))
    except ChildFailedError:
        return cli.FAILED  # the rank has printed its error
    except SignalException:
        return cli.INTERRUPTED
    return 0


def _say(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)
