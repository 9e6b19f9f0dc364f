from pathlib import Path

from tests.support import TINY

PROJECT = ("--config-dir", str(Path(__file__).with_name("project")))
SUMS = (*PROJECT, "task=regression", "model=adder", "dataset=sums", "batch_size=5", "epochs=2", "device=cpu", "amp=O0")
LENET = (*(override for override in TINY if not override.startswith("model.")), "model=lenet300", "optimizer.lr=0.01")


def column(run, name):
    return [float(row[name]) for row in run.metrics]
