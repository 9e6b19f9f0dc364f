"""The samples that an export is calibrated and scored on, from data that is on disk already."""

import logging
import math
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property

import torch

from runner.data.options import AugmentOptions, DatasetOptions
from runner.data.source import Batch, Data, DataInfo, Feed
from runner.data.splitting import Purpose
from runner.errors import UserError
from runner.modes.evaluate import scored_size
from runner.run.build import build_data
from runner.run.logs import logging_to
from runner.run.rank import Run
from runner.training.cost import Cost
from runner.utils.model_calls import ModelInputs
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

_LARGEST_BATCH = 32
# Unless export.val_samples is set, a file is scored on as many samples as this would train on. Scoring costs a
# third as much: about a minute of one core.
_SCORING_BUDGET = 1.2e13
_FEWEST_SCORED, _MOST_SCORED = 512, 10_000


class ExportData:
    """`info` describes the exported model's inputs. What is opened stays so until `stack` closes."""

    def __init__(self, run: Run, source: WeightsFile, info: DataInfo, stack: ExitStack) -> None:
        self._run, self._config, self._source, self._info, self._stack = run, run.config, source, info, stack

    def calibration(self) -> Generator[ModelInputs, None, None]:
        """Training inputs in a seeded random order, prepared as for evaluation. Raises UserError at once without."""
        try:
            data = self._training
        except UserError as error:
            raise UserError(f"onnx_int8 is calibrated on training {self._info.noun}s. {error}") from error
        count = min(self._config.export.calibration_samples, data.info.train_samples)
        log.info("Calibrating int8 on %s training %ss", f"{count:,}", data.info.noun)
        self._run.summary["calibration_samples"] = count
        feed, stop = self._feed(count, data.info.train_samples)
        batches = self._stack.enter_context(closing(data.train_batches(feed, 0, 0, stop)))
        return (batch.inputs for batch in batches)

    def validation(self, cost: Cost) -> Generator[Batch, None, None]:
        """The split that `mode=eval` scores, or a random part of it. Raises UserError at once without."""
        config, data = self._config, self._held_out
        affordable = int(_SCORING_BUDGET / max(cost.train_flops, 1)) // _LARGEST_BATCH * _LARGEST_BATCH
        count = config.export.val_samples or min(max(affordable, _FEWEST_SCORED), _MOST_SCORED)
        if config.limit_val_batches is not None:
            count = min(count, config.limit_val_batches * math.ceil(config.batch_size / config.accumulate))
        total, noun = data.info.val_samples, data.info.noun
        if count < total:
            log.info("Scoring %s of the %s validation %ss (export.val_samples)", f"{count:,}", f"{total:,}", noun)
        feed, batches = self._feed(count, total)
        return self._stack.enter_context(closing(data.eval_batches(feed, "val", batches)))

    @cached_property
    def _held_out(self) -> Data:
        stored = (self._source.config or {}).get("dataset", {}).get("_target_")
        if stored and not {"dataset", "recipe", "dataset._target_"} & self._run.request.named:
            # The config then holds the default dataset, which has nothing to do with these weights.
            raise UserError(f"Name the weights' own dataset, {stored}, with --config-dir FOLDER dataset=NAME.")
        data = self._open(self._config.dataset, "score")
        self._run.summary.update({f"{split}_trained_on": count for split, count in data.info.trained_on.items()})
        ours, theirs = (info.input_shape or (info.sample or {}).get("inputs") for info in (self._info, data.info))
        if ours != theirs:
            raise UserError(f"The model takes {ours} and this dataset gives {theirs}. Name the one it trained on.")
        if (own := len(self._info.classes)) != len(data.info.classes):
            raise UserError(f"The model has {own} classes and this dataset {len(data.info.classes)}. Name its own.")
        return data

    @cached_property
    def _training(self) -> Data:
        scored, options = self._held_out.info, self._config.dataset
        if scored.input_shape:
            resize = options.resize_for(scored.input_shape[1])
            options = replace(options, augment=AugmentOptions(), train_size=None, resize=resize)
        with logging_to(quiet=True):  # it would repeat what opening the held-out split has said
            data = self._open(options, "resume")  # which keeps the weights' split
        if data.info.val_samples != scored.val_samples:
            raise UserError(
                "All of this data counts as held out. Set dataset.root to the data that the model trained on, or "
                "divide this with dataset.val_fraction."
            )
        return data

    def _open(self, options: DatasetOptions, purpose: Purpose) -> Data:
        if "dataset" not in self._config.user_classes:
            options = replace(options, download=False)
        try:
            config = replace(self._config, dataset=options)
            data = build_data(config, self._run.task, self._run.ranks, purpose, self._source)
        except UserError as error:
            raise UserError(str(error).replace("dataset.download is false", "export downloads nothing")) from error
        return self._stack.enter_context(closing(data))

    def _feed(self, count: int, total: int) -> tuple[Feed, int]:
        """With the number of its batches that make exactly `count` of a split's `total` samples, or else all."""
        size = _LARGEST_BATCH
        while count < total and count % size:
            size -= 1
        feed = Feed(size, torch.device("cpu"), scored_size(self._run, self._source))
        return feed, math.ceil(min(count, total) / size)
