"""Accuracy against latency for fine-tuned ResNets: cut by us, cut by Torch-Pruning, or given smaller images."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Result, output_of, save_table
from runner.config.overrides import quote_literal
from runner.reporting.plotting import colours, picture

MODELS = {"ResNet-18": "resnet18.a1_in1k", "ResNet-50": "resnet50.a1_in1k"}
OTHERS = "mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
PIXELS, SMALLER, SPEEDUPS = 128, (96, 64), (2, 3)
# One epoch leaves no checkpoint to choose, so the validation images serve as a test.
_LENGTH = "epochs=1"
# Its cuts start further off, and on held-out training images did best with a higher rate and new statistics.
_THEIR_RECOVERY = "preset=recovery", "batch_size=32", "freeze_norm_stats=false", "optimizer.lr=0.007"
_HEADER = ["model", "method", "setting", "top1", "ms", "int8_top1", "int8_ms", "mflop", "train_seconds", "tflop"]


def channels(bench: Bench) -> None:
    """ResNet-18 and ResNet-50 on Imagenette: sparse.speedup beside Torch-Pruning, smaller images and int8."""
    runs = {(model, *row): result for model in MODELS for row, result in contenders(bench, model)}
    files = [_folder(bench, *row) / "export" / name for row in runs for name in ("model.onnx", "model.int8.onnx")]
    times, rows = iter(latencies(files)), []
    for row, run in runs.items():
        figures = [text for file in run["exports"] for text in (f"{file['val_acc1']:.2f}", f"{next(times):.3f}")]
        cost = f"{run['flops'] / 1e6:.0f}", f"{run['train_seconds']:.0f}", f"{run['train_flops'] / 1e12:.1f}"
        rows.append([*row, *figures, *cost])
    save_table(bench, "channels", _HEADER, rows)
    draw(bench.out / "channels.csv", bench.out / "channels.png")


def speedups(bench: Bench) -> None:
    """Whether a MobileNet, a ConvNeXt and a ViT get the speed-up that was asked for. They are cut, and not trained."""
    rows = []
    for name in OTHERS:
        start, files = (*_start(bench, name, PIXELS), "steps=1", "limit_val_batches=1"), []
        for cut in ((), *(("sparse=channels", f"sparse.speedup={times}") for times in SPEEDUPS)):
            folder = _folder(bench, name, *cut)
            bench.runner(*start, *cut, seed=0, keep=folder)
            _export(bench, folder, (*start, *cut), "export.formats=[onnx]", "export.val_samples=0")
            files.append(folder / "export" / "model.onnx")
        uncut, *cuts = latencies(files)
        rows += [[name, str(times), f"{uncut / own:.2f}"] for times, own in zip(SPEEDUPS, cuts, strict=True)]
    save_table(bench, "speedups", ["model", "asked", "measured"], rows)


def contenders(bench: Bench, model: str) -> Iterator[tuple[tuple[str, str], Result]]:
    def run(method: str, setting: str, *settings: str) -> tuple[tuple[str, str], Result]:
        folder = _folder(bench, model, method, setting)
        result = bench.runner(*settings, _LENGTH, seed=0, keep=folder)
        files = _export(bench, folder, settings, "export.formats=[onnx,onnx_int8]", "export.val_samples=10000")
        return (method, setting), result | {"exports": files["exports"]}

    for pixels in (PIXELS, *SMALLER):
        yield run("uncut", f"{pixels} px", *_start(bench, MODELS[model], pixels))
    uncut = _folder(bench, model, "uncut", f"{PIXELS} px")
    for times in SPEEDUPS:
        row, ours = run("sparse.speedup", f"{times}x", _weights(uncut), "sparse=channels", f"sparse.speedup={times}")
        yield row, ours
        theirs, like = _folder(bench, model, f"{times}x").with_suffix(".pt"), _folder(bench, model, *row)
        if not (bench.reuse and theirs.exists()):
            paths = uncut, bench.imagenette / "train", like / "export" / "model.onnx", theirs
            bench.show("torch_pruning_cut", *map(str, paths))
        yield run("Torch-Pruning", f"{times}x", _weights(theirs), *_THEIR_RECOVERY)


def latencies(files: list[Path]) -> list[float]:
    return json.loads(output_of("time_onnx", *map(str, files)))


def _start(bench: Bench, name: str, pixels: int) -> tuple[str, ...]:
    data = "dataset=folder", f"dataset.root={quote_literal(str(bench.imagenette))}", f"dataset.image_size={pixels}"
    return *data, "model=timm", f"model.name={name}", "model.pretrained=true"


def _export(bench: Bench, folder: Path, made_by: tuple[str, ...], *settings: str) -> Result:
    last = _weights(folder / "checkpoint.pth.tar")
    return bench.runner("mode=export", last, *settings, seed=0, keep=folder / "export", of=made_by)


def _weights(path: Path) -> str:
    return f"weights={quote_literal(str(path))}"


def _folder(bench: Bench, *names: str) -> Path:
    return bench.out.absolute() / "channels" / "_".join(names).translate(str.maketrans(" .=", "___"))


def draw(table: Path, path: Path) -> None:
    rows = list(csv.DictReader(table.read_text().splitlines()))
    labels = {"uncut": "smaller images", "sparse.speedup": "sparse.speedup", "Torch-Pruning": "Torch-Pruning"}
    with picture(path, 9, 4.2) as figure:
        for axes, model in zip(figure.subplots(1, len(MODELS), sharey=True), MODELS, strict=True):
            uncut, *others = (row for row in rows if row["model"] == model)
            for colour, (method, label) in zip(colours(len(labels)), labels.items(), strict=True):
                line = [uncut, *(row for row in others if row["method"] == method)]
                for kind, style, name in (("", "o-", label), ("int8_", "s:", f"{label}, int8")):
                    points = ([float(row[kind + key]) for row in line] for key in ("ms", "top1"))
                    axes.plot(*points, style, color=colour, label=name)
            axes.set(title=f"{model} on Imagenette", xlabel="ms for one image in onnxruntime", xlim=(0, None))
        figure.axes[0].set_ylabel("top-1 (%)")
        axes.legend(loc="lower right")
        figure.tight_layout()
