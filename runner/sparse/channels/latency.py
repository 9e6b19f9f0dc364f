"""What a model's layers cost in the runtime that will serve it, at each width."""

import itertools
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.sparse.channels.allocation import Cost, Sizes, allocate, allowed_in, roundings
from runner.sparse.channels.options import ChannelsOptions
from runner.sparse.stages import RunFacts
from runner.sparse.structure.channels import Channels
from runner.sparse.structure.trace import LAYERS, Inputs, copy_of, record, scratch_copy
from runner.utils.model_calls import as_arguments, call, each_tensor
from runner.weights import onnx_file
from runner.weights.latency import latencies_ms, with_noise
from runner.weights.options import ExportOptions
from runner.weights.signature import Runtime, Signature

log = logging.getLogger(__name__)

_WIDTHS = (1, 0.75, 0.5, 0.375, 0.25, 0.125)
_PROFILED_CALLS = 9
_CLOSE, _TRIES = 0.96, 4  # the search ends within this of the target, or after so many cuts if one has met it
_SURPRISE = 1.4
_BY_FLOPS = 0.1  # the part of a layer's time that is taken to follow its FLOPs, so that every step saves something

Served = tuple[Runtime, Callable[[], list[float]]]  # the model, and what profiles its layers


class Timer:
    """Every time is a share of the starting model's, measured in turns with it."""

    def __init__(self, facts: RunFacts, options: ChannelsOptions) -> None:
        log.info("Timing the model in %s", options.runtime)
        self._device, example = facts.device, facts.example_inputs(facts.served_size)
        self._model = with_noise(facts.build_model(facts.seed))
        self._graph = Signature(example, select=facts.select_outputs)
        self._inputs = each_tensor(lambda it: it[[0] * options.timed_batch], self._graph.probe(1))
        self._rounding = roundings(options)[0]
        self._serve = self._in_torch if options.runtime == "torch" else self._in_onnxruntime
        with self._serve(self._model) as (self._uncut, _):
            pass

    def least_share(self, channels: Channels) -> float:
        least = {name: sizes[-1] for name, sizes in self._allowed(channels).items()}
        return self._share_at(channels, channels.runnable(least | dict.fromkeys(channels.blocks, 0)))

    def fit(self, channels: Channels, scores: Mapping[str, Tensor], target: float) -> tuple[Sizes, float]:
        """The mildest cut found that takes at most `target` of the time, and its speed-up.

        Layers do not quite add up, so each choice is timed whole, and the budget is corrected by what it missed.
        """
        cost, budget, tried = self._cost(channels), target, dict[str, tuple[Sizes, float]]()
        too_slow, fast_enough = math.inf, 0.0  # the nearest budgets on either side
        for turn in itertools.count(1):
            sizes = allocate(scores, self._allowed(channels), cost, budget, channels.blocks)
            if not channels.runs_at(sizes):
                continue
            planned = cost(sizes, None)
            if repr(sizes) not in tried:
                tried[repr(sizes)] = sizes, self._share_near(planned, channels, sizes)
            share = tried[repr(sizes)][1]
            log.debug("A cut planned for %.3f of the time takes %.3f.", planned, share)
            too_slow, fast_enough = (too_slow, budget) if share <= target else (min(budget, planned), fast_enough)
            is_least = share > target and planned > budget
            if _CLOSE * target <= share <= target or is_least or (fast_enough and turn >= _TRIES):
                break
            budget = planned * (1 + _CLOSE) / 2 * target / share
            if not fast_enough < budget < too_slow:
                budget = (fast_enough + too_slow) / 2 if too_slow < math.inf else fast_enough / _CLOSE
        sizes, share = min(tried.values(), key=lambda it: (it[1] > target, abs(it[1] - target)))
        if share > target:
            log.warning("Even the smallest cut is now only %.2f times as fast. The run goes on with it.", 1 / share)
        return sizes, 1 / share

    def _allowed(self, channels: Channels) -> dict[str, list[int]]:
        return allowed_in(channels, *self._rounding)

    def _share_near(self, planned: float, channels: Channels, sizes: Sizes) -> float:
        """One wild reading would mislead the whole search, so a surprise is timed twice more."""
        share = self._share_at(channels, sizes)
        if 1 / _SURPRISE < share / planned < _SURPRISE:
            return share
        return statistics.median([share, self._share_at(channels, sizes), self._share_at(channels, sizes)])

    def _share_at(self, channels: Channels, sizes: Sizes) -> float:
        with self._serve(scratch_copy(self._model, channels.architecture(sizes))) as (run, _):
            return self._share(run, seconds_each=1)

    def _cost(self, channels: Channels) -> Cost:
        """Profiles the model at several widths. Between them, a layer's time is interpolated by its FLOPs."""
        allowed = self._allowed(channels)
        points: dict[int, dict[int, list[float]]] = {}
        tried = [{name: _nearest(it, width * it[0]) for name, it in allowed.items()} for width in _WIDTHS]
        for sizes in {repr(each): each for each in tried}.values():
            flops = channels.layer_flops(sizes := channels.runnable(sizes))
            with self._serve(scratch_copy(self._model, channels.architecture(sizes))) as (run, profile):
                times, share = profile(), self._share(run, seconds_each=0.2)
            if len(times) != len(flops):
                log.debug("The runtime has other layers than torch, so they share the time by their FLOPs.")
                times = list(flops.values())
            for index, time in enumerate(times):
                points.setdefault(index, {}).setdefault(flops[index], []).append(share * time / sum(times))
        curves = {index: _curve(each) for index, each in points.items()}

        def cost(sizes: Sizes, only: str | None) -> float:
            return sum(curves[index](flops) for index, flops in channels.layer_flops(sizes, only).items())

        return cost

    @torch.no_grad()
    def _share(self, run: Runtime, seconds_each: float) -> float:
        latencies = latencies_ms([self._uncut, run], self._inputs, seconds_each)
        return latencies[run] / latencies[self._uncut]

    @contextmanager
    def _in_onnxruntime(self, model: nn.Module) -> Iterator[Served]:
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            try:
                onnx_file.write(model, self._graph, path, ExportOptions.opset)
                run = onnx_file.open_runtime(path)
                run(self._inputs)
            except (UserError, RuntimeError) as error:
                cause = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0]
                raise UserError(f"onnxruntime cannot time this model: {cause}. Add sparse.runtime=torch.") from error
            yield run, lambda: onnx_file.layer_times(path, self._inputs, _PROFILED_CALLS)

    @contextmanager
    def _in_torch(self, model: nn.Module) -> Iterator[Served]:
        model, wait = copy_of(model, []).to(self._device), torch.get_device_module(self._device).synchronize
        inputs = each_tensor(lambda tensor: tensor.to(self._device), self._inputs)

        def run(_: object) -> Any:
            call(model, inputs)
            wait()

        def layer_times() -> list[float]:
            ops = record(model, Inputs(*as_arguments(inputs)), training=False, wait=wait).ops
            starts = [index for index, op in enumerate(ops) if op.name in LAYERS]
            return list(np.add.reduceat([op.seconds for op in ops], [0, *starts[1:]]))

        yield run, lambda: list(np.min([layer_times() for _ in range(_PROFILED_CALLS // 2)], axis=0))


def _nearest(choices: Sequence[int], size: float) -> int:
    return min(choices, key=lambda choice: abs(choice - size))


def _curve(points: Mapping[int, list[float]]) -> Callable[[int], float]:
    """From a layer's FLOPs to its time. Only removing the layer saves the time that is left at its narrowest."""
    flops = np.array(sorted(points), dtype=float)
    times = np.minimum.accumulate([min(points[each]) for each in sorted(points, reverse=True)])[::-1]
    measured, slope = (1 - _BY_FLOPS) * times, _BY_FLOPS * times[-1] / max(flops[-1], 1)
    return cache(lambda count: float(np.interp(count, flops, measured)) + slope * count if count else 0.0)
