"""Tests that set or read the simulated chip's state. They run under `pytest --device simulated`."""

import pytest
import torch

from runner.data.source import Feed
from runner.errors import UserError
from runner.hardware.devices import NpuDevice, open_device
from runner.hardware.options import DeviceOptions
from tests.data.kit import CPU, joined, load
from tests.hardware.kit import Dot, engine_for, step_with_gradient
from tests.hardware.runs import (
    ANY_MODEL,
    MIDDLE_STEP,
    OWN_PROJECT,
    SHORT,
    STRATEGIES,
    completed,
    interrupted,
    stopping_at,
)

pytestmark = pytest.mark.usefixtures("chip")


def test_the_simulation_refuses_what_the_hardware_does():
    images = torch.ones(2, 3, 4, 4).to("npu")
    with pytest.raises(RuntimeError, match=r"no torch\.float64"):
        images.double()
    with pytest.raises(RuntimeError, match="no channels_last"):
        images.contiguous(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="same device"):
        images + torch.ones(4)


def test_opening_the_device_turns_jit_compilation_and_private_layouts_off(chip):
    chip.jit_compile = torch.npu.config.allow_internal_format = True
    open_device(DeviceOptions(kind="npu"))
    assert (chip.jit_compile, torch.npu.config.allow_internal_format) == (False, False)


def test_each_rank_takes_the_next_card(chip, monkeypatch):
    chip.cards = 4
    monkeypatch.setenv("DEVICE_ID", "2")
    open_device(DeviceOptions(kind="npu"), local_rank=1, local_world_size=2)
    assert chip.current == 3
    with pytest.raises(UserError, match="needs npu:2 to npu:4, and the machine has 4"):
        open_device(DeviceOptions(kind="npu"), local_rank=0, local_world_size=3)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_old_chips_overflow_flag_skips_the_step(chip, level):
    chip.is_old = True
    engine = engine_for(Dot(1.0), open_device(DeviceOptions(kind="npu")), level)
    step_with_gradient(engine, 0.25)  # the loss scale, 2^16, is itself beyond float16, and saturates
    assert (engine.weights()["weight"].item(), engine.skipped_steps, engine.loss_scale) == (1, 1, 2**15)
    step_with_gradient(engine, 0.25)
    assert (engine.weights()["weight"].item(), engine.skipped_steps) == (0.75, 1)


def test_an_old_chip_trains_in_float16_and_refuses_bfloat16(chip, run_cli):
    chip.is_old = True
    run = completed(run_cli(*SHORT, *STRATEGIES["prune"], "model.blocks=1", "device=npu", "amp=auto"))
    assert (run.summary["amp"], run.summary["amp_dtype"], run.checkpoint()["scaler"]["dynamic"]) == (
        "O1",
        "float16",
        True,
    )
    refused = run_cli(*SHORT, "device=npu", "amp=O2", "amp.dtype=bfloat16")
    assert refused.code == 1 and "cannot compute in bfloat16" in refused.output


@pytest.mark.slow
def test_dropout_on_the_npu_resumes_exactly(run_cli, assert_repeats):
    overrides = (*OWN_PROJECT, *ANY_MODEL, "model=with_dropout", "device=npu")
    with stopping_at(MIDDLE_STEP):
        stopped = interrupted(run_cli(*overrides), MIDDLE_STEP)
    assert_repeats(completed(run_cli(f"resume={stopped.folder}")), completed(run_cli(*overrides)))


@pytest.mark.parametrize(("asked", "expected"), [(True, [True, True]), (False, [False, False]), (None, [True, False])])
def test_one_setting_governs_reduced_fp32_until_the_device_closes(asked, expected, monkeypatch):
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", False)  # torch_npu's default, which the open fixture changed
    device = open_device(DeviceOptions(kind="npu", tf32=asked))
    assert [torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32] == expected
    device.close()
    assert [torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32] == [True, False]


def test_a_precision_chosen_through_torchs_newer_switch_gets_its_cure(monkeypatch):
    class Taken:
        @property
        def allow_tf32(self):
            raise RuntimeError("you have used a mix of the legacy and new APIs")

    monkeypatch.setattr(NpuDevice, "_tf32_switches", lambda _: [(Taken(), "allow_tf32")])
    with pytest.raises(UserError, match=r"device\.tf32=null"):
        open_device(DeviceOptions(kind="npu", tf32=True))


def test_a_tensor_that_is_on_the_card_already_is_handed_back(opened):
    placed = opened.upload(torch.ones(2))
    assert opened.upload(placed) is placed


@pytest.mark.parametrize(("code", "cure"), [(500001, "keep the PYTHONPATH"), (507033, "npu-smi info")])
def test_a_card_that_does_not_start_gets_its_cure(chip, run_cli, code, cure):
    chip.start_error = f"NPU function error: error code is {code}\n[ERROR] and pages more"
    run = run_cli(*SHORT, "device=npu")
    assert run.code == 1 and str(code) in run.output and cure in run.output
    assert "Traceback" not in run.output and "pages more" not in run.output


@pytest.mark.parametrize("padding", [0, 3])
def test_a_dataset_that_fits_stays_on_the_card_and_gives_the_same_batches(opened, padding):
    augment = {"crop": "padded", "padding": padding, "flip": True}
    data = load(kind="synthetic", image_size=(6, 9), train_samples=20, val_samples=7, val_fraction=0.2, augment=augment)
    sent = []

    def upload(tensor):
        sent.append(tensor.dtype)
        return opened.upload(tensor)

    for room, size, is_resident in ((20 * 6 * 9 * 3, None, True), (20 * 6 * 9 * 3, 4, False), (10**6, 4, True)):
        sent.clear()
        on_card, on_host = Feed(8, opened.torch_device, size, upload=upload, room=room), Feed(8, CPU, size)
        for read in (lambda feed: data.train_batches(feed, 1, 0, 9), lambda feed: data.eval_batches(feed, "val", None)):
            assert all(map(torch.equal, (it.cpu() for it in joined(read(on_card))), joined(read(on_host))))
        assert (torch.uint8 not in sent) == is_resident
