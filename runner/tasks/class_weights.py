"""`task.class_weights`: how much each class's samples count in the training loss."""

import logging
from collections.abc import Sequence

import numpy as np

from runner.errors import UserError

log = logging.getLogger(__name__)
_SHOWN = 10


def class_weights(asked: str | Sequence[float], classes: Sequence[str], counts: np.ndarray | None) -> list[float]:
    """`balanced` gives every class the same total, and an average sample the weight 1. `counts` are of training."""
    if not isinstance(asked, str):
        if len(asked) != len(classes):
            order = ", ".join(classes[:_SHOWN]) + ", ..." * (len(classes) > _SHOWN)
            raise UserError(
                f"task.class_weights has {len(asked)} numbers for {len(classes)} classes. Give one for each, in this "
                f"order: {order}."
            )
        weights = list(map(float, asked))
    elif counts is None:
        raise UserError(
            "task.class_weights=balanced needs the labels beforehand. Give your dataset a `targets` list, or give "
            "the weights as a list."
        )
    else:
        # A class without samples is never a target, so its weight does not matter.
        weights = (counts.sum() / np.count_nonzero(counts) / counts.clip(min=1) * (counts > 0)).tolist()
    if len(classes) <= _SHOWN:
        log.info("Class weights: %s", ", ".join(f"{name} {it:.3g}" for name, it in zip(classes, weights, strict=True)))
    else:
        log.info("Class weights: from %.3g to %.3g", min(weights), max(weights))
    return weights
