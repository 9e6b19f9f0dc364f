"""Times models against each other, on a machine whose speed may change at any moment."""

import statistics
from collections.abc import Iterable
from time import perf_counter

import torch
from torch import nn

from runner.utils.model_calls import ModelInputs
from runner.weights.signature import Runtime

_FEWEST_TURNS, _MOST_TURNS = 5, 100
_TURN_SECONDS = 0.02  # several of a scheduler's slices, or a quick model would slip between another program's


def latencies_ms(runs: Iterable[Runtime], inputs: ModelInputs, seconds_each: float = 0.5) -> dict[Runtime, float]:
    """They take turns, and each is compared with the first in the same turn, so a slow spell changes no ratio."""
    seconds: dict[Runtime, list[float]] = {run: [] for run in runs}
    deadline = perf_counter() + seconds_each * len(seconds)
    for turn in range(1, _MOST_TURNS + 1):
        for run, times in seconds.items():
            run(inputs)  # it brings the weights back into the cache
            start, calls = perf_counter(), 0
            while not calls or perf_counter() - start < _TURN_SECONDS:
                run(inputs)
                calls += 1
            times.append((perf_counter() - start) / calls)
        if turn >= _FEWEST_TURNS and perf_counter() > deadline:
            break
    first = next(iter(seconds.values()))
    ratios = {run: [own / base for own, base in zip(times, first, strict=True)] for run, times in seconds.items()}
    return {run: 1000 * statistics.median(first) * statistics.median(each) for run, each in ratios.items()}


@torch.no_grad()
def with_noise(model: nn.Module) -> nn.Module:
    """Fills a model that is only to be timed. A new one has layers of zeros, which an exporter stores just once."""
    generator = torch.Generator().manual_seed(0)
    for weight in filter(torch.is_floating_point, model.parameters()):
        bound = (3 * len(weight) / weight.numel()) ** 0.5 if weight.ndim > 1 and weight.numel() else 0.5
        weight.uniform_(-bound if weight.ndim > 1 else bound / 2, bound, generator=generator)
    return model.eval()
