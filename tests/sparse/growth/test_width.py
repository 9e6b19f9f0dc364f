import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.models.zoo import torchvision_model
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.plan import GrowthPlan, Size
from runner.sparse.structure.trace import Inputs
from tests.sparse.growth.nets import (
    Branches,
    SizeInAttribute,
    Transformer,
    Tutorial,
    count,
    from_torchvision,
    largest_change,
    stages,
)
from tests.sparse.marks import slow
from tests.support import MODELS

INITS = ["preserve", "copy", "pairs"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("build", "shape", "counts"),
    [
        (MODELS["toy"], (3, 8, 8), [1_256, 4_560, 17_312]),
        (MODELS["lenet300"], (1, 28, 28), [61_035, 125_810, 266_610]),
        *slow((lambda: torchvision_model("resnet50"), (3, 32, 32), [1_993_976, 6_917_640, 25_557_032])),
    ],
)
def test_stages_have_msmodelslims_parameter_counts(build, shape, counts):
    assert [count(model) for model in stages(build(), torch.randn(2, *shape), "width")] == counts


ZOO = [
    *("resnet18", "resnet50", "resnext50_32x4d", "vgg11_bn", "densenet121", "squeezenet1_1", "mobilenet_v2"),
    *("mobilenet_v3_small", "efficientnet_b0", "regnet_y_400mf", "convnext_tiny", "shufflenet_v2_x1_0"),
    *("vit_b_32", "swin_t"),
]


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.slow
def test_torchvision_models_shrink_train_and_end_as_they_were(name):
    model, images = from_torchvision(name), torch.randn(4, 3, 32, 32)
    small, full = stages(model, images, "width", scales=(0.5, 1.0))
    # Half the channels are a quarter of the weights, but ShuffleNet's shuffled stream must stay whole.
    assert count(small) < (0.6 if name == "shufflenet_v2_x1_0" else 0.28) * count(model)
    assert repr(full) == repr(model)
    model.load_state_dict(full.state_dict(), strict=True)
    if name not in ("vit_b_32", "swin_t"):  # wider heads change attention's temperature
        with torch.no_grad():
            assert torch.allclose(small.eval()(images), model.eval()(images), atol=1e-4)
    small.train()(images).square().sum().backward()
    assert all(parameter.grad is not None for parameter in small.parameters())


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    left=st.integers(1, 13),
    right=st.integers(1, 13),
    scales=st.lists(st.floats(0.05, 0.95), min_size=1, max_size=3).map(sorted),
    init=st.sampled_from(INITS),
    multiple=st.sampled_from([1, 4]),
)
def test_outputs_survive_any_widths_and_scales(left, right, scales, init, multiple):
    model, images = Branches(left, right), torch.randn(4, 3, 8, 8)
    models = stages(model, images, "width", (*scales, 1.0), init=init, width_multiple=multiple)
    assert largest_change(models, images) < 1e-4
    assert [count(each) for each in models] == sorted(count(each) for each in models)
    assert repr(models[-1]) == repr(model)


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("init", INITS)
@pytest.mark.parametrize("name", ["convnet", "mlp_bn", *slow("lenet300", "swishnet", "resnet20")])
def test_built_in_models_keep_their_logits(name, init, rescale):
    images = torch.randn(4, 3, 12, 12) if name in ("swishnet", "resnet20") else torch.randn(4, 1, 28, 28)
    assert largest_change(stages(MODELS[name](), images, "width", init=init, rescale=rescale), images) < 1e-4


def test_rescale_divides_old_weights_by_the_root_of_the_fan_in_ratio():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    small, full = stages(model, torch.randn(6, 4), "width", (0.25, 1.0), rescale=True)
    assert torch.allclose(full[2].weight[:2, :2], small[2].weight / 2)
    assert torch.equal(full[4].weight[:, :2], small[4].weight)


@pytest.mark.parametrize("init", INITS)
def test_new_units_are_neither_dead_nor_copies_after_ten_steps(init):
    images, labels = torch.randn(32, 1, 12, 12), torch.randint(10, (32,))
    _, model = stages(MODELS["convnet"](width=16, blocks=2), images, "width", (0.5, 1.0), init=init)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    for name, weight in model.named_parameters():
        if weight.ndim == 4:
            assert (weight - before[name]).flatten(1).abs().amax(1).min() > 1e-5, name
            assert weight.transpose(0, 1).flatten(1).abs().amax(1).min() > 1e-4, name
            assert torch.pdist(weight.flatten(1)).min() > 1e-3, name


