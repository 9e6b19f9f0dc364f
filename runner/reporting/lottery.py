"""lottery.png: accuracy against weights remaining."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.ticker import NullLocator

from runner.reporting.canvas import picture
from runner.reporting.records import StageSummary

_CONTROLS = {"reinit": ("re-initialised", "s"), "random": ("random mask", "^")}
_MOST_TICKS = 16


def draw_lottery(path: Path, stages: Sequence[StageSummary]) -> None:
    tickets = [stage for stage in stages if not stage.is_control]
    on_test = all(stage.test_acc1 is not None for stage in stages)

    def points(series: Sequence[StageSummary]) -> tuple[list[float], list[float]]:
        ordered = sorted(series, key=lambda stage: stage.sparsity)
        scores = [stage.test_acc1 if on_test and stage.test_acc1 is not None else stage.val_acc1 for stage in ordered]
        return [100 * (1 - stage.sparsity) for stage in ordered], scores

    with picture(path, 8, 4.8) as figure:
        axes = figure.subplots(gridspec_kw={"left": 0.09, "right": 0.98, "bottom": 0.11, "top": 0.92})
        remaining, scores = points(tickets)
        axes.plot(remaining, scores, marker="o", label="winning ticket")
        for kind, (label, marker) in _CONTROLS.items():
            if controls := [stage for stage in stages if stage.is_control and stage.name.startswith(kind)]:
                axes.plot(*points(controls), marker=marker, linestyle="--", label=label)
        axes.axhline(scores[0], color="0.4", linestyle=":", label="dense")
        axes.set_xscale("log")
        axes.invert_xaxis()
        ticks = remaining[:: -(-len(remaining) // _MOST_TICKS)]
        axes.set_xticks(ticks, [f"{tick:.{3 if tick >= 10 else 2}g}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(title="Accuracy at the end of each round", xlabel="weights remaining (%)")
        axes.set_ylabel(f"{'test' if on_test else 'validation'} accuracy (%)")
        axes.legend()
