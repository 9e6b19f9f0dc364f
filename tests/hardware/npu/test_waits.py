"""A step never makes the host wait for the card. The simulated chip counts what would."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.hardware.devices import NpuDevice
from runner.training.loop import Trainer
from tests.hardware.runs import SHORT, completed

FOUR_STEPS = (*SHORT, "device=npu", "model.blocks=2", "batch_size=8", "epochs=1")
PADDED = ("dataset.augment.crop=padded", "dataset.augment.padding=2", "dataset.augment.flip=true")
MIXED = tuple(f"dataset.augment.{it}" for it in ("crop=resized", "erasing=0.9", "mixup=1", "cutmix=1"))
HELD_MASKS = ("sparse=prune", "sparse.sparsity=0.5", "sparse.start_epoch=0", "sparse.end_epoch=0")


@pytest.fixture
def like_cuda(chip, monkeypatch):
    chip.like_cuda = True
    for capability in ("has_fused_optimizers", "multiplies_integers", "prefers_channels_last"):
        monkeypatch.setattr(NpuDevice, capability, True)


@pytest.fixture
def waits_of(chip, run_cli, monkeypatch):
    """For a run: what waited from the end of each step to the end of the next, so with the batch's loading."""
    step, by_step = Trainer._step, []

    def noting(self, batch):
        result = step(self, batch)
        by_step.append([*chip.syncs, *chip.blocking_copies])
        chip.syncs, chip.blocking_copies = [], []
        return result

    def run(*settings):
        by_step.clear()
        completed(run_cli(*FOUR_STEPS, *settings))
        return by_step[1:]

    monkeypatch.setattr(Trainer, "_step", noting)
    return run


def test_the_chip_counts_what_would_wait(chip):
    chip.syncs, chip.blocking_copies = [], []
    values = torch.ones(3).pin_memory().to("npu", non_blocking=True)
    (values * 2).sum()
    assert chip.syncs == chip.blocking_copies == []
    torch.ones(3).to("npu", non_blocking=True), torch.ones(3).pin_memory().to("npu"), values[torch.tensor([1])]
    values[0].item(), values.cpu(), values.nonzero(), values[values > 0], torch.npu.synchronize()
    assert (len(chip.syncs), len(chip.blocking_copies)) == (5, 3)


def test_linear_and_matmul_stay_whole_and_have_the_cpus_gradients(chip):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.__name__)
            return operator(*args, **kwargs or {})

    gradients = []
    for device in ("cpu", "npu"):
        torch.manual_seed(0)
        seen, tensors = [], [torch.randn(shape).to(device).requires_grad_() for shape in ((2, 3, 4), (5, 4), 5, 5)]
        with Recording():
            outputs = torch.nn.functional.linear(*tensors[:3]) @ tensors[3]
        gradients.append([each.cpu() for each in torch.autograd.grad(outputs.square().sum(), tensors)])
    assert [name for name in seen if "detach" not in name] == ["linear.default", "matmul.default"]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "settings",
    [
        ("amp=auto", *PADDED, "ema.decay=0.9", "clip_grad_norm=1", "accumulate=2", "task.class_weights=balanced"),
        ("amp=O3", *PADDED, "device.data_share=0", *HELD_MASKS),
        ("amp=O0", *MIXED, "optimizer=adamw", "sparse=rigl", "sparse.regrow=none"),
        ("amp=auto", "optimizer=muon", "workers=1", *MIXED),
        ("amp=O2", "amp.loss_scale=128", "optimizer=npu_fused_sgd"),
    ],
    ids=lambda settings: " ".join(settings[:2]),
)
def test_a_step_never_waits(waits_of, settings):
    assert waits_of(*settings) == [[]] * 3


@pytest.mark.slow
def test_nor_with_a_teacher(waits_of, run_cli):
    teacher = completed(run_cli(*SHORT, "epochs=1", "model.blocks=1")).folder
    assert waits_of("task=distillation", f"task.teacher={teacher}") == [[]] * 3


@pytest.mark.parametrize(
    "settings", [("amp=O1", "optimizer=adamw"), ("amp=O2", *HELD_MASKS, *PADDED)], ids=["O1", "O2"]
)
def test_fused_optimizers_skip_an_overflow_without_waiting(waits_of, like_cuda, settings):
    assert waits_of(*settings) == [[]] * 3


def test_other_optimizers_read_one_flag_under_a_dynamic_scale(waits_of):
    assert [len(waits) for waits in waits_of("amp=O2")] == [1] * 3


def test_a_logging_step_waits_once(waits_of):
    assert [len(waits) for waits in waits_of("log_every=2")] == [1, 0, 1]


def test_the_cuda_branch_trains_as_the_cpu_does(run_cli, like_cuda):
    settings = (*FOUR_STEPS, *PADDED, *HELD_MASKS, "amp=O0", "amp.loss_scale=dynamic")
    ours, cpus = (completed(run_cli(*settings, f"device={it}")).checkpoint()["state_dict"] for it in ("npu", "cpu"))
    torch.testing.assert_close(ours, cpus, rtol=1e-3, atol=1e-5)