def test_a_literal_size_keeps_only_its_own_channels_whole(caplog):
    images = torch.randn(4, 3, 8, 8)
    models = stages(Tutorial(), images, "width")
    small = models[0]
    assert (small.conv1.out_channels, small.conv2.out_channels, small.fc1.out_features) == (2, 16, 10)
    assert "Keeping conv2 at full width: the model's code fixes its size" in caplog.text
    assert largest_change(models, images) < 1e-4


def test_a_size_in_an_attribute_follows_its_channels(caplog):
    images = torch.randn(4, 3, 8, 8)
    models = stages(SizeInAttribute(), images, "width")
    assert [(model.flat, model.unrelated) for model in models] == [(64, 16), (128, 16), (256, 16)]
    assert not caplog.text
    assert largest_change(models, images) < 1e-4


def test_attention_narrows_each_head_and_tied_weights_stay_tied():
    models = stages(Transformer(), torch.randint(11, (2, 5)), "width")
    assert [(model.layers[3].heads, model.layers[3].head_dim) for model in models] == [(3, 4), (3, 8), (3, 16)]
    assert all(model.head.weight is model.embed.weight for model in models)


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 16), nn.InstanceNorm2d(16, affine=True), nn.LayerNorm([16, 6, 6])])
def test_other_norms_keep_their_logits_when_the_width_doubles(norm):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), norm, nn.GELU(), nn.Flatten(), nn.Linear(16 * 36, 5))
    images = torch.randn(4, 3, 8, 8)
    models = stages(model, images, "width")
    assert models[0][0].out_channels == 4
    assert largest_change(models, images) < 1e-4


def test_an_unknown_operator_keeps_its_channels_whole(caplog):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.fft(x).abs()

    model = nn.Sequential(nn.Linear(4, 12), Spectrum(), nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 3))
    small = stages(model, torch.randn(2, 4), "width")[0]
    assert (small[0].out_features, small[2].out_features) == (12, 5)
    assert "cannot follow channels through _fft" in caplog.text


def test_widths_round_up_and_to_the_multiple():
    model = nn.Sequential(nn.Linear(4, 50), nn.ReLU(), nn.Linear(50, 6), nn.ReLU(), nn.Linear(6, 3))
    for multiple, widths in ((1, (13, 2)), (8, (16, 6))):
        small = stages(model, torch.randn(2, 4), "width", width_multiple=multiple)[0]
        assert (small[0].out_features, small[2].out_features) == widths


def test_planning_leaves_the_model_and_the_random_stream_alone():
    model, images = Branches(), torch.randn(2, 3, 8, 8)
    weights, stream = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    GrowthPlan(
        model,
        Inputs((images,)),
        [Size(0.5, 0.5), Size()],
        GrowthOptions(width_multiple=1, grow_heads=True, keep_stem=True),
    )
    assert model.training
    assert torch.equal(stream, torch.get_rng_state())
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())


def test_frozen_weights_and_constant_buffers_keep_their_values(caplog):
    class Positioned(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.register_buffer("table", torch.arange(8.0))

        def forward(self, x):
            return super().forward(x) + self.table

    model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), Positioned(), nn.Linear(8, 8), nn.Linear(8, 2))
    sizes = [Size(0.5), Size()]
    plan = GrowthPlan(
        model, Inputs((torch.randn(2, 4),)), sizes, GrowthOptions(width_multiple=1, grow_heads=True, keep_stem=True)
    )
    assert plan.architecture(sizes[0])["shapes"] == {"2.weight": [4, 8], "2.bias": [4], "3.weight": [2, 4]}
    assert "frozen weights" in caplog.text
    assert "buffer of constants" in caplog.text


def test_outputs_in_a_dataclass_stay_whole_and_kept_activations_are_no_obstacle():
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor

    class Net(nn.Sequential):
        def forward(self, x):
            self.kept = super().forward(x)
            return Output(self.kept)

    model, inputs = Net(nn.Linear(4, 8), nn.Linear(8, 10)), torch.randn(2, 4)
    model(inputs)
    plan = GrowthPlan(
        model, Inputs((inputs,)), [Size(0.5), Size()], GrowthOptions(width_multiple=1, grow_heads=True, keep_stem=True)
    )
    assert plan.architecture(Size(0.5))["shapes"]["1.weight"] == [10, 4]
