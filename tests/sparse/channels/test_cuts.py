import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from runner.errors import UserError
from runner.models.residual import CifarResNet
from runner.sparse.channels.allocation import Taylor, allocate, allowed_sizes
from runner.sparse.channels.options import ChannelsOptions
from runner.sparse.channels.strategy import ChannelPruning
from runner.sparse.stages import LiveWeights, ModelState
from runner.sparse.structure.architecture import apply_architecture
from runner.sparse.structure.channels import Channels
from runner.sparse.structure.refit import InputProducts
from tests.sparse.growth.nets import Branches, SizeInAttribute, Transformer, Tutorial, from_torchvision, roughen
from tests.sparse.marks import slow
from tests.sparse.pruning.harness import run_facts


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def facts_of(model, inputs, **changes):
    """With no steps to watch, nothing is refitted."""
    changes = {"from_weights": True, "rehearse": lambda *_: None, **changes}
    return run_facts(lambda: copy.deepcopy(model), example=lambda side: inputs, **changes)


def built(model, state):
    small = copy.deepcopy(model)
    apply_architecture(small, state.architecture)
    small.load_state_dict(state.weights)
    return small.eval()


def cut(model, inputs, **options):
    """The cut model, and the whole one with every parameter that the cut removed set to zero."""
    strategy = ChannelPruning(ChannelsOptions(**{"score": "magnitude", **options}))
    strategy.plan(facts_of(model, inputs))
    weights = copy.deepcopy(model.state_dict())
    # Optimizer state follows the weights, so numbering its entries shows which ones are left.
    numbers = {name: {"entry": torch.arange(it.numel()).view(it.shape)} for name, it in model.named_parameters()}
    state = strategy.begin(ModelState(weights, numbers))
    silenced = copy.deepcopy(model).eval()
    for name, parameter in silenced.named_parameters():
        parameter.data *= (
            torch.zeros(parameter.numel()).index_fill(0, numbers[name]["entry"].flatten(), 1).view_as(parameter)
        )
    return built(model, state), silenced


def flops(model, inputs):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.eval()(inputs)
    return counter.get_total_flops()


def assert_same_outputs(small, silenced, inputs):
    with torch.no_grad():
        expected = silenced(inputs)
        assert expected.std() > 1e-3
        torch.testing.assert_close(small(inputs), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "squeezenet1_1", "regnet_y_400mf"])
@pytest.mark.slow
def test_a_cut_model_meets_its_target_and_equals_the_silenced_one(name):
    model, images = from_torchvision(name), torch.randn(4, 3, 32, 32)
    roughen(model, images)
    small, silenced = cut(model, images[:2], flops=0.4)
    assert 0.38 <= flops(small, images) / flops(model, images) <= 0.4
    assert_same_outputs(small, silenced, images)
    widths = [[layer.out_channels for layer in it.modules() if isinstance(layer, nn.Conv2d)] for it in (model, small)]
    assert all(new == old or new % 8 == 0 for old, new in zip(*widths, strict=True))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(2, 13), st.integers(2, 13), st.floats(0.15, 0.95))
def test_so_does_one_with_concatenations_groups_and_gates(left, right, share):
    model, images = Branches(left, right), torch.randn(4, 3, 8, 8)
    roughen(model, images)
    small, silenced = cut(model, images, flops=share)
    assert 0.8 * share <= flops(small, images) / flops(model, images) <= share
    assert_same_outputs(small, silenced, images)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(10, 3 * 32), nn.Linear(32, 5)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_narrower_heads_keep_their_temperature(caplog):
    caplog.set_level("INFO")
    model, tokens = Attending(), 3 * torch.randn(2, 6, 10)
    small, silenced = cut(model, tokens)
    assert small.out.in_features == 16
    assert "qkv 96 to 48" in caplog.text
    assert_same_outputs(small, silenced, tokens)


