"""Which training samples are held out for validation, given what the run's models have already trained on."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from runner.data.history import History, SampleKeys, Trained, among, united
from runner.data.images import Images
from runner.data.options import DatasetOptions
from runner.data.sampling import held_out_count, hold_out, hold_out_by_name

log = logging.getLogger(__name__)

Purpose = Literal["train", "resume", "score"]
_UNSPLIT_FRACTION = 0.1


class ValidationSplit:
    """`models` are all whose training bears on the scores. The first that held out some of the pool keeps its split.

    `pool` is None when only the dataset's own held-out split is open. `has_own` says whether it has such a split.
    """

    def __init__(
        self,
        pool: SampleKeys | None,
        has_own: bool,
        options: DatasetOptions,
        seed: int,
        models: Sequence[Trained],
        purpose: Purpose,
    ) -> None:
        self._pool, self._has_own, self._options, self._purpose = pool, has_own, options, purpose
        self._draws = options.val_fraction > 0 or not has_own
        self._fraction = options.val_fraction or _UNSPLIT_FRACTION
        # Without val_fraction this part stands in for the dataset's own split, so no run's seed may move it.
        self._seed = seed if options.val_fraction else 0
        self._histories = [history for model in models if (history := self._history_of(model))]
        self.held = np.zeros(0 if pool is None else len(pool.keys), bool)  # a mask over the pool
        if pool is not None and self._draws:
            self.held = self._choose(pool, purpose == "score" and bool(models) and not options.val_fraction)
        self.record: dict[str, Any] | None = None  # for the run's checkpoints
        if pool is not None and purpose != "score":
            self._histories = [History.of(pool, self.held, self._fraction, self._histories)]
            self.record = self._histories[0].record()

    def count_trained_on(self, own: Images | None = None) -> dict[str, int]:
        """By split, the scored samples that are or were trained on, with a warning. `own` is the dataset's split."""
        if not self._histories:
            return {}
        trained, seen = united(history.trained for history in self._histories), {}
        if self._pool is not None and self._draws:
            seen["val"] = self._pool.within(trained)[self.held]
        # By content alone, since train/cat/1.jpg and val/cat/1.jpg are usually two images.
        if own is not None and any(each.has_marks for each in self._histories) and (marks := own.marks()) is not None:
            seen["test" if self._draws else "val"] = among(marks, trained)
        counts = {split: int(found.sum()) for split, found in seen.items() if found.any()}
        for split, count in counts.items():
            log.warning(
                "The model is trained on %s of the %s %s samples, or on copies of them, so these scores flatter it. "
                "For a fair score, use samples that it has never seen.",
                *(f"{count:,}", f"{len(seen[split]):,}", "validation" if split == "val" else split),
            )
        return counts

    def _choose(self, pool: SampleKeys, may_take_all: bool) -> np.ndarray:
        for history in self._histories:
            held = among(pool.keys, history.held)
            if held.any() and (self._purpose == "score" or not held.all()):
                return self._inherited(pool, held, history)
        if may_take_all:
            log.info(
                "The data has no validation split, and the weights record none of it as held out, so all %s images "
                "are scored, whether or not they were trained on.",
                f"{len(pool.keys):,}",
            )
            return np.ones(len(pool.keys), bool)
        held = self._drawn(pool)
        if not self._has_own:
            log.info(
                "The data has no validation split, so %s of its %s images are held out (see dataset.val_fraction).",
                *(f"{held.sum():,}", f"{len(held):,}"),
            )
        return held

    def _inherited(self, pool: SampleKeys, held: np.ndarray, history: History) -> np.ndarray:
        asked = self._options.val_fraction or history.fraction
        new, self._fraction = ~held & ~pool.within(history.trained), min(asked, history.fraction)
        if asked < history.fraction:
            rows = np.flatnonzero(held)
            released, _ = hold_out(pool.labels[rows], max(1, round(len(rows) * asked / history.fraction)), 0)
            held[rows[released]] = False
        elif asked > history.fraction:
            log.warning(
                "dataset.val_fraction=%g would take in training samples, so it stays %g.", asked, history.fraction
            )
        log.info("Keeping the split of the weights: validating on %s samples held out from them.", f"{held.sum():,}")
        # Only a new run divides new samples: a resumed or scored one must stay comparable with its own figures.
        if self._purpose == "train" and new.any() and not (wider := held | (new & self._drawn(pool))).all():
            return wider
        return held

    def _drawn(self, pool: SampleKeys) -> np.ndarray:
        if pool.is_named and self._options.split_by == "name":
            return hold_out_by_name(pool.keys, pool.labels, self._fraction, self._seed)
        return _by_position(pool, self._fraction, self._seed)

    def _history_of(self, model: Trained) -> History | None:
        pool, record = self._pool, (model.data or {}).get("split")
        if not isinstance(record, dict):
            return None
        # Other classes mean another dataset, which is no change to this one.
        is_alike = pool is not None and (model.classes or ()) == pool.classes
        is_traceable = "seed" not in record and pool is not None and pool.is_named
        if pool is not None and self._draws and not (is_alike or is_traceable) and _share_classes(model, pool):
            log.warning(
                "The weights were trained on other classes, some of them among these. Which samples they saw is not "
                "known, so if this is the same data, the validation scores may count training samples."
            )
        if "seed" in record:
            return self._redrawn(pool, record) if pool is not None and is_alike else None
        history = History.read(record)
        matters = self._draws or self._purpose == "resume"
        if pool is not None and is_alike and matters and history.digest != pool.digest():
            if pool.is_named:
                log.warning(
                    "The data has changed since the weights were trained: images were added, removed or relabelled."
                )
            else:
                self._warn_of_unknown_change()
        return history

    def _redrawn(self, pool: SampleKeys, record: dict[str, Any]) -> History | None:
        """Format 1 kept only the settings that drew its split, which give it again on the same data."""
        count, total = record.get("train_samples"), len(pool.keys)
        fraction, seed = (record["fraction"], record["seed"]) if record["fraction"] else (_UNSPLIT_FRACTION, 0)
        used_all = not record["fraction"] and (self._has_own if count is None else count == total)
        held = np.zeros(total, bool) if used_all or total < 2 else _by_position(pool, fraction, seed)
        if count not in (None, total - held.sum()):
            self._warn_of_unknown_change()
            return None
        if record.get("after_weights") and self._draws:
            log.warning(
                "These weights began from others, and do not record what those were trained on. "
                "The validation scores may count training samples."
            )
        elif pool.is_named and self._draws:
            log.warning(
                "These weights do not list their held-out images, so the split is drawn as their run drew it. "
                "If the data has changed since, the validation scores may count training images."
            )
        return History.of(pool, held, fraction)

    def _warn_of_unknown_change(self) -> None:
        risk = " Which samples they saw is not known, so the validation scores may count training samples."
        log.warning("The data has changed since the weights were trained.%s", risk * self._draws)


def _share_classes(model: Trained, pool: SampleKeys) -> bool:
    """As after a few classes were added, removed or renamed."""
    theirs, ours = set(model.classes or ()), set(pool.classes)
    return 2 * len(theirs & ours) >= min(len(theirs), len(ours)) > 0


def _by_position(pool: SampleKeys, fraction: float, seed: int) -> np.ndarray:
    held = np.zeros(len(pool.keys), bool)
    held[hold_out(pool.labels, held_out_count(len(held), fraction), seed)[1]] = True
    return held
