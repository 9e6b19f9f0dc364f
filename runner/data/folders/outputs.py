"""Which output of a model a class folder stands for, when the weights name no classes."""

import logging
from functools import cache
from pathlib import Path

log = logging.getLogger(__name__)


@cache
def imagenet_ids() -> tuple[str, ...]:
    lines = Path(__file__).with_name("imagenet_ids.txt").read_text(encoding="ascii").splitlines()
    return tuple(wnid for line in lines if not line.startswith("#") for wnid in line.split())


def as_outputs(
    found: tuple[str, ...], imagenet_head: bool, from_training: bool
) -> tuple[tuple[str, ...], list[int]] | None:
    """The model's classes, and the output of each that was `found`. None: they are those found, in that order."""
    if imagenet_head and {name.lower() for name in found} <= set(imagenet_ids()):
        log.info("The %s classes are WordNet ids, matched to ImageNet's 1,000 outputs.", f"{len(found):,}")
        return imagenet_ids(), [imagenet_ids().index(name.lower()) for name in found]
    if not all(name.isascii() and name.isdigit() for name in found):
        return None
    numbers, count = [int(name) for name in found], 1000 if imagenet_head else len(found)
    if numbers == list(range(count)):
        return None
    if max(numbers) >= count or len(set(numbers)) < len(numbers):
        log.warning(
            "The classes are numbers, but not from 0 to %d, so the outputs follow their names' order.", count - 1
        )
    elif from_training and not imagenet_head:
        log.warning(
            "The outputs are taken to follow the training folders sorted as text (0, 1, 10, 2), as in training. "
            "If each folder's number is its output, set dataset.root to the validation folder."
        )
    else:
        log.info("The weights name no classes, so each folder's number is taken as its output.")
        return tuple(map(str, range(count))), numbers
    return None
