"""Every check, in the order in which they run."""

from typing import NamedTuple

from runner.utils.patterns import matches, require_matches

HALF_TYPES = ("bfloat16", "float16")
LAYOUTS = ("channels_last", "contiguous")
ALWAYS_RUN = ("versions", "device")

# Three stages or epochs each, and every level under both growth and pruning.
GROWTH = "sparse.epochs_each_stage=[1,1,-1]"
_STRATEGIES = {
    "width": f"amp=O2 {GROWTH} ema.decay=0.5",
    "depth": f"amp=O1 {GROWTH} model.blocks=4",
    "compound": f"amp=O3 {GROWTH}",
    "resolution": f"amp=O0 {GROWTH} sparse.image_sizes=[8,12,16] accumulate=2 clip_grad_norm=1",
    "prune": "amp=O3 sparse.sparsity=0.5 sparse.start_epoch=1 sparse.end_epoch=2",
    "channels": "amp=O0 sparse.start_epoch=1 sparse.flops=0.7",
    "lottery": "amp=O2 sparse.rounds=2 epochs=1",
    "rigl": "amp=O1 sparse.sparsity=0.5 sparse.every=3 sparse.drop_fraction=0.1",
}
_OPTIMIZERS = {
    "adam": "amp=O0 optimizer.lr=0.002",
    "adamw": "amp=O2 optimizer.lr=0.002",
    "muon": "amp=O0 optimizer.lr=0.005",
    # These lay their tensors out once, so they must also come through growth.
    "npu_fused_sgd": f"amp=O2 sparse=width {GROWTH}",
    "npu_fused_adam": f"amp=O0 optimizer.lr=0.002 sparse=width {GROWTH}",
}


class Check(NamedTuple):
    function: str  # `module:name`, imported only in the worker. It is called with the session and the arguments
    arguments: tuple[str, ...] = ()


def _check(function: str, arguments: str = "") -> Check:
    return Check(f"{__package__}.{function}", tuple(arguments.split()))


_TRAINING = "training:check_training"
CHECKS = {
    "versions": _check("versions:check_versions"),
    "device": _check("device:check_device"),
    **{f"kernels.{dtype}": _check("device:check_kernels", dtype) for dtype in ("float32", *HALF_TYPES)},
    **{f"input.{path}": _check("device:check_input", path) for path in ("resident", "resized", "copied", "workers")},
    "amp.O0": _check(_TRAINING, "amp=O0"),
    **{
        f"amp.{level}.{dtype}": _check(_TRAINING, f"amp={level} amp.dtype={dtype}")
        for level in ("O1", "O2", "O3")
        for dtype in HALF_TYPES
    },
    "amp.auto": _check(_TRAINING, "amp=auto"),
    "amp.overflow": _check("steps:check_overflow"),
    **{f"sparse.{kind}": _check(_TRAINING, f"sparse={kind} {rest}") for kind, rest in _STRATEGIES.items()},
    **{f"optimizer.{kind}": _check(_TRAINING, f"optimizer={kind} {rest}") for kind, rest in _OPTIMIZERS.items()},
    "resume": _check("training:check_resume"),
    **{
        f"speed.{dtype}.{layout}": _check("steps:check_speed", f"{dtype} {layout}")
        for layout in LAYOUTS
        for dtype in (*HALF_TYPES, "float32")
    },
    "capture": _check("steps:check_capture"),
    "ranks": _check("training:check_ranks"),
}


def chosen_checks(only: tuple[str, ...] | str) -> list[str]:
    patterns = (only,) if isinstance(only, str) else only or ("*",)
    families = [name.partition(".")[0] for name in CHECKS]
    require_matches("check.only", patterns, [*families, *CHECKS], "check")
    return [name for name in CHECKS if any(matches(name, pattern) for pattern in (*ALWAYS_RUN, *patterns))]
