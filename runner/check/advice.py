"""The table of timings, and what they mean for the user's settings."""

from collections.abc import Iterator

from runner.check.outcome import Figures
from runner.check.session import Hardware
from runner.reporting.tables import format_table

_CLEAR_GAIN = 1.1  # timings this short differ by several percent from run to run
_LEAST_GAIN_FROM_GROWTH = 1.5


def speed_table(timings: list[Figures]) -> str:
    rows = []
    for timing in timings:
        plain = timing["stages"][-1] | {"width": "full, plain script", "step_seconds": timing["plain_step_seconds"]}
        for stage in (*timing["stages"], plain):
            flops, seconds, batch_size = stage["step_flops"], stage["step_seconds"], timing["batch_size"]
            setting = timing["dtype"], timing["layout"], stage["width"], str(timing["image_size"]), str(batch_size)
            speed = f"{1000 * seconds:,.1f} ms", f"{flops / 1e9:,.2f}", f"{batch_size / seconds:,.1f}"
            rows.append([*setting, *speed])
    return format_table(["type", "layout", "ResNet-50's width", "image", "batch", "step", "GFLOPs", "images/s"], rows)


def advice(timings: list[Figures], hardware: Hardware) -> Iterator[str]:
    if not timings:
        return
    # After a restart, or when memory has run out, sizes may differ, and such timings do not compare.
    alike = [it for it in timings if all(it[key] == timings[0][key] for key in ("batch_size", "image_size"))]
    usual_type, usual_layout = (*hardware.fast_types, "float32")[0], hardware.layouts[0]
    usual = next((it for it in alike if (it["dtype"], it["layout"]) == (usual_type, usual_layout)), None)
    best = min(alike, key=_full_seconds)
    if usual and (gain := _full_seconds(usual) / _full_seconds(best)) > _CLEAR_GAIN:
        settings = [f"amp.dtype={best['dtype']}"] * (best["dtype"] != usual_type)
        settings += [f"device.channels_last={usual_layout == 'contiguous'}".lower()] * (best["layout"] != usual_layout)
        yield f"{' '.join(settings)} is {gain:.2f} times as fast as the default, {usual_type} and {usual_layout}."
    quarter = best["stages"][0]
    if (gain := _full_seconds(best) / quarter["step_seconds"]) < _LEAST_GAIN_FROM_GROWTH:
        share = quarter["step_flops"] / best["stages"][-1]["step_flops"]
        yield (
            f"A quarter of the width has {share:.0%} of the FLOPs but takes {1 / gain:.0%} of the time, so at this "
            "batch size growth in width saves little. Try larger sparse.batch_sizes, or sparse=depth, with mode=plan."
        )
    if (loss := _full_seconds(best) / min(it["plain_step_seconds"] for it in alike)) > _CLEAR_GAIN:
        yield f"The runner's step takes {loss:.2f} times as long as the plain script's. Please report that."
    if timings[0]["image_size"] < 224:
        yield "The timed images are smaller than ImageNet's 224 pixels, which would take too long on this device."


def _full_seconds(timing: Figures) -> float:
    return timing["stages"][-1]["step_seconds"]
