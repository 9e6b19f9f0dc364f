import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from runner.hardware.precision import Precision
from runner.models.residual import ConvNet
from runner.models.small import LeNet300
from runner.optim import muon
from runner.optim.muon import Muon, orthogonal_names
from runner.optim.options import MuonOptions


@pytest.fixture(autouse=True, params=[0, math.inf], ids=["alone", "stacked"])
def _either_path(request, monkeypatch):
    """A CPU chooses by a matrix's size, and those here are small."""
    monkeypatch.setattr("runner.optim.muon._LARGE", request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def levelled_by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.pow(4).sum().pow(0.25)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def first_update(gradient, **settings):
    """From zero weights at a rate of one, and without the factor for the shape."""
    weight = nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    Muon([weight], lr=1, **settings).step()
    return -weight.detach() / (0.2 * math.sqrt(max(len(gradient), gradient[0].numel())))


@pytest.mark.parametrize("shape", [(8, 20), (20, 8), (16, 16), (1, 5), (6, 4, 3), (6, 4, 3, 3), (12, 1, 3, 3)])
def test_the_update_keeps_the_singular_vectors_and_levels_the_values(shape):
    gradient = torch.randn(shape)
    torch.testing.assert_close(
        first_update(gradient).flatten(1), levelled_by_svd(gradient.flatten(1)), atol=2e-4, rtol=0
    )


def test_singular_values_forty_times_apart_end_close_to_one():
    left, right = torch.linalg.qr(torch.randn(8, 8)).Q, torch.linalg.qr(torch.randn(30, 8)).Q
    values = torch.linalg.svdvals(first_update(left * torch.logspace(0, -1.6, 8) @ right.T))
    assert values.min() > 0.67
    assert values.max() < 1.21


@pytest.mark.parametrize("decay", [0, 0.5, 1, 2, 20])
def test_bfloat16_levels_any_spectrum_nearly_as_float32_does(monkeypatch, decay):
    monkeypatch.setattr(Muon, "cpu_dtype", torch.bfloat16)
    left, right = torch.linalg.qr(torch.randn(128, 128)).Q, torch.linalg.qr(torch.randn(600, 128)).Q
    gradient = left * torch.arange(1.0, 129) ** -decay @ right.T
    update, exact = first_update(gradient), levelled_by_svd(gradient)
    assert torch.cosine_similarity(update.flatten(), exact.flatten(), dim=0) > 0.98
    assert torch.linalg.matrix_norm(update, 2) < 1.25


@pytest.mark.parametrize(("dtype", "has_instructions"), [("bfloat16", True), ("bfloat16", False), ("float32", True)])
def test_only_a_run_in_fast_bfloat16_levels_in_it(dtype, has_instructions):
    device, model = SimpleNamespace(accelerates=lambda _: has_instructions), LeNet300()
    names, weights = map(list, zip(*model.named_parameters(), strict=True))
    build = muon.muon_factory(MuonOptions(), model, device, Precision(dtype=getattr(torch, dtype)))
    chosen = build([{"params": weights, "param_names": names}]).cpu_dtype
    assert chosen == (getattr(torch, dtype) if has_instructions else torch.float32)


def test_many_rows_are_levelled_in_slabs():
    gradient = torch.randn(512, 600)
    expected = torch.cat([levelled_by_svd(half) for half in gradient.chunk(2)])
    torch.testing.assert_close(first_update(gradient), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_size_of_the_gradient_does_not_matter(scale):
    gradient = torch.randn(8, 20)
    torch.testing.assert_close(first_update(gradient * scale), first_update(gradient), atol=2e-4, rtol=0)


# With Nesterov's momentum, the second direction is second + 0.5 * (second + 0.5 * first).
@pytest.mark.parametrize(("nesterov", "of_second", "of_first"), [(True, 1.5, 0.25), (False, 1, 0.5)])
def test_two_steps_with_momentum_and_decoupled_decay(nesterov, of_second, of_first):
    start, first, second = torch.randn(3, 4, 25)
    weight = nn.Parameter(start.clone())
    optimizer = Muon([weight], lr=0.1, momentum=0.5, weight_decay=2, nesterov=nesterov)
    for weight.grad in (first, second):
        optimizer.step()
    # 0.2 * sqrt(25) is one.
    halfway = 0.8 * start - 0.1 * levelled_by_svd(first)
    expected = 0.8 * halfway - 0.1 * levelled_by_svd(of_second * second + of_first * first)
    torch.testing.assert_close(weight.detach(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("side", "stride"), [(1, 1), (2, 2), (4, 1)])
def test_taps_that_only_meet_padding_change_nothing(layout, side, stride):
    conv = nn.Conv2d(6, 10, 3, stride, padding=1).to(memory_format=layout)
    conv(torch.randn(32, 6, side, side)).square().sum().backward()
    gradient = conv.weight.grad
    update = first_update(gradient)
    torch.testing.assert_close(update.flatten(1), levelled_by_svd(gradient.flatten(1)), atol=2e-4, rtol=0)
    assert torch.equal(update == 0, gradient == 0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_matrices_stacked_as_on_an_accelerator_are_kept_apart(layout, monkeypatch):
    monkeypatch.setattr(muon, "_SLAB_ROWS", 3)
    shapes = [(6, 4, 3, 3), (2, 2, 3, 3), (6, 4, 3, 3), (20, 5, 1, 1), (6, 4, 3, 3)]
    scales = (1, 100, 0.01, 1, 1e-9)
    given = [(scale * torch.randn(it)).to(memory_format=layout) for it, scale in zip(shapes, scales, strict=True)]
    for update, direction in zip(muon.orthogonalized(given), given, strict=True):
        matrix = direction.flatten(1)
        expected = torch.cat([levelled_by_svd(slab) for slab in matrix.chunk(2 if len(matrix) == 6 else 1)])
        torch.testing.assert_close(update.flatten(1) / (0.2 * max(matrix.shape) ** 0.5), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("scale", [0, 1e-7, 1e5])
def test_a_chip_that_multiplies_in_float16_gets_the_update_right(scale):
    class InFloat16(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.__name__.startswith(("bmm", "baddbmm")):
                args = [tensor.half().float() for tensor in args]
            return operator(*args, **kwargs or {})

    direction = torch.randn(16, 100)
    with InFloat16():
        (update,) = muon.orthogonalized([scale * direction])
    expected = 2 * levelled_by_svd(direction) * bool(scale)
    assert (update - expected).norm() <= 0.01 * expected.norm()


def test_each_group_has_its_own_rate_and_decay():
    weights = [nn.Parameter(torch.ones(shape)) for shape in [(4, 25), (4, 25), (3,), (3,)]]
    for weight in weights:
        weight.grad = torch.rand_like(weight) + 1
    Muon([{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.3, "weight_decay": 0}], 0.1, 0.8, 2).step()
    for weight, kept, lr in zip(weights, (0.8, 1) * 2, (0.1, 0.3) * 2, strict=True):
        update = levelled_by_svd(weight.grad) if weight.ndim > 1 else torch.ones(3)
        torch.testing.assert_close(weight.detach(), kept - lr * update, atol=1e-4, rtol=0)


def test_a_step_off_the_cpu_reads_no_value():
    model = ConvNet(width=8, blocks=2).to("meta")  # reading a value of this device raises
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer = Muon(model.parameters())
    optimizer.step()
    assert len(optimizer.state) == len(list(model.parameters()))


def test_vectors_and_ordinary_groups_follow_adamw_each_at_its_own_age():
    ours = [nn.Parameter(torch.randn(shape)) for shape in [(5,), (5,), (3, 4)]]
    theirs = copy.deepcopy(ours)
    settings = {"lr": 0.05, "betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    optimizer = Muon([{"params": ours[:2]}, {"params": ours[2:], "orthogonal": False}], **settings)
    reference = torch.optim.AdamW(theirs, **settings)
    for step in range(5):
        for one, other in list(zip(ours, theirs, strict=True))[step < 2 :]:
            one.grad = other.grad = torch.randn_like(one)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(ours, theirs)
    expected = {at: state | {"step": int(state["step"])} for at, state in reference.state_dict()["state"].items()}
    torch.testing.assert_close(optimizer.state_dict()["state"], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_zero_gradients_leave_zero_weights_at_zero(dtype):
    weights = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in [(4,), (4, 3), (4, 3, 3, 3)]]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    Muon(weights).step()
    assert not any(weight.any() for weight in weights)


def test_a_weight_without_a_gradient_is_left_alone():
    weight = nn.Parameter(torch.ones(3, 3))
    optimizer = Muon([weight], weight_decay=1)
    optimizer.step()
    assert torch.equal(weight, torch.ones(3, 3))
    assert not optimizer.state


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(9,), (4, 9)])
def test_half_weights_take_the_full_precision_step_on_tiny_gradients(dtype, shape):
    half, full = nn.Parameter(torch.zeros(shape, dtype=dtype)), nn.Parameter(torch.zeros(shape))
    half.grad = (1e-5 * torch.randn(shape)).to(dtype)
    full.grad = half.grad.float()
    Muon([half, full], lr=0.5).step()
    torch.testing.assert_close(half.float(), full, atol=4e-3, rtol=0)


def test_autocast_does_not_reach_the_step():
    gradient = torch.randn(8, 20)
    with torch.autocast("cpu", torch.bfloat16):
        update = first_update(gradient)
    assert torch.equal(update, first_update(gradient))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_restored_optimizer_goes_on_exactly(dtype):
    def train(model, optimizer, batches):
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    model, batches = nn.Linear(6, 4, dtype=dtype), torch.randn(6, 8, 6, dtype=dtype)
    optimizer = Muon(model.parameters())
    train(model, optimizer, batches[:3])
    twin = copy.deepcopy(model)
    restored = Muon(twin.parameters())
    restored.load_state_dict(optimizer.state_dict())
    train(model, optimizer, batches[3:])
    train(twin, restored, batches[3:])
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(restored.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(4, 16)
        self.positions = nn.Parameter(torch.randn(1, 5, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, tokens):
        return self.head(self.layer(self.tokens(tokens) + self.positions).mean(1))


def test_hidden_weights_are_chosen_and_not_embeddings_or_the_output_layer():
    assert orthogonal_names(LeNet300()) == {"fc1.weight", "fc2.weight"}
    convolutions = {"stem.0.weight", "stem.3.weight", "blocks.0.conv1.weight", "blocks.0.conv2.weight"}
    assert orthogonal_names(ConvNet(blocks=1)) == convolutions
    hidden = ["self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight", "linear2.weight"]
    assert orthogonal_names(Transformer()) == {f"layer.{name}" for name in hidden}


def test_a_layer_tied_to_an_embedding_is_not_chosen():
    model = nn.Sequential(nn.Linear(4, 4), nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[0].weight = model[1].weight
    assert orthogonal_names(model) == {"2.weight"}


@pytest.mark.parametrize(
    ("build", "draw"),
    [
        (lambda: ConvNet(num_classes=4, width=16, blocks=1), lambda: torch.randn(32, 1, 8, 8)),
        (lambda: LeNet300((1, 8, 8), 4), lambda: torch.randn(32, 1, 8, 8)),
        (Transformer, lambda: torch.randint(4, (32, 5))),
    ],
)
def test_the_defaults_learn_a_batch_by_heart(build, draw):
    model, inputs = build(), draw()
    labels = (inputs.flatten(1)[:, 0] > 0).long()
    chosen, named = orthogonal_names(model), dict(model.named_parameters())
    optimizer = Muon([{"params": [value], "orthogonal": name in chosen} for name, value in named.items()])
    for _ in range(40):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(inputs), labels)).backward()
        optimizer.step()
    assert loss < 0.1


@pytest.mark.parametrize("settings", [{"lr": -1}, {"weight_decay": math.nan}, {"momentum": 1}, {"betas": (0.9, 1)}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Muon([nn.Parameter(torch.zeros(1))], **settings)


def test_sparse_gradients_are_refused():
    table = nn.Embedding(4, 3, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse=False"):
        Muon(table.parameters()).step()
