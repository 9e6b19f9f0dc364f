import subprocess
import sys

import pytest
import torch

from tests.sparse.wrappers.two_ranks import CASES, STEPS, WRAPPERS, build, loss_of
from tests.support import ROOT


def alone(kind):
    """One process, on the whole of each batch."""
    model, optimizer = build(seed=0)
    WRAPPERS[kind](model, optimizer, 3, [1, 1, -1])
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in (0, 1):
            loss_of(model, step, part).backward()
        optimizer.step()
    return dict(model.state_dict())


@pytest.mark.slow
def test_ranks_stay_equal_and_train_as_one_process_does(tmp_path):
    command = [sys.executable, "-m", "tests.sparse.wrappers.two_ranks", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in (0, 1))
    for kind in WRAPPERS:
        expected = alone(kind)
        for case in CASES:
            history, hooked = first[kind, case]
            torch.testing.assert_close(history, second[kind, case][0], rtol=0, atol=0, msg=f"{kind}, {case}")
            torch.testing.assert_close(history[-1], expected, msg=lambda text, at=(kind, case): f"{at}: {text}")
            assert hooked == set(range(STEPS)), (kind, case)
    assert "FSDP divides the parameters" in first["fsdp"]


def test_deepspeeds_partitioned_parameters_are_refused():
    model, optimizer = build(seed=0)
    model[0].weight.ds_id = 0  # as ZeRO's third stage marks them
    with pytest.raises(ValueError, match=r"DeepSpeed divides.*Use DistributedDataParallel"):
        WRAPPERS["width"](model, optimizer, 1, [1, -1])
