"""What only an NPU has, through the command line. These run under `pytest --device npu` or `--device simulated`."""

import pytest

from tests.hardware.runs import (
    ANY_MODEL,
    MIDDLE_STEP,
    OWN_PROJECT,
    SHORT,
    STRATEGIES,
    assert_mostly_close,
    completed,
    interrupted,
    stopping_at,
)
from tests.support import Run, start_process

pytestmark = pytest.mark.usefixtures("needs_npu")


@pytest.mark.parametrize(
    ("kind", "strategy", "level"),
    [
        ("sgd", "width", "O2"),
        pytest.param("sgd", "prune", "O0", marks=pytest.mark.slow),
        pytest.param("adam", "depth", "O2", marks=pytest.mark.slow),
        pytest.param("adam", "channels", "O2", marks=pytest.mark.slow),
        pytest.param("adam", "width", "O0", marks=pytest.mark.slow),
    ],
)
def test_a_fused_optimizer_follows_its_twin_through_stages_and_resume(run_cli, is_simulated, kind, strategy, level):
    overrides = (*SHORT, *STRATEGIES[strategy], "device=npu", f"amp={level}", "optimizer.lr=0.002")
    overrides += () if strategy == "depth" else ("model.blocks=1",)
    twin = completed(run_cli(*overrides, f"optimizer={kind}")).checkpoint()
    with stopping_at(MIDDLE_STEP):
        stopped = interrupted(run_cli(*overrides, f"optimizer=npu_fused_{kind}"), MIDDLE_STEP)
    fused = completed(run_cli(f"resume={stopped.folder}")).checkpoint()
    assert_mostly_close(fused["state_dict"], twin["state_dict"], 1e-4 if is_simulated else 5e-3)
    steps = [{name: state.get("step") for name, state in run["optimizer"]["state"].items()} for run in (fused, twin)]
    assert steps[0] == steps[1]


@pytest.mark.slow
def test_a_run_moves_from_the_npu_to_the_cpu_and_back(run_cli, is_simulated):
    overrides = (*SHORT, *STRATEGIES["depth"], "ema.decay=0.5", "amp.loss_scale=dynamic")
    on_cpu = completed(run_cli(*overrides))
    with stopping_at(1):
        folder = interrupted(run_cli(*overrides, "device=npu", "optimizer=npu_fused_sgd"), 1).folder
    with stopping_at(MIDDLE_STEP):
        assert interrupted(run_cli(f"resume={folder}", "device=cpu", "optimizer=sgd"), 3).summary["device"] == "cpu"
    moved = completed(run_cli(f"resume={folder}", "device=npu", "optimizer=npu_fused_sgd"))
    assert moved.summary["device"] == "npu"
    for part in ("state_dict", "ema"):
        assert_mostly_close(moved.checkpoint()[part], on_cpu.checkpoint()[part], 1e-4 if is_simulated else 1e-2)


@pytest.mark.slow
def test_device_id_chooses_the_card_and_the_index_wins(run_cli, opened, monkeypatch):
    last = opened.api.device_count() - 1
    brief = (*ANY_MODEL, "model=toy", "epochs=1", "device=npu")
    monkeypatch.setenv("DEVICE_ID", str(last))
    run = completed(run_cli(*brief))
    assert f"Device: npu:{last} (" in run.output
    assert run.summary["peak_memory_bytes"] > 0 and "torch_npu" in run.summary["versions"]
    assert "Device: npu:0 (" in completed(run_cli(*brief, "device.index=0")).output
    for value, cause in [("first", "is not a card's number"), (str(last + 1), f"the machine has {last + 1}")]:
        monkeypatch.setenv("DEVICE_ID", value)
        refused = run_cli(*brief)
        assert refused.code == 1 and cause in refused.output


def run_in_new_process(*arguments):
    process = start_process(*arguments)
    output = process.communicate()[0]
    assert process.returncode == 0, output


@pytest.mark.parametrize("level", [pytest.param("O0", marks=pytest.mark.slow), "O1"])
def test_a_model_that_hard_codes_cuda_trains_on_the_npu(tmp_path, level):
    """In a process of its own, since transfer_to_npu cannot be undone."""
    overrides = ("model=hard_codes_cuda", "device=npu", "device.transfer_to_npu=true", f"amp={level}", "sparse=prune")
    run_in_new_process(*OWN_PROJECT, *ANY_MODEL, *overrides, f"hydra.run.dir={tmp_path}")
    run = completed(Run(0, "", tmp_path))
    assert (run.summary["device"], run.summary["params"]) == ("npu", 193 * 16 + 17 * 10)
    assert run.summary["sparsity"] == pytest.approx(0.9, abs=1e-3)


@pytest.mark.slow
def test_a_sweep_may_reach_the_npu_after_a_job_on_the_cpu(tmp_path, is_simulated):
    run_in_new_process("-m", *ANY_MODEL, "model=toy", "epochs=1", "device=cpu,npu", f"hydra.sweep.dir={tmp_path}")
    cpu, npu = (Run(0, "", path.parent).summary for path in sorted(tmp_path.glob("*/checkpoint.pth.tar")))
    assert (cpu["device"], npu["device"]) == ("cpu", "npu")
    assert npu["val_loss"] == pytest.approx(cpu["val_loss"], rel=1e-4 if is_simulated else 1e-2)
