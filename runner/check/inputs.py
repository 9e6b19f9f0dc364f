"""The ways by which batches reach the device, against the same batches made on the CPU."""

from contextlib import closing

import torch
from torch import Tensor

from runner.check.outcome import CheckError, NotApplicableError, Passed
from runner.check.session import ON_CPU, Session
from runner.data.source import Feed

_TOLERANCE = 1e-4  # one grey level is 0.016
_PADDED = ("dataset.augment.crop=padded", "dataset.augment.flip=true")
_MIXED = tuple(f"dataset.augment.{it}" for it in ("crop=resized", "erasing=0.5", "mixup=1", "cutmix=1"))
# Each path's augmentation, and what chooses it.
_PATHS = {
    "resident": (_PADDED, ("device.data_share=0.1",)),
    "copied": (_PADDED, ("device.data_share=0",)),
    "workers": (_MIXED, ("device.data_share=0", "workers=2")),
}


def check_input(session: Session, path: str) -> Passed:
    if path == "resident" and session.hardware.kind in ("cpu", "mps"):
        raise NotApplicableError("only a card holds a dataset")
    augmentation, choice = _PATHS[path]
    actual = _batches(session, session.hardware.layouts[0], *augmentation, *choice)
    expected = _batches(session, "contiguous", *augmentation, *ON_CPU)
    figures = {}
    for part, ours, theirs in zip(("images", "labels"), actual, expected, strict=True):
        error = figures[f"{part}_error"] = float((ours - theirs).abs().max())
        if not error <= _TOLERANCE:
            cure = " device.data_share=0 keeps the dataset off the card." * (path == "resident")
            raise CheckError(
                f"The {part} that reach the device differ from the CPU's by up to {error:.3g}.{cure}", figures
            )
    return "the CPU's batches", figures


def _batches(session: Session, layout: str, *settings: str) -> tuple[Tensor, Tensor]:
    """All are queued before any is read back, as in training, so that a copy which lands late shows."""
    with session.open_run(*settings) as run, closing(run.open_data("train", None)) as data:
        device, is_last = run.device, layout == "channels_last"
        feed = Feed(16, device.torch_device, channels_last=is_last, upload=device.upload, room=device.room_for_data)
        batches = [batch for epoch in (0, 1) for batch in data.train_batches(feed, epoch, 0, data.info.train_samples)]
        batches += data.eval_batches(feed, "val", None)
        return _on_host([batch.inputs for batch in batches]), _on_host([batch.targets for batch in batches])


def _on_host(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.cpu().float().flatten() for tensor in tensors])
