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
        self._is_other = False  # whether these are other files than a scored model's own
        self._histories = [history for model in models if (history := self._history_of(model))]
        self.held = np.zeros(0 if pool is None else len(pool.keys), bool)  # a mask over the pool
        if pool is not None and self._draws:
            self.held = self._choose(pool, purpose == "score" and bool(models))
        self.record: dict[str, Any] | None = None  # for the run's checkpoints
        if pool is not None and purpose != "score":
            self._histories = [History.of(pool, self.held, self._fraction, self._histories)]
            self.record = self._histories[0].record()

    def count_trained_on(self, own: Images | None = None) -> dict[str, int]:
        """By split, the scored samples that are or were trained on, with a warning. `own` is the dataset's split."""
        if not self._histories:
            return {}
        trained, seen = united(history.trained for history in self._histories), {}
        pool, knows_content = self._pool, any(history.has_fingerprints for history in self._histories)
        # Other files are told by content alone, since train/cat/1.jpg and val/cat/1.jpg are usually two images.
        by_content = knows_content and self._is_other and pool is not None and pool.fingerprints is not None
        if pool is not None and self._draws:
            seen["val"] = pool.within(trained, by_name=not by_content)[self.held]
        if own is not None and knows_content and (fingerprints := own.fingerprints()) is not None:
            seen["test" if self._draws else "val"] = among(fingerprints, trained)
        counts = {split: int(found.sum()) for split, found in seen.items() if found.any()}
        for split, count in counts.items():
            log.warning(
                "The model is trained on %s of the %s %s samples, or on copies of them, so these scores flatter it. "
                "For a fair score, use samples that it has never seen.",
                *(f"{count:,}", f"{len(seen[split]):,}", "validation" if split == "val" else split),
            )
        if self._purpose == "score" and seen and not counts and (by_content or not self._draws):
            log.info("The model was trained on none of these %s images, nor on exact copies.", f"{len(seen['val']):,}")
        return counts

    def _choose(self, pool: SampleKeys, is_scored: bool) -> np.ndarray:
        takes_all = self._is_other and not self._has_own
        for history in [] if takes_all else self._histories:
            held = among(pool.keys, history.held)
            if held.any() and (self._purpose == "score" or not held.all()):
                return self._inherited(pool, held, history)
        if takes_all or (is_scored and not self._options.val_fraction):
            log.info("The weights record no split of these files, so all %s images are scored.", f"{len(pool.keys):,}")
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
        if self._purpose != "train" or not new.any():
            return held
        joining = self._drawn(pool)
        if pool.fingerprints is not None:
            joining |= np.isin(pool.fingerprints, pool.fingerprints[held])
        return held if (wider := held | (new & joining)).all() else wider

    def _drawn(self, pool: SampleKeys) -> np.ndarray:
        if pool.is_named and self._options.split_by == "name":
            even = self._options.reader_version > 1
            copies = pool.fingerprints if even else None
            return hold_out_by_name(pool.keys, pool.labels, self._fraction, self._seed, copies, even)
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
        self._is_other = self._purpose == "score" and pool is not None and not history.is_about(pool)
        if pool is not None and self._purpose == "score" and not self._is_other and history.differs_in_content(pool):
            log.warning(
                "These files have the names of the model's own, but other content. They are taken for edited copies, "
                "and keep their sides. If they are new images, put their class folders in a folder named test."
            )
        matters = (self._draws or self._purpose == "resume") and not self._is_other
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