class AttendingByLiteral(Attending):
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_a_fused_layer_that_stays_whole_is_given_the_reason_of_its_heads():
    with pytest.raises(UserError, match="qkv stays whole: the model's code fixes its size"):
        cut(AttendingByLiteral(), torch.zeros(2, 6, 10))


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, num_hidden_layers=2, **sizes))


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (Transformer, torch.ones(2, 5, dtype=torch.long)),
        *slow((llama, torch.ones(2, 5, dtype=torch.long))),
        *slow((lambda: from_torchvision("swin_t"), torch.ones(2, 3, 32, 32))),
        (Tutorial, torch.ones(2, 3, 8, 8)),
        (SizeInAttribute, torch.ones(2, 3, 8, 8)),
    ],
)
def test_transformers_and_sizes_held_in_code_are_cut_too(build, inputs):
    model = build()
    small, _ = cut(model, inputs)
    assert 0.44 <= flops(small, inputs) / flops(model, inputs) <= 0.5


def test_excluded_layers_and_those_coupled_with_them_keep_their_outputs():
    small, _ = cut(CifarResNet(depth=8), torch.zeros(2, 3, 8, 8), flops=0.6, exclude=("layer3.0.conv2", "layer1"))
    kept = (small.layer3[0].conv2, small.layer3[0].downsample[0], small.stem[0], small.layer1[0].conv1)
    assert [layer.out_channels for layer in kept] == [64, 64, 16, 16]


def test_a_given_multiple_holds_or_the_target_is_refused():
    model, images = CifarResNet(depth=8, width=24), torch.zeros(2, 3, 8, 8)
    small, _ = cut(model, images, flops=0.3, width_multiple=12)
    assert {layer.out_channels % 12 for layer in small.modules() if isinstance(layer, nn.Conv2d)} == {0}
    # With 12 channels everywhere: the stem, two layers at each of three sizes, two shortcuts and the head.
    least = 2 * 2 * (64 * 27 * 12 + 2 * (64 + 16 + 4) * 9 * 144 + (16 + 4) * 144 + 120) / flops(model, images)
    with pytest.raises(UserError, match=f"least .* is {math.ceil(1e4 * least) / 1e4:g}.*lower sparse.width_multiple"):
        cut(model, images, flops=0.05, width_multiple=12)


def test_the_weakest_channels_go_from_the_layer_that_can_spare_them():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    with torch.no_grad():
        for layer in model[::2]:
            layer.weight.fill_(1)
        model[2].bias.copy_(torch.arange(4))
        model[2].weight[[0, 2]] = model[4].weight[:, [0, 2]] = 0.01
    small, _ = cut(model, torch.zeros(2, 4), flops=0.7, width_multiple=1)
    assert (small[0].out_features, small[2].bias.tolist()) == (4, [1, 3])


def test_equal_magnitudes_give_an_even_cut_though_the_narrow_layers_cost_the_most():
    model = CifarResNet(depth=8, width=32)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    small, _ = cut(model, torch.zeros(2, 3, 8, 8), flops=0.25, width_multiple=1)
    pairs = (pair for pair in zip(small.modules(), model.modules(), strict=True) if isinstance(pair[0], nn.Conv2d))
    # Half of every width is a quarter of the FLOPs.
    assert all(0.4 <= new.out_channels / old.out_channels <= 0.6 for new, old in pairs)


def test_the_taylor_score_is_the_squared_gradient_of_a_gate_on_the_channel():
    model, sums, expected = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), {}, 0
    hook = Taylor(LiveWeights(dict(model[2].named_parameters("2")), None, dict), sums, {})
    for step, skipped in enumerate([False, True, False]):
        gates = torch.ones(6, requires_grad=True)
        model.zero_grad()
        model[2](model[:2](torch.randn(5, 4)) * gates).square().sum().backward()
        with torch.no_grad():
            hook.with_gradients(step, torch.tensor(skipped))
        expected += (not skipped) * gates.grad.square()
    totals = Channels(facts_of(model, torch.zeros(2, 4)), ModelState({})).totals(sums)
    torch.testing.assert_close(totals["0.weight"].float(), expected)


