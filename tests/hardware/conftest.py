from contextlib import closing

import pytest
import torch

from runner.hardware.devices import open_device
from runner.hardware.options import DeviceOptions
from tests.hardware.runs import assert_mostly_close, trained_state


@pytest.fixture
def opened(device):
    """The device that `pytest --device` names, open and seeded."""
    with closing(open_device(DeviceOptions(kind=device))) as opened:
        opened.seed(0)
        yield opened


@pytest.fixture
def is_simulated(opened):
    return opened.versions().get("torch_npu") == "simulated"


@pytest.fixture
def assert_repeats(opened, is_simulated):
    """Compares two runs that should be the same: bit for bit, except on accelerators, whose kernels need not repeat."""

    def compare(run, expected):
        actual, wanted = trained_state(run), trained_state(expected)
        if opened.kind == "cpu" or is_simulated:
            torch.testing.assert_close(actual, wanted, rtol=0, atol=0)
            assert run.checkpoint()["scaler"] == expected.checkpoint()["scaler"]
        else:
            assert_mostly_close(actual["state_dict"], wanted["state_dict"], 0.02)

    return compare


@pytest.fixture
def needs_npu(device):
    if device != "npu":
        pytest.skip("needs --device npu")


@pytest.fixture
def chip(is_simulated):
    if not is_simulated:
        pytest.skip("needs the simulated NPU")
    from torch_npu.chip import chip

    before = dict(vars(chip))
    yield chip
    vars(chip).update(before)
