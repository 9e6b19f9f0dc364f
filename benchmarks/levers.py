"""What each lever adds, in a third of the time of 16 epochs of SGD."""

from benchmarks.convnets import DEEP, MUON, SGD, STEPS_PER_EPOCH, WIDE, Settings, outcome, train
from benchmarks.harness import Bench, print_table

REFERENCE = "SGD, 16 epochs"
_THIRD = 16 * STEPS_PER_EPOCH // 3
_MUON = (*MUON, "optimizer.lr=0.03", f"steps={round(0.97 * _THIRD)}")  # its step takes about 3% longer
_UNPADDED = (*_MUON, "dataset.augment.padding=0")
_CROPS = (*_UNPADDED, "sparse=resolution", "sparse.shrink=crop", "sparse.image_sizes=[24,32]", "sparse.full_share=0.4")
_SHALLOW = ("sparse=compound", "sparse.widths=[1,1,1]", "sparse.depths=[0.5,0.5,1]", "sparse.image_sizes=[24,32,32]")

# Each row adds to the one before. Where steps are cheaper, there are as many as fill the same time on a CPU.
_ROWS: dict[str, Settings] = {
    REFERENCE: (*SGD, "epochs=16"),
    "SGD": (*SGD, f"steps={_THIRD}"),
    "Muon": (*_MUON, "scheduler=linear"),
    "a plateau": _MUON,
    "no padding": _UNPADDED,
    "small crops first": (*_CROPS, "steps=1150"),
}
_DEEP_ROWS = {label: _ROWS[label] for label in (REFERENCE, "SGD", "a plateau", "small crops first")} | {
    "half the depth until the end": (*_CROPS, *_SHALLOW, "sparse.epochs_each_stage=[6,4,-1]", "steps=1830")
}


def levers(bench: Bench) -> None:
    """Muon, the plateau, less augmentation, small crops and depth growth, one after another."""
    for name, model, rows in (("wide", WIDE, _ROWS), ("deep", DEEP, _DEEP_ROWS)):
        contenders = {label: train(bench, *settings, *model) for label, settings in rows.items()}
        results = bench.alternate(f"levers_{name}", contenders, slow=list(contenders)[:-1])
        header = ["Run", "Test top-1", "By seed", "Seconds", "TFLOP"]
        print_table(f"The {name} convnet", header, [[label, *outcome(runs)] for label, runs in results.items()])
