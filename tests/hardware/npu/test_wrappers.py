"""The wrappers with torch_npu's fused optimizers and under Ascend's Apex."""

import io

import pytest
import torch
from torch import nn

from runner import sparse
from tests.sparse.growth.nets import count
from tests.support import MODELS

pytestmark = pytest.mark.usefixtures("needs_npu", "opened")
both = pytest.mark.parametrize(
    "wrap", [sparse.sparse_model_width, pytest.param(sparse.sparse_model_depth, marks=pytest.mark.slow)]
)
SETTINGS = {"lr": 0.05, "momentum": 0.9, "weight_decay": 1e-3}


@pytest.fixture
def apex(monkeypatch):
    monkeypatch.setattr(nn.Module, "zero_grad", nn.Module.zero_grad)  # Apex replaces it
    yield (apex := pytest.importorskip("apex"))
    if casts := vars(apex.amp._amp_state).pop("handle", None):  # O1 has patched torch's functions
        casts._deactivate()


@pytest.fixture
def fused():
    return pytest.importorskip("torch_npu").optim


def small_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.Linear(6, 8), *blocks, nn.Linear(8, 3)).to("npu")


def groups_of(model):
    matrices, others = ([each for each in model.parameters() if (each.ndim > 1) == wanted] for wanted in (True, False))
    return [{"params": matrices}, {"params": others, "lr": 0.02}]


def train(model, optimizer, steps, amp=None, delay_unscale=False):
    """Two passes a step. With three passes a stage, the growth falls between the two of step 1."""
    for step in steps:
        optimizer.zero_grad()
        for part in range(2):
            batch = torch.randn(16, 9, generator=torch.Generator().manual_seed(2 * step + part)).to("npu")
            loss = (model(batch[:, :6]).float() - batch[:, 6:]).square().mean()
            if amp is None:
                loss.backward()
                continue
            with amp.scale_loss(loss, optimizer, delay_unscale=delay_unscale and not part) as scaled:
                scaled.backward()
        optimizer.step()
    return {name: weight.detach().float().cpu() for name, weight in model.named_parameters()}


def with_torchs_sgd(wrap, passes, **options):
    model = small_model()
    optimizer = torch.optim.SGD(groups_of(model), **SETTINGS)
    return train(wrap(model, optimizer, passes, [1, -1], **options), optimizer, range(5))


@pytest.mark.parametrize(
    ("wrap", "counts"),
    [(sparse.sparse_model_width, (1_256, 4_560, 17_312)), (sparse.sparse_model_depth, (4_640, 8_864, 17_312))],
)
@pytest.mark.slow
def test_msmodelslims_sample(apex, wrap, counts):
    def run(optimizer_class):
        torch.manual_seed(0)
        model = MODELS["toy"]().to("npu")
        optimizer = optimizer_class(model.parameters(), lr=0.1)
        model, optimizer = apex.amp.initialize(model, optimizer, opt_level="O2", combine_grad=False)
        model = wrap(model, optimizer, steps_per_epoch=10, epochs_each_stage=[2, 3, 1])
        sizes, heads = [], []
        for _ in range(60):
            optimizer.zero_grad()
            loss = torch.mean(model(torch.ones([1, 3, 2, 2]).npu()))
            with apex.amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()
            sizes.append(count(model))
            heads.append(list(model.parameters())[-1].detach().cpu())
        return model.state_dict(), sizes, heads

    weights, sizes, heads = run(apex.optimizers.NpuFusedSGD)
    assert sizes == [counts[0]] * 20 + [counts[1]] * 30 + [counts[2]] * 10
    assert not torch.equal(heads[20], heads[49]) and not torch.equal(heads[50], heads[59])
    torch.testing.assert_close(weights, run(torch.optim.SGD)[0])
    MODELS["toy"]().load_state_dict(weights)


@both
@pytest.mark.parametrize("passes", [3, 4])
def test_torch_npus_fused_sgd_ends_where_torchs_does(fused, wrap, passes):
    model = small_model()
    optimizer = fused.NpuFusedSGD(groups_of(model), **SETTINGS)
    weights = train(wrap(model, optimizer, passes, [1, -1], rewarm=2), optimizer, range(5))
    torch.testing.assert_close(weights, with_torchs_sgd(wrap, passes, rewarm=2))


