import io
import os
import random
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner.hardware import ascend, startup
from runner.hardware.cpu_inputs import allow_cpu_inputs
from runner.hardware.devices import Device, open_device
from runner.hardware.options import DeviceOptions
from tests.hardware.runs import SHORT


def draw(device):
    return (
        random.gauss(),
        np.random.normal(),
        torch.rand(2).tolist(),
        torch.rand(2, device=device.torch_device).tolist(),
    )


def test_a_seed_fixes_every_generator(opened):
    opened.seed(3)
    first = draw(opened)
    opened.seed(4)
    assert all(one != other for one, other in zip(first, draw(opened), strict=True))
    opened.seed(3)
    assert draw(opened) == first


def test_random_state_survives_a_checkpoint_and_a_change_of_device(opened):
    draw(opened)
    file = io.BytesIO()
    torch.save(opened.rng_state(), file)
    expected = draw(opened)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    opened.set_rng_state(state)
    assert draw(opened) == expected
    Device().set_rng_state(state)
    opened.set_rng_state(Device().rng_state() | {"other": torch.zeros(1)})
    assert draw(opened)[:3] == expected[:3]


def test_a_device_describes_itself(opened):
    opened.synchronize()
    assert opened.description.startswith(opened.kind)
    assert torch.ones(1, device=opened.torch_device).device.type == opened.kind
    assert opened.versions()["torch"] == torch.__version__
    assert opened.peak_memory() is None or opened.peak_memory() > 0


def test_a_card_that_does_not_exist_is_refused(device):
    if device not in ("cuda", "npu"):
        pytest.skip("needs cards")
    with pytest.raises(UserError, match=f"needs {device}:99, and the machine has"):
        open_device(DeviceOptions(kind=device, index=99))


def test_closing_puts_process_wide_settings_back():
    threads = torch.get_num_threads()
    device = open_device(DeviceOptions(kind="cpu", threads=threads + 1, deterministic=True))
    assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (threads + 1, True)
    device.close()
    assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (threads, False)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_missing_accelerator_is_an_error_and_not_a_cpu_run(kind, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match=f"device={kind} "):
        open_device(DeviceOptions(kind=kind))


@pytest.fixture
def install_torch_npu(tmp_path, monkeypatch):
    """Installs a torch_npu made of the given source."""
    if "torch_npu" in sys.modules:
        pytest.skip("a torch_npu is already loaded")

    def install(source, version=torch.__version__):
        (tmp_path / "torch_npu.py").write_text(source)
        (tmp_path / "torch_npu-0.dist-info").mkdir()
        (tmp_path / "torch_npu-0.dist-info/METADATA").write_text(f"Name: torch_npu\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setattr(os, "environ", os.environ.copy())
    ascend.import_problem.cache_clear()
    yield install
    ascend.import_problem.cache_clear()
    sys.modules.pop("torch_npu", None)


NO_CANN = "raise ImportError('libhccl.so: cannot open shared object file: No such file or directory')"
NO_CARD = "import types; npu = types.SimpleNamespace(is_available=lambda: False)"


@pytest.mark.parametrize(
    ("source", "version", "message"),
    [
        (NO_CANN, torch.__version__, r"cannot find CANN \(libhccl.*source .*set_env\.sh"),
        ("raise Exception('Please run source set_env.sh')", torch.__version__, "cannot find CANN"),
        (NO_CARD, "2.1.0.post8", "built for torch 2.1.0.*pip install torch==2.1.0"),
        (NO_CARD, torch.__version__, "sees no NPU.*npu-smi"),
        ("raise RuntimeError('Two accelerators cannot be used')", torch.__version__, "CPU build of torch"),
        ("raise ImportError('undefined symbol: x')", torch.__version__, "undefined symbol: x"),
    ],
)
def test_each_fault_of_torch_npu_has_its_own_cure(install_torch_npu, run_cli, source, version, message):
    install_torch_npu(source, version)
    assert_refused(run_cli(*SHORT, "device=npu"), message)


def assert_refused(run, message):
    assert run.code == 1
    assert re.search(message, run.output) and "Traceback" not in run.output
    assert not (run.folder / "checkpoint.pth.tar").exists()


def test_a_missing_torch_npu_names_the_extra(run_cli):
    if ascend.is_installed():
        pytest.skip("torch_npu is installed")
    assert_refused(run_cli(*SHORT, "device=npu"), r"not installed.*\[npu\]")


def test_a_broken_torch_npu_leaves_the_cpu_working_and_auto_says_so(install_torch_npu, caplog):
    install_torch_npu(NO_CANN)
    startup.prepare_process(["cpu", "npu"])
    assert open_device(DeviceOptions(kind="cpu")).kind == "cpu"
    assert not caplog.records
    device = open_device(DeviceOptions(kind="auto"))
    device.close()
    assert device.kind != "npu"
    assert "not using an NPU: torch_npu cannot find CANN" in caplog.text


@pytest.mark.parametrize(("kinds", "loaded"), [(["cpu"], False), (["cpu", "npu"], True)])
def test_a_cpu_job_loads_torch_npu_only_if_an_npu_job_may_follow(install_torch_npu, kinds, loaded):
    install_torch_npu(NO_CARD)
    os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    startup.prepare_process(kinds)
    open_device(DeviceOptions(kind="cpu"))
    assert ("torch_npu" in sys.modules) == loaded
    assert os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] == "0"


def test_a_model_that_hard_codes_cuda_can_be_measured_on_the_cpu():
    class Adds(nn.Module):
        def forward(self, images):
            return images.cuda() + torch.ones(2, device="cuda:1") + torch.ones(2).to(torch.device("cuda"))

    model = Adds()
    allow_cpu_inputs(model)
    assert model(torch.zeros(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="must match"):
        model(torch.zeros(3))
    assert not torch.overrides.has_torch_function((torch.zeros(1),))  # the redirection ended with the call
