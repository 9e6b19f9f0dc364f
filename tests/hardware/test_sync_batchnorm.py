"""Which layers `sync_batchnorm` converts, and that they compute the same. test_ranks.py trains with it."""

import copy

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import nn

from runner.errors import UserError
from runner.hardware.precision import Precision
from runner.hardware.sync_batchnorm import synchronize_batchnorm

CPU, CARD = torch.device("cpu"), torch.device("cuda")
on_both = pytest.mark.parametrize("where", [CPU, CARD], ids=str)


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    """A sum over one rank changes nothing. Without a process group, a card's SyncBatchNorm runs on the CPU too."""
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: None)


def assert_computes_the_same(model, where, images):
    converted = synchronize_batchnorm(copy.deepcopy(model), where, Precision())
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in converted.modules())
    for training in (True, False):
        outputs = []
        for each in (converted, model):
            torch.manual_seed(0)
            outputs.append(each.train(training)(images))
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(converted.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@on_both
@pytest.mark.parametrize("name", ["test_efficientnet", "mobilenetv3_small_050", "regnetx_002"])
@pytest.mark.slow_after(1)
def test_timms_networks_keep_their_activations(name, where):
    torch.manual_seed(0)
    assert_computes_the_same(timm.create_model(name, num_classes=3), where, torch.randn(4, 3, 64, 64))


@on_both
@pytest.mark.parametrize("prepare", [lambda model: model, convert_sync_batchnorm], ids=["plain", "converted by timm"])
def test_a_shared_layer_drops_and_activates_once_a_call(prepare, where):
    shared = BatchNormAct2d(3, act_layer=nn.SiLU, drop_layer=nn.Dropout, inplace=False)
    model = prepare(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)))
    assert_computes_the_same(model, where, torch.randn(4, 3, 2, 2))


@on_both
def test_a_layer_that_adds_something_unknown_is_refused(where):
    class Doubles(BatchNormAct2d):
        def forward(self, images):
            return 2 * super().forward(images)

    with pytest.raises(UserError, match=r"would drop what 1 \(Doubles\) adds"):
        synchronize_batchnorm(nn.Sequential(nn.BatchNorm2d(3), Doubles(3)), where, Precision())


def test_a_card_refuses_statistics_in_float16():
    norm = nn.BatchNorm1d(2)
    with pytest.raises(UserError, match="keep_batchnorm_fp32=true"):
        synchronize_batchnorm(norm, CARD, Precision("O3", torch.float16))
    assert isinstance(synchronize_batchnorm(norm, CARD, Precision("O2", torch.float16, True)), nn.SyncBatchNorm)
