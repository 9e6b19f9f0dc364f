"""The real checks, on a simulated NPU with several faults at once."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, needs_simulation

FAULTS = "tf32,wrong_bfloat16_gradient,nan_in_float16,blind_to_overflow,raises_in_crop,killed_in_baddbmm"
CAUSES = {
    "kernels.bfloat16": "weight gradient of 3x3 convolution",
    "kernels.float16": "output of linear (contiguous) is not finite",
    "input.resident": "RuntimeError: aten.gather",
    "amp.O1.bfloat16": "At O1 in bfloat16, the run differs from the CPU's",
    "amp.O2.float16": "Training diverged",
    "amp.overflow": "went unnoticed",
    "optimizer.muon": "killed by SIGKILL",
}
# The last runs in a new worker, which begins with a backward pass on the CPU.
HEALTHY = ["versions", "device", "kernels.float32", "input.copied", "input.workers", "amp.O0", "resume"]


@pytest.mark.slow
@needs_simulation
def test_each_fault_fails_the_checks_that_meet_it_and_no_others(run_cli, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path, str(ROOT / "tests/hardware/simulation")])
    monkeypatch.setenv("SIMULATED_NPU_FAULTS", FAULTS)
    run = run_cli("mode=check", f"check.only=[{','.join([*CAUSES, *HEALTHY])}]")
    text = (run.folder / "check.json").read_text()
    results = {result["name"]: result for result in json.loads(text)["checks"]}
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses == dict.fromkeys(CAUSES, "failed") | dict.fromkeys(HEALTHY, "passed"), run.output
    for name, cause in CAUSES.items():
        assert cause in results[name]["message"]
    assert (run.code, run.summary["status"], run.summary["device"]) == (1, "failed", "npu")
    assert "device=auto chose npu:0" in run.output and "Traceback" not in run.output
    assert results["amp.O0"]["weights_error"] > 0.001  # TF32 was felt, and allowed for
    assert "~/ascend/log" in text and f"{Path.home()}/" not in text and str(ROOT) not in text
