"""Short runs of the real product on the device, against the same runs on the CPU in fp32.

A few steps move the weights little, so a difference is measured against how far they moved: from those of the same run
at a learning rate of zero.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.jobs.check.catalog import GROWTH
from runner.jobs.check.outcome import CheckError, Figures, NotApplicableError, Passed
from runner.jobs.check.session import ON_CPU, Session
from runner.reporting.metrics import read_metrics
from runner.reporting.summary import read_summary
from runner.training.checkpoint_names import LATEST, stage_file
from runner.weights.read import read_torch_file

_GROWING = ("sparse=width", GROWTH, "amp=O0")


@dataclass(frozen=True)
class Tolerance:
    loss: float  # as a share of the CPU's, in the worst epoch
    weights: float  # as a share of how far the CPU's moved
    masks: float  # the share of weights that only one of the two runs masks


# TF32 rounds as float16 does.
_TOLERANCES = {
    "float32": Tolerance(1, 1, 1),
    "float16": Tolerance(1, 1, 1),
    "bfloat16": Tolerance(1, 1, 1),
}


def check_training(session: Session, *settings: str) -> Passed:
    values, hardware = session.values(*settings), session.hardware
    if values["optimizer"]["kind"].startswith("npu_") and hardware.kind != "npu":
        raise NotApplicableError("only an NPU has it")
    type_name = values["amp"].get("dtype", hardware.half_types[0])
    session.require_type(type_name)
    # A dynamic scale would skip steps that the CPU takes.
    steady = ["amp.loss_scale=128"] * (type_name == "float16")
    return _compare(session, session.train(*settings, *steady), settings)


def check_resume(session: Session) -> Passed:
    """The CPU trains the first stage, the device the second, and the CPU the third."""
    on_device = session.train(resume=session.reference(*_GROWING) / stage_file(0))
    message, figures = _compare(session, session.train(*ON_CPU, resume=on_device / stage_file(1)), _GROWING)
    return f"cpu to {session.hardware.kind} to cpu; {message}", figures


def check_ranks(session: Session) -> Passed:
    hardware, count = session.hardware, max(2, session.asked["devices"])
    if hardware.kind != "cpu" and hardware.cards < 2 and session.asked["devices"] == 1:
        raise NotApplicableError("there is no second card")
    if hardware.lacks_backend:
        raise NotApplicableError(f"this torch has no {hardware.lacks_backend}")
    settings = (*_GROWING, f"devices={count}", "sync_batchnorm=true")
    message, figures = _compare(session, session.train(*settings), settings)
    return f"{count} ranks; {message}", figures | {"ranks": count}


def _compare(session: Session, folder: Path, settings: tuple[str, ...]) -> Passed:
    summary = read_summary(folder) or {}
    level, type_name = summary["amp"], summary["amp_dtype"]
    reference = session.reference(*settings)
    figures: Figures = {"settings": " ".join(settings), "amp": level, "dtype": type_name}
    figures |= {"skipped_steps": summary["skipped_steps"], "loss_error": _loss_error(folder, reference)}
    # Rounding may have other channels removed, and the weights then cannot be matched up.
    if "sparse=channels" not in settings:
        figures |= _weight_errors(
            *map(_checkpoint, (folder, reference, session.reference(*settings, "optimizer.lr=0")))
        )
    tolerance = _TOLERANCES[type_name]
    figures["tolerance"] = vars(tolerance)
    if summary["skipped_steps"]:
        raise CheckError(f"{summary['skipped_steps']} steps were skipped for gradients that were not finite.", figures)
    errors = {part: figures[f"{part}_error"] for part in vars(tolerance) if f"{part}_error" in figures}
    if wrong := [part for part, error in errors.items() if not error <= getattr(tolerance, part)]:
        found = ", ".join(f"{it} by {errors[it]:.1%} (at most {getattr(tolerance, it):.0%} is healthy)" for it in wrong)
        where = f" The furthest is {figures['worst_tensor']}." if "weights" in wrong else ""
        raise CheckError(f"At {level} in {type_name}, the run differs from the CPU's: {found}.{where}", figures)
    return f"{level} {type_name}, off by: " + ", ".join(f"{part} {errors[part]:.1%}" for part in errors), figures


def _loss_error(folder: Path, reference: Path) -> float:
    ours, theirs = (
        torch.tensor([[row.get(key, torch.nan) for key in ("train_loss", "val_loss")] for row in read_metrics(run)])
        for run in (folder, reference)
    )
    return float((ours / theirs - 1).abs().max())


def _checkpoint(folder: Path) -> Any:
    return read_torch_file(folder / LATEST)


def _weight_errors(ours: Any, theirs: Any, unmoved: Any) -> Figures:
    """Over the weights that none of the three runs masks, since rounding may have others pruned."""
    gaps, moves = {}, {}
    for name in theirs["optimizer"]["state"]:  # the parameters
        weights: list[Tensor] = [run["state_dict"][name] for run in (ours, theirs, unmoved)]
        kept = torch.ones_like(weights[0], dtype=torch.bool)
        for run in (ours, theirs, unmoved):
            kept &= run["masks"].get(name, True)
        gaps[name], moves[name] = ((weights[at] - weights[1])[kept].square().sum() for at in (0, 2))
    error = float((sum(gaps.values()) / sum(moves.values())) ** 0.5)
    figures: Figures = {"weights_error": error, "worst_tensor": max(gaps, key=lambda name: float(gaps[name]))}
    if theirs["masks"]:
        disputed = [(ours["masks"][name] != mask).flatten() for name, mask in theirs["masks"].items()]
        figures["masks_error"] = float(torch.cat(disputed).float().mean())
    return figures
