import pytest
import torch
from torch import nn

from runner.models.zoo import torchvision_model
from runner.sparse.structure.architecture import AbsentBlock
from tests.sparse.growth.nets import EndsInRelu, Transformer, count, from_torchvision, largest_change, stages
from tests.support import MODELS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def present(container):
    return sum(not isinstance(child, AbsentBlock) for child in container)


def test_toy_has_msmodelslims_parameter_counts():
    assert [count(m) for m in stages(MODELS["toy"](), torch.randn(2, 3, 8, 8), "depth")] == [4_640, 8_864, 17_312]


@pytest.mark.slow
def test_resnet50_counts_each_groups_first_block_and_rounds_up():
    images = torch.randn(4, 3, 32, 32)
    models = stages(torchvision_model("resnet50"), images, "depth")
    groups = [[present(layer) for layer in (m.layer1, m.layer2, m.layer3, m.layer4)] for m in models]
    assert groups == [[1, 1, 2, 1], [2, 2, 3, 2], [3, 4, 6, 3]]
    assert largest_change(models, images) < 1e-4


@pytest.mark.parametrize(
    ("name", "absent"),
    # At a quarter: runs of 2,3,4,3,3 keep one each; 3,3,9,3 keep 1,1,3,1; 3,6,6 keep 1,2,2; 2,2,6,2 keep 1,1,2,1.
    [("mobilenet_v2", 10), ("convnext_tiny", 12), ("regnet_y_400mf", 10), ("swin_t", 7), ("vit_b_32", 9)],
)
@pytest.mark.slow
def test_residual_models_keep_their_logits(name, absent):
    model, images = from_torchvision(name), torch.randn(4, 3, 32, 32)
    models = stages(model, images, "depth", (0.25, 1.0))
    assert sum(isinstance(module, AbsentBlock) for module in models[0].modules()) == absent
    assert largest_change(models, images) < 1e-4
    assert repr(models[-1]) == repr(model)


def test_width_and_depth_together_keep_the_logits():
    images = torch.randn(4, 3, 8, 8)
    assert largest_change(stages(MODELS["resnet20"](), images, "width+depth"), images) < 1e-4


def test_a_skip_connection_in_the_parent_is_not_doubled():
    tokens = torch.randint(11, (2, 5))
    models = stages(Transformer(), tokens, "depth")
    assert [present(model.layers) for model in models] == [1, 2, 4]
    assert largest_change(models, tokens) < 1e-4


def test_a_new_branch_that_ends_in_relu_still_learns():
    inputs = torch.randn(16, 8)
    models = stages(nn.Sequential(EndsInRelu(8), EndsInRelu(8), nn.Linear(8, 3)), inputs, "depth", (0.5, 1.0))
    assert largest_change(models, inputs) < 1e-4
    models[-1].train()(inputs).square().sum().backward()
    assert models[-1][1].norm.weight.grad.abs().min() > 0


def test_a_flat_sequential_repeats_in_layer_norm_activation_units():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())]
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), *hidden, nn.Linear(8, 3))
    assert [present(each) for each in stages(model, torch.randn(4, 4), "depth")] == [4, 7, 13]


def test_copy_starts_new_blocks_from_the_old_ones_in_turn():
    _, half, full = stages(MODELS["convnet"](width=8), torch.randn(2, 1, 8, 8), "depth", init="copy")
    assert torch.equal(full.blocks[2].conv1.weight, half.blocks[0].conv1.weight)
    assert torch.equal(full.blocks[3].bn2.running_var, half.blocks[1].bn2.running_var)


def test_parallel_branches_are_not_a_run():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

        def forward(self, x):
            return sum(expert(x) for expert in self.experts)

    assert present(stages(Experts(), torch.randn(2, 6), "depth")[0].experts) == 4


def test_a_frozen_block_is_never_left_out():
    model = nn.Sequential(EndsInRelu(8), EndsInRelu(8).requires_grad_(False), EndsInRelu(8))
    small = stages(model, torch.randn(4, 8), "depth")[0]
    assert [isinstance(block, AbsentBlock) for block in small] == [False, False, True]


def test_a_normalised_weight_is_not_zeroed():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

        def forward(self, x):
            return x + self.layer(x)

    inputs = torch.randn(4, 8)
    small, full = stages(nn.Sequential(Block(), Block()), inputs, "depth", (0.5, 1.0))
    assert present(small) == 1
    assert full(inputs).isfinite().all()
