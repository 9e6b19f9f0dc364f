"""lottery.png: accuracy against weights remaining."""

from collections.abc import Sequence
from typing import Any

from runner.reporting.figures import Figures, metrics_of

_CONTROLS = {"reinit": ("re-initialised", "s"), "random": ("random mask", "^")}
_MOST_TICKS = 16


def draw_lottery(figure: Any, summary: Figures) -> None:
    stages, headline = summary["stages"], metrics_of(summary)[0]
    on_test = all(stage[f"test_{headline.name}"] is not None for stage in stages)

    def points(series: Sequence[Figures]) -> tuple[list[float], list[float]]:
        ordered = sorted(series, key=lambda stage: stage["sparsity"])
        scores = [stage[f"test_{headline.name}" if on_test else headline.key] for stage in ordered]
        return [100 * (1 - stage["sparsity"]) for stage in ordered], scores

    axes = figure.subplots(gridspec_kw={"left": 0.09, "right": 0.98, "bottom": 0.11, "top": 0.92})
    remaining, scores = points([stage for stage in stages if not stage["is_control"]])
    axes.plot(remaining, scores, marker="o", label="winning ticket")
    for kind, (label, marker) in _CONTROLS.items():
        if controls := [stage for stage in stages if stage["is_control"] and stage["name"].startswith(kind)]:
            axes.plot(*points(controls), marker=marker, linestyle="--", label=label)
    axes.axhline(scores[0], color="0.4", linestyle=":", label="dense")
    axes.set_xscale("log")
    axes.invert_xaxis()
    ticks = remaining[:: -(-len(remaining) // _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{tick:.{3 if tick >= 10 else 2}g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(title="At the end of each round", xlabel="weights remaining (%)")
    axes.set_ylabel(f"{'test' if on_test else 'validation'} {headline.axis_title}")
    axes.legend()
