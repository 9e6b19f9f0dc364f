"""transfer_to_npu cannot be undone, so this file's name sorts it after the other tests of the NPU."""

import pytest
import torch
from torch import nn

from runner.hardware.probing import allow_cpu_inputs
from tests.hardware.runs import ANY_MODEL, OWN_PROJECT, completed


@pytest.mark.usefixtures("needs_npu")
@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_model_that_hard_codes_cuda_trains_on_the_npu(run_cli, level):
    overrides = ("model=hard_codes_cuda", "device=npu", "device.transfer_to_npu=true", f"amp={level}", "sparse=prune")
    run = completed(run_cli(*OWN_PROJECT, *ANY_MODEL, *overrides))
    assert (run.summary["device"], run.summary["params"]) == ("npu", 193 * 16 + 17 * 10)
    assert run.summary["sparsity"] == pytest.approx(0.9, abs=1e-3)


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
