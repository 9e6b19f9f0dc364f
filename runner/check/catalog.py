"""Every check, in the order in which they run."""

from dataclasses import dataclass

from runner.config.groups import STRATEGIES
from runner.utils.patterns import matches, require_matches

HALF_TYPES = ("bfloat16", "float16")
LAYOUTS = ("channels_last", "contiguous")
ALWAYS_RUN = ("versions", "device")

# Three stages or epochs each, and every level under both growth and pruning.
GROWTH = "sparse.epochs_each_stage=[1,1,-1]"
_STRATEGY_SETTINGS = {
    "width": f"amp=O2 {GROWTH} ema.decay=0.5",
    "depth": f"amp=O1 {GROWTH} model.blocks=4",
    "compound": f"amp=O3 {GROWTH}",
    "resolution": f"amp=O0 {GROWTH} sparse.image_sizes=[8,12,16] accumulate=2 clip_grad_norm=1",
    "prune": "amp=O3 sparse.sparsity=0.5 sparse.start_epoch=1 sparse.end_epoch=2",
    "channels": "amp=O0 sparse.start_epoch=1 sparse.flops=0.7",
    "lottery": "amp=O2 sparse.rounds=2 epochs=1",
    "rigl": "amp=O1 sparse.sparsity=0.5 sparse.every=3 sparse.drop_fraction=0.1",
}
_OPTIMIZER_SETTINGS = {
    "adam": "amp=O0 optimizer.lr=0.002",
    "adamw": "amp=O2 optimizer.lr=0.002",
    "muon": "amp=O0 optimizer.lr=0.005",
    # These lay their tensors out once, so they must also come through growth.
    "npu_fused_sgd": f"amp=O2 sparse=width {GROWTH}",
    "npu_fused_adam": f"amp=O0 optimizer.lr=0.002 sparse=width {GROWTH}",
}


@dataclass(frozen=True)
class Check:
    function: str  # `module:name`. It is called with the session and the arguments
    arguments: tuple[str, ...] = ()
    needs_free_cards: bool = False  # a card in exclusive mode serves one process at a time


def _training(settings: str) -> Check:
    return Check(f"{__package__}.comparisons:check_training", tuple(settings.split()))


CHECKS = {
    "versions": Check(f"{__package__}.versions:check_versions"),
    "device": Check(f"{__package__}.device:check_device"),
    **{f"kernels.{name}": Check(f"{__package__}.kernels:check_kernels", (name,)) for name in ("float32", *HALF_TYPES)},
    **{
        f"input.{path}": Check(f"{__package__}.inputs:check_input", (path,))
        for path in ("resident", "copied", "workers")
    },
    "amp.O0": _training("amp=O0"),
    **{
        f"amp.{level}.{name}": _training(f"amp={level} amp.dtype={name}")
        for level in ("O1", "O2", "O3")
        for name in HALF_TYPES
    },
    "amp.auto": _training("amp=auto"),
    "amp.overflow": Check(f"{__package__}.overflow:check_overflow"),
    **{
        f"sparse.{kind}": _training(f"sparse={kind} {_STRATEGY_SETTINGS.get(kind, 'amp=O0')}")
        for kind in STRATEGIES
        if kind != "none"  # the amp checks have it
    },
    **{f"optimizer.{kind}": _training(f"optimizer={kind} {rest}") for kind, rest in _OPTIMIZER_SETTINGS.items()},
    "resume": Check(f"{__package__}.comparisons:check_resume"),
    **{
        f"speed.{name}.{layout}": Check(f"{__package__}.speed:check_speed", (name, layout))
        for layout in LAYOUTS
        for name in (*HALF_TYPES, "float32")
    },
    "ranks": Check(f"{__package__}.comparisons:check_ranks", needs_free_cards=True),
}


def chosen_checks(only: tuple[str, ...] | str) -> list[str]:
    patterns = (only,) if isinstance(only, str) else only or ("*",)
    families = [name.partition(".")[0] for name in CHECKS]
    require_matches("check.only", patterns, [*families, *CHECKS], "check")
    return [name for name in CHECKS if any(matches(name, pattern) for pattern in (*ALWAYS_RUN, *patterns))]
