"""Accuracy against latency for a CIFAR-10 ResNet-20 with channels removed, beside Torch-Pruning and two controls."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import runner
from benchmarks.convnets import MUON, STEPS_PER_EPOCH, forward_flops, train
from benchmarks.harness import Bench, Result, print_table
from runner.config.overrides import quote_literal
from runner.reporting.plotting import colours, picture

DENSE_EPOCHS, RECOVERY_EPOCHS = 8, 3
NARROW_WIDTHS = {0.5: 11, 0.25: 8}  # by share of the FLOPs; the dense model has 16
_PROBE_STEPS = 40
_ROUNDS, _CALLS = 100, 10

Row = tuple[str, float]  # the method, and its share of the FLOPs


def channels(bench: Bench) -> None:
    """ResNet-20 at half and a quarter of its FLOPs: ours, Torch-Pruning's, and a narrow one from scratch."""
    runs: dict[Row, list[Result]] = {}
    for seed in range(bench.repeats):
        for row, contender in _contenders(bench, seed).items():
            runs.setdefault(row, []).append(contender(seed=seed, keep=_folder(bench, row, seed)))
    latencies = _latencies({row: _exported(bench, _folder(bench, row, 0)) for row in runs})
    dense = next(iter(runs))
    flops = {row: forward_flops(runner.load_model(_folder(bench, row, 0) / "checkpoint.pth.tar")) for row in runs}
    rows = [
        [
            row[0],
            f"{100 * flops[row] / flops[dense]:.1f}",
            f"{results[0]['params']:,}",
            *(", ".join(f"{run[key]:.2f}" for run in results) for key in ("val_acc1", "test_acc1")),
            f"{latencies[row]:.3f}",
            f"{latencies[dense] / latencies[row]:.2f}",
            f"{min(run['train_seconds'] for run in results):.0f}",
            f"{results[0]['train_flops'] / 1e12:.1f}",
        ]
        for row, results in runs.items()
    ]
    header = ["Method", "FLOPs, %", "Parameters", "Validation", "Test", "Latency, ms", "Speed-up", "Seconds", "TFLOP"]
    print_table("ResNet-20 on CIFAR-10", header, rows)
    scores = {row: statistics.fmean(run["test_acc1"] for run in results) for row, results in runs.items()}
    draw(bench.out / "channels.png", latencies, scores)


def _contenders(bench: Bench, seed: int) -> dict[Row, Callable[..., Result]]:
    """In the order to run them: later ones read the earlier ones' folders."""
    resnet = partial(train, bench, *MUON, "model=resnet20")
    recover = partial(resnet, f"epochs={RECOVERY_EPOCHS}")
    trained = _folder(bench, ("dense", 1), seed) / "checkpoint.pth.tar"
    source = quote_literal(str(trained))

    def theirs(share: float, *flags: str, seed: int, keep: Path) -> Result:
        cut = keep.with_name(f"{keep.name}.pt")
        bench.show("torch_pruning_cut", str(trained), str(cut), f"--share={share}", *flags)
        return recover(f"weights={quote_literal(str(cut))}")(seed=seed, keep=keep)

    def narrow(share: float, *, seed: int, keep: Path) -> Result:
        """For the time of the dense run and the recovery together, going by steps that are timed back to back."""
        cut = f"weights={quote_literal(str(_folder(bench, ('channels', share), seed)))}"
        own, probe = f"model.width={NARROW_WIDTHS[share]}", (f"steps={_PROBE_STEPS}", "limit_val_batches=1")
        dense_time, cut_time, own_time = (resnet(*it, *probe)(seed=seed)["train_seconds"] for it in ([], [cut], [own]))
        epochs = (DENSE_EPOCHS * dense_time + RECOVERY_EPOCHS * cut_time) / own_time
        return resnet(own, f"steps={round(epochs * STEPS_PER_EPOCH)}")(seed=seed, keep=keep)

    def ours(share: float, *settings: str) -> Callable[..., Result]:
        return recover(f"weights={source}", "sparse=channels", f"sparse.flops={share}", *settings)

    teacher = ("task=distillation", f"task.teacher={source}")
    contenders = {("dense", 1.0): resnet(f"epochs={DENSE_EPOCHS}")}
    for share in NARROW_WIDTHS:
        contenders |= {
            ("channels", share): ours(share),
            ("channels, with the teacher", share): ours(share, *teacher),
            ("Torch-Pruning", share): partial(theirs, share),
            ("Torch-Pruning, multiples of 8", share): partial(theirs, share, "--multiple=8"),
        }
    return contenders | {("narrow, from scratch", share): partial(narrow, share) for share in NARROW_WIDTHS}


def _folder(bench: Bench, row: Row, seed: int) -> Path:
    return bench.out.absolute() / "channels" / f"{row[0].replace(',', '').replace(' ', '_')}_{row[1]:g}_{seed}"


def _exported(bench: Bench, folder: Path) -> Path:
    weights = f"weights={quote_literal(str(folder / 'checkpoint.pth.tar'))}"
    bench.runner("mode=export", weights, "export.formats=[onnx]", "limit_val_batches=1", seed=0, keep=folder / "export")
    return folder / "export" / "model.onnx"


def _latencies(files: dict[Row, Path]) -> dict[Row, float]:
    """Milliseconds for one image on one thread. The models take turns, so that drift meets them all alike."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    sessions = {row: onnxruntime.InferenceSession(str(path), settings) for row, path in files.items()}
    feed = {"images": np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)}
    times: dict[Row, list[float]] = {row: [] for row in files}
    for _ in range(_ROUNDS):
        for row, session in sessions.items():
            for _ in range(_CALLS):
                start = time.perf_counter()
                session.run(None, feed)
                times[row].append(time.perf_counter() - start)
    return {row: 1000 * statistics.median(each) for row, each in times.items()}


def draw(path: Path, latencies: dict[Row, float], scores: dict[Row, float]) -> None:
    methods = list(dict.fromkeys(method for method, _ in scores))
    with picture(path, 8, 4.2) as figure:
        axes = figure.subplots()
        for colour, method in zip(colours(len(methods)), methods, strict=True):
            rows = [row for row in scores if row[0] == method]
            axes.plot([latencies[row] for row in rows], [scores[row] for row in rows], "o-", color=colour, label=method)
        axes.set(xlabel="latency in onnxruntime (ms for one image, one thread)", ylabel="test top-1 (%)")
        axes.set_title("ResNet-20 on CIFAR-10; a line joins a quarter of the FLOPs and a half")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        figure.tight_layout()