@both
def test_torch_npus_fused_adam_carries_its_moments_and_trains_new_blocks(fused, wrap):
    results = []
    for kind in (fused.NpuFusedAdam, torch.optim.Adam):
        model = small_model()
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-4)
        results.append(train(wrap(model, optimizer, 4, [1, -1]), optimizer, range(3)))
    # A new block shares its group's step count, so its own first steps differ from torch's.
    old = [name for name in results[0] if wrap is sparse.sparse_model_width or not name.startswith("2.")]
    torch.testing.assert_close(*({name: weights[name] for name in old} for weights in results))
    assert 0 < (results[0]["2.1.weight"] - 1).abs().max() < 0.05


@both
@pytest.mark.parametrize(
    ("level", "is_fused", "wraps_first"), [("O1", True, False), ("O2", True, False), ("O2", False, True)]
)
def test_apex_ends_near_torchs_sgd_in_float32(apex, wrap, level, is_fused, wraps_first, caplog):
    expected, model = with_torchs_sgd(wrap, 3), small_model()
    optimizer = (apex.optimizers.NpuFusedSGD if is_fused else torch.optim.SGD)(groups_of(model), **SETTINGS)
    if wraps_first:
        wrap(model, optimizer, 3, [1, -1])
    apex.amp.initialize(model, optimizer, opt_level=level, loss_scale=128.0)
    if not wraps_first:
        wrap(model, optimizer, 3, [1, -1])
    weights = train(model, optimizer, range(5), apex.amp)
    torch.testing.assert_close(weights, expected, atol=2e-3, rtol=0)
    assert "Planning the growth on" not in caplog.text


def test_masters_pass_through_a_growth_unrounded(apex):
    model = small_model()
    optimizer = apex.optimizers.NpuFusedSGD(model.parameters(), **SETTINGS)
    apex.amp.initialize(model, optimizer, opt_level="O2", loss_scale=128.0)
    train(sparse.sparse_model_width(model, optimizer, 4, [1, -1]), optimizer, range(2), apex.amp)
    before = next(apex.amp.master_params(optimizer)).detach().cpu()
    model(torch.ones(2, 6).npu())
    assert torch.equal(next(apex.amp.master_params(optimizer))[:4].cpu(), before)
    assert not torch.equal(before, before.half().float())


def test_a_growth_waits_for_gradients_that_are_still_scaled(apex):
    model = small_model()
    optimizer = apex.optimizers.NpuFusedSGD(groups_of(model), **SETTINGS)
    apex.amp.initialize(model, optimizer, opt_level="O2", loss_scale=128.0)
    weights = train(sparse.sparse_model_width(model, optimizer, 3, [1, -1]), optimizer, range(5), apex.amp, True)
    torch.testing.assert_close(weights, with_torchs_sgd(sparse.sparse_model_width, 4), atol=2e-3, rtol=0)


@both
def test_a_fused_optimizer_resumes_under_apex(apex, wrap):
    def start():
        model = small_model()
        optimizer = apex.optimizers.NpuFusedSGD(groups_of(model), **SETTINGS)
        apex.amp.initialize(model, optimizer, opt_level="O2", loss_scale=128.0)
        optimizer.zero_grad()
        return wrap(model, optimizer, 6, [1, -1]), optimizer

    model, optimizer = start()
    train(model, optimizer, range(2), apex.amp)
    on_cpu = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict())
    torch.save([{name: value.cpu() for name, value in model.state_dict().items()}, on_cpu], file := io.BytesIO())
    resumed, its_optimizer = start()
    sparse.restore_growth(resumed, sparse.growth_state(model))
    for part, saved in zip((resumed, its_optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    weights = train(resumed, its_optimizer, range(2, 5), apex.amp)
    torch.testing.assert_close(weights, with_torchs_sgd(wrap, 6), atol=2e-3, rtol=0)


def test_growth_is_planned_on_the_cpu_unless_the_model_needs_its_device(caplog):
    class Bound(nn.Sequential):
        def forward(self, features):
            return super().forward(features.to("npu"))

    for kind, planned_on in ((nn.Sequential, {"cpu"}), (Bound, {"npu"})):
        model, seen = kind(nn.Linear(6, 8), nn.Linear(8, 3)).to("npu"), []
        model[1].register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0].device.type))
        sparse.sparse_model_width(model, torch.optim.SGD(model.parameters()), 1, [1, -1])(torch.ones(2, 6).npu())
        assert (set(seen[:-1]), model[0].out_features) == (planned_on, 4)
        assert ("Planning the growth on npu" in caplog.text) == (kind is Bound)
