import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner.hardware.base import Device
from runner.hardware.options import AmpOptions, DeviceOptions, check_combination
from runner.hardware.precision import choose_precision
from runner.optim.options import AdamOptions, SgdOptions
from tests.hardware.kit import conv_net

BOTH = (torch.float16, torch.bfloat16)


class Chip(Device):
    def __init__(self, fast=(), possible=BOTH):
        super().__init__()
        self.accelerates, self.runs = fast.__contains__, possible.__contains__


def summary(precision):
    return precision.level, precision.dtype_name, precision.loss_scale


@pytest.mark.parametrize(
    ("fast", "model", "expected"),
    [
        (BOTH, conv_net(), ("O1", "bfloat16", 1.0)),
        ((torch.float16,), conv_net(), ("O1", "float16", "dynamic")),
        ((), conv_net(), ("O0", "float32", 1.0)),
        (BOTH, nn.Linear(784, 100), ("O0", "float32", 1.0)),
        (BOTH, nn.Linear(784, 300), ("O1", "bfloat16", 1.0)),
    ],
)
def test_auto_takes_half_precision_only_where_it_is_faster(fast, model, expected, caplog):
    assert summary(choose_precision(AmpOptions(), Chip(fast), model, "sgd")) == expected
    assert not caplog.records


@pytest.mark.parametrize(("level", "scale"), [("O0", 1.0), ("O1", "dynamic"), ("O2", "dynamic"), ("O3", 1.0)])
def test_a_named_level_has_apexs_loss_scale(level, scale):
    assert choose_precision(AmpOptions(kind=level), Chip(BOTH), conv_net(), "sgd").loss_scale == scale


def test_an_emulated_dtype_is_used_with_a_warning(caplog):
    precision = choose_precision(AmpOptions(dtype="float16"), Chip((torch.bfloat16,)), conv_net(), "sgd")
    assert summary(precision) == ("O1", "float16", "dynamic")
    assert "no fast float16 instructions" in caplog.text


def test_a_dtype_that_the_device_lacks_is_refused():
    with pytest.raises(UserError, match="cannot compute in bfloat16"):
        choose_precision(AmpOptions(kind="O1", dtype="bfloat16"), Chip(possible=(torch.float16,)), conv_net(), "sgd")


def test_without_masters_the_dtype_suits_the_optimizer():
    pure = AmpOptions(kind="O3")
    assert choose_precision(pure, Chip((torch.float16,)), conv_net(), "adam").dtype == torch.bfloat16
    assert choose_precision(pure, Chip(BOTH), conv_net(), "npu_fused_sgd").dtype == torch.float16
    with pytest.raises(UserError, match="round to zero"):
        choose_precision(pure, Chip(possible=(torch.float16,)), conv_net(), "adam")


@pytest.mark.parametrize(
    ("device", "amp", "optimizer", "devices", "cause"),
    [
        ("cpu", {}, "npu_fused_sgd", 1, "only on an NPU.*optimizer=sgd"),
        ("mps", {}, "sgd", 2, "single device"),
        ("cpu", {"kind": "O3", "dtype": "float16"}, "adam", 1, "round to zero"),
        ("cpu", {"kind": "O2", "dtype": "float16", "master_weights": False}, "adamw", 1, "round to zero"),
        ("npu", {"kind": "O3", "dtype": "bfloat16"}, "npu_fused_sgd", 1, "refuse bfloat16"),
        ("npu", {"kind": "O3"}, "npu_fused_adam", 1, "round to zero.*refuse bfloat16"),
    ],
)
def test_impossible_combinations_are_refused(device, amp, optimizer, devices, cause):
    with pytest.raises(UserError, match=cause):
        check_combination(DeviceOptions(kind=device), AmpOptions(**amp), optimizer, devices)


@pytest.mark.parametrize(
    ("options", "values", "key"),
    [
        (AmpOptions, {"kind": "O1", "master_weights": True}, "amp.master_weights"),
        (AmpOptions, {"kind": "O1", "keep_batchnorm_fp32": False}, "amp.keep_batchnorm_fp32"),
        (DeviceOptions, {"kind": "cpu", "transfer_to_npu": True}, "device.transfer_to_npu"),
        (DeviceOptions, {"kind": "npu", "channels_last": True}, "device.channels_last"),
        (DeviceOptions, {"kind": "cpu", "index": 1}, "device.index"),
        (SgdOptions, {"nesterov": True, "momentum": 0.0}, "optimizer.momentum"),
        (AdamOptions, {"betas": (0.9,)}, "optimizer.betas"),
    ],
)
def test_contradictory_options_name_their_key(options, values, key):
    with pytest.raises(UserError, match=key):
        options(**values)


def test_batchnorm_types_that_would_abort_are_refused():
    device = Device()
    device.mixes_batchnorm_types = False
    with pytest.raises(UserError, match="keep_batchnorm_fp32=false"):
        choose_precision(AmpOptions("O2"), device, torch.nn.BatchNorm1d(2), "sgd")
    assert choose_precision(AmpOptions("O2"), device, torch.nn.Linear(2, 2), "sgd").level == "O2"
