"""Short runs of the real product on the device, against the same runs on the CPU in fp32.

A few steps move the weights little, so a difference is measured against how far they moved: from those of the same run
at a learning rate of zero.
"""

from pathlib import Path
from typing import Any

import torch

from runner.check.catalog import GROWTH
from runner.check.session import ON_CPU, CheckError, Figures, Passed, Session, SkipError
from runner.reporting.results import read_metrics
from runner.reporting.summary import read_summary
from runner.training.monitors import DivergedError
from runner.weights import LATEST, stage_file
from runner.weights.read import read_torch_file

_GROWING = ("sparse=width", GROWTH, "amp=O0")

# The tolerances are over twice the most that rounding was seen to cause. TF32 rounds as float16 does.
_LOSS = 0.02  # of the CPU's loss, in the worst epoch
_LOSS_WITH_OTHER_CHANNELS = 0.05
_MASKS = 0.03  # of the weights are masked in one run only
_WEIGHTS = {"float32": 0.13, "float16": 0.18, "bfloat16": 0.37}  # of how far the CPU's moved
# Adam and Muon enlarge small gradients with their errors, and a lottery round restarts under a mask that may differ.
_SENSITIVE_WEIGHTS = {"float32": 0.38, "float16": 0.38, "bfloat16": 0.54}


def check_training(session: Session, *settings: str) -> Passed:
    values, hardware = session.values(*settings), session.hardware
    if values["optimizer"]["kind"].startswith("npu_") and hardware.kind != "npu":
        raise SkipError("only an NPU has it")
    if (type_name := values["amp"]["dtype"]) == "auto":
        type_name = "float32" if "amp=O0" in settings else hardware.half_types[0]
    session.require_type(type_name)
    # A dynamic scale would skip steps that the CPU takes.
    steady = ["amp.loss_scale=128"] * (type_name == "float16")
    try:
        return _compare(session, session.train(*settings, *steady), settings)
    except DivergedError as error:  # its own cure, a gentler rate, is not the one here
        symptom = str(error).partition(". ")[0]
        raise CheckError(f"{symptom}, on settings that train on a healthy device.") from error


def check_resume(session: Session) -> Passed:
    """The CPU trains the first stage, the device the second, and the CPU the third."""
    on_device = session.train(resume=session.reference(*_GROWING) / stage_file(0))
    message, figures = _compare(session, session.train(*ON_CPU, resume=on_device / stage_file(1)), _GROWING)
    return f"cpu to {session.hardware.kind} to cpu; {message}", figures


def check_ranks(session: Session) -> Passed:
    hardware, count = session.hardware, max(2, session.asked["devices"])
    if hardware.kind != "cpu" and hardware.cards < 2 and session.asked["devices"] == 1:
        raise SkipError("there is no second card")
    if hardware.lacks_backend:
        raise SkipError(f"this torch has no {hardware.lacks_backend}")
    settings = (*_GROWING, f"devices={count}", "sync_batchnorm=true")
    message, figures = _compare(session, session.train(*settings), settings)
    return f"{count} ranks; {message}", figures | {"ranks": count}


def _compare(session: Session, folder: Path, settings: tuple[str, ...]) -> Passed:
    summary = read_summary(folder) or {}
    level, type_name = summary["amp"], summary["amp_dtype"]
    reference = session.reference(*settings)
    figures: Figures = {"settings": " ".join(settings), "amp": level, "dtype": type_name}
    figures |= {"skipped_steps": summary["skipped_steps"], "loss_error": _loss_error(folder, reference)}
    limits = {"loss": _LOSS_WITH_OTHER_CHANNELS}
    if "sparse=channels" not in settings:  # rounding may have others removed, and the weights then do not match up
        unmoved = session.reference(*settings, "optimizer.lr=0")
        figures |= _weight_errors(*(read_torch_file(run / LATEST) for run in (folder, reference, unmoved)))
        is_sensitive = "sparse=lottery" in settings or not summary["hparams"]["optimizer"].endswith("sgd")
        limits = {"loss": _LOSS, "weights": (_SENSITIVE_WEIGHTS if is_sensitive else _WEIGHTS)[type_name]}
    if "masks_error" in figures:
        limits["masks"] = _MASKS
    figures["tolerances"], errors = limits, {part: figures[f"{part}_error"] for part in limits}
    if summary["skipped_steps"]:
        raise CheckError(f"{summary['skipped_steps']} steps were skipped for gradients that were not finite.", figures)
    if wrong := [part for part in limits if not errors[part] <= limits[part]]:
        found = ", ".join(f"{part} by {errors[part]:.1%} ({limits[part]:.0%} is allowed)" for part in wrong)
        where = f" The furthest is {figures['worst_tensor']}." if "weights" in wrong else ""
        raise CheckError(f"At {level} in {type_name}, the run differs from the CPU's: {found}.{where}", figures)
    return f"{level} {type_name}, off by: " + ", ".join(f"{part} {errors[part]:.1%}" for part in errors), figures


def _loss_error(folder: Path, reference: Path) -> float:
    ours, theirs = (
        torch.tensor([[row.get(key, torch.nan) for key in ("train_loss", "val_loss")] for row in read_metrics(run)])
        for run in (folder, reference)
    )
    return float((ours / theirs - 1).abs().max())


def _weight_errors(ours: Any, theirs: Any, unmoved: Any) -> Figures:
    """Over the weights that none of the three runs masks, since rounding may have others pruned."""
    gaps, moves = {}, {}
    for name in theirs["optimizer"]["state"]:  # the parameters
        weights = [run["state_dict"][name] for run in (ours, theirs, unmoved)]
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
