"""Runs the device tests on the simulated NPU. A device cannot be unregistered, so they get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hardware.runs import ANY_MODEL
from tests.support import ROOT, Run, needs_simulation

pytestmark = needs_simulation

HERE = Path(__file__).parent
PYTHONPATH = os.pathsep.join([str(HERE / "simulation"), str(ROOT)])
# Every strategy and every level, in pairs that test_npu_runs.py does not train.
PAIRS = ("width-O1", "depth-O3", "compound-O0", "prune-O2", "lottery-O3")


def test_the_device_tests_pass_on_the_simulated_npu(tmp_path):
    selection = ["-k", " or ".join(["not trains_at_a_level", *PAIRS])]
    paths = [".", *map(str, HERE.parent.glob("sparse/pruning/test_rigl_*.py"))]
    plugins = ["-p", "no:cacheprovider", "-p", "tests.quick_hydra"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *paths, "--device=npu", "-v", *selection, *plugins, f"--basetemp={tmp_path}"],
        cwd=HERE,
        env=os.environ | {"PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"[{pair}] PASSED" in result.stdout for pair in PAIRS), result.stdout


def test_a_sweep_may_reach_the_npu_after_a_job_on_the_cpu(tmp_path):
    arguments = ["-m", *ANY_MODEL, "model=toy", "epochs=1", "device=cpu,npu", f"hydra.sweep.dir={tmp_path / 'sweep'}"]
    result = subprocess.run(
        [sys.executable, "-m", "runner", *arguments],
        env=os.environ | {"PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    cpu, npu = (Run(0, "", path.parent).summary for path in sorted(tmp_path.glob("sweep/*/checkpoint.pth.tar")))
    assert (cpu["device"], npu["device"]) == ("cpu", "npu")
    assert npu["val_loss"] == pytest.approx(cpu["val_loss"], rel=1e-4)
