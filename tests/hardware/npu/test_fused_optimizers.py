"""torch_npu's fused optimizers. These run under `pytest --device npu` or `--device simulated`."""

import pytest
import torch
from torch import nn

from runner.hardware.base import Device
from runner.hardware.devices import open_device
from runner.hardware.options import DeviceOptions
from runner.optim.options import AdamOptions, AdamWOptions, SgdOptions
from tests.hardware.kit import Dot, batch, conv_net, engine_for, options_of, rebuilt, step_with_gradient, train_step

pytestmark = pytest.mark.usefixtures("needs_npu")


def assert_alike(engine, twin, tolerance=2e-3):
    torch.testing.assert_close(engine.weights(), twin.weights(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("level", "kind"), [("O0", "sgd"), ("O0", "adam"), ("O2", "sgd"), ("O2", "adam"), ("O3", "sgd")]
)
def test_a_fused_optimizer_and_its_twin_can_take_turns(opened, level, kind):
    amp = {"dtype": "float16", "loss_scale": 64.0}
    turns = [options_of(f"npu_fused_{kind}"), options_of(kind)] * 2
    twin = engine_for(conv_net(), opened, level, options_of(kind), amp=amp)
    engine = engine_for(conv_net(), opened, level, options_of(kind), amp=amp)
    for turn, options in enumerate(turns):
        engine = rebuilt(engine, conv_net(), opened, level, options, amp=amp)
        for seed in (2 * turn, 2 * turn + 1):
            train_step(engine, *batch(seed))
            train_step(twin, *batch(seed))
    assert_alike(engine, twin)


@pytest.mark.parametrize("kind", ["sgd", "adam"])
@pytest.mark.parametrize("new", ["0.weight", "4.bias"])
def test_a_fused_optimizer_mixes_old_and_new_parameters(opened, kind, new):
    earlier = engine_for(conv_net(), opened, optimizer=options_of(kind))
    for seed in range(3):
        train_step(earlier, *batch(seed))
    state = {name: values for name, values in earlier.optimizer_state()["state"].items() if name != new}
    fused, twin = (
        engine_for(conv_net(), opened, optimizer=options_of(each), optimizer_state=state)
        for each in (f"npu_fused_{kind}", kind)
    )
    for seed in range(2):
        train_step(fused, *batch(seed))
        train_step(twin, *batch(seed))
    assert_alike(fused, twin, 5e-4)


def test_a_fused_optimizer_updates_the_tensors_that_masks_and_the_average_hold(opened):
    engine = engine_for(conv_net(), opened, "O2", options_of("npu_fused_sgd"), amp={"loss_scale": 1.0})
    held = engine.state_tensors["4.weight"]
    train_step(engine, *batch(0))
    assert torch.equal(held.cpu(), engine.weights()["4.weight"])
    assert not torch.equal(held.cpu(), conv_net()[4].weight)


def test_a_fused_optimizer_trains_a_layer_that_sat_out_the_first_step(opened):
    class Late(nn.Sequential):
        def forward(self, images):
            return self[0](images.flatten(1)) if len(images) == 6 else self[1](images.flatten(1))

    engine = engine_for(Late(nn.Linear(48, 3), nn.Linear(48, 3)), opened, optimizer=options_of("npu_fused_adam"))
    train_step(engine, *batch(0, size=6))
    before = engine.weights()["1.weight"]
    train_step(engine, *batch(1, size=4))
    assert (engine.weights()["1.weight"] - before).abs().max() > 0.005


def test_state_moves_between_the_npu_and_the_cpu(opened):
    engine, twin = (engine_for(conv_net(), Device(), optimizer=options_of("adam")) for _ in range(2))
    for seed, (device, kind) in enumerate([(opened, "npu_fused_adam"), (Device(), "adam"), (opened, "adam")]):
        engine = rebuilt(engine, conv_net(), device, optimizer=options_of(kind))
        train_step(engine, *batch(seed))
        train_step(twin, *batch(seed))
    assert_alike(engine, twin)


def test_auto_finds_the_npu():
    device = open_device(DeviceOptions())
    assert (device.kind, device.backend, device.wants_channels_last(conv_net())) == ("npu", "hccl", False)
    assert "torch_npu" in device.versions()


def is_fused(engine):
    return engine.optimizer_state()["param_groups"][0]["fused"]


def test_torchs_own_are_fused_where_the_chip_has_a_kernel(chip, opened):
    def missing(*_, **__):
        raise RuntimeError("aclnnFusedSgd not in libopapi.so")

    choices = [SgdOptions(), AdamWOptions(), SgdOptions(momentum=0), AdamOptions()]
    assert [is_fused(engine_for(conv_net(), opened, optimizer=it)) for it in choices] == [True, True, None, None]
    chip.faults = {"aten::_fused_sgd_": missing, "aten::_fused_adamw_": lambda *_, **__: None}
    assert [is_fused(engine_for(conv_net(), opened, optimizer=it)) for it in choices] == [None] * 4


@pytest.mark.parametrize("options", [SgdOptions(), AdamWOptions()], ids=["sgd", "adamw"])
def test_they_skip_an_overflow(opened, options):
    engine = engine_for(Dot(1.0, 2.0), opened, "O0", options, amp={"loss_scale": "dynamic"})
    step_with_gradient(engine, 1.0, torch.inf)
    assert (engine.weights()["weight"].tolist(), engine.skipped_steps) == ([[1, 2]], 1)