@pytest.mark.parametrize("layer", [nn.Linear, lambda *sizes: nn.Conv2d(*sizes, 3, padding=1)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_layer_makes_up_for_inputs_that_are_multiples_of_those_it_keeps(layer, is_masked):
    model, grams = nn.Sequential(layer(4, 6), nn.ReLU(), layer(6, 3)), {}
    inputs = torch.randn(64, 4, *[5] * (model[0].weight.ndim - 2))
    for tensor in model[0].parameters():
        tensor.data[3:] = 2 * tensor.data[:3]
    hook = InputProducts(LiveWeights({}, None, dict, model=model), grams)
    expected = model(inputs)
    hook.with_gradients(1, torch.tensor(False))
    weights = copy.deepcopy(model.state_dict())
    masks = {"2.weight": weights["2.weight"] > 0} if is_masked else {}
    state = ModelState(dict(weights), ema=dict(weights), masks=masks)
    state = Channels(facts_of(model, inputs[:2]), state).keep({"0.weight": range(3)}, grams=grams)
    torch.testing.assert_close(state.ema, state.weights)
    if is_masked:
        assert torch.equal(state.weights["2.weight"], weights["2.weight"][:, :3])
    else:
        assert (built(model, state)(inputs) - expected).norm() < 0.02 * expected.norm()


def test_a_layer_that_takes_its_channels_along_another_axis_is_not_refitted():
    class ChannelsFirst(nn.Linear):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    model, grams = nn.Sequential(ChannelsFirst(4, 6), nn.Conv1d(6, 2, 1)), {}
    hook = InputProducts(LiveWeights({}, None, dict, model=model), grams)
    model(torch.ones(2, 4, 5))
    hook.with_gradients(1, torch.tensor(False))
    assert list(grams) == ["1.weight"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 8), st.floats(0, 1), st.booleans())
def test_an_allocation_fits_where_any_can_and_leaves_no_room_for_another_step(widths, step, share, are_dead):
    def cost(sizes, only):
        return sum(one * other for one, other in itertools.pairwise([3, *sizes.values(), 2]))

    allowed = {str(index): allowed_sizes(width, step, step) for index, width in enumerate(widths)}
    scores = {name: torch.rand(choices[0]) * (not are_dead) for name, choices in allowed.items()}
    budget = share * cost({name: choices[0] for name, choices in allowed.items()}, None)
    sizes, least = allocate(scores, allowed, cost, budget, {}), {name: choices[-1] for name, choices in allowed.items()}
    assert all(size > 0 and (size % step == 0 or size == allowed[name][0]) for name, size in sizes.items())
    assert cost(sizes, None) <= budget or sizes == least
    for name, choices in allowed.items():
        assert all(cost(sizes | {name: size}, None) > budget for size in choices if size > sizes[name])


@pytest.mark.parametrize(
    ("options", "changes", "steps"),
    [
        ({}, {"epochs": 4}, [20]),
        ({}, {"epochs": 4, "from_weights": False}, [5, 15]),
        ({}, {"epochs": 1, "from_weights": False}, [1, 4]),
        ({"cuts": 3}, {"epochs": 10}, [10, 10, 30]),
        ({"cuts": 2}, {"epochs": 1}, [2, 3]),
        ({"cuts": 2, "start_epoch": 0.4, "end_epoch": 3}, {"epochs": 4}, [2, 13, 5]),
    ],
)
def test_the_stages_fill_the_budget(options, changes, steps):
    facts = facts_of(Tutorial(), torch.zeros(2, 3, 8, 8), **changes)
    assert [stage.steps for stage in ChannelPruning(ChannelsOptions(**options)).plan(facts)] == steps
