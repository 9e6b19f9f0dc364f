import pytest
import torch
from torch import nn

from runner.models.quicknet import QuickNet
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.plan import GrowthPlan, Size
from runner.sparse.structure.architecture import apply_architecture
from runner.sparse.structure.trace import Inputs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correlated_images(channels=3):
    return torch.randn(200, channels, 16, 16) + 3 * torch.randn(200, 1, 1, 1)


@pytest.mark.parametrize("channels", [1, 3])
def test_fitted_filters_give_uncorrelated_values_of_variance_one_and_their_negatives(channels):
    model, images = QuickNet(channels, width=8), correlated_images(channels)
    model.fit_to_data(images)
    values, negatives = model.whitening(images).movedim(1, -1).flatten(0, 2).chunk(2, dim=1)
    torch.testing.assert_close(values.T @ values / len(values), torch.eye(4 * channels), atol=2e-3, rtol=0)
    torch.testing.assert_close(negatives, -values)


def test_images_without_variance_give_bounded_filters():
    model = QuickNet(width=8)
    model.fit_to_data(torch.ones(4, 3, 8, 8))
    assert model.whitening.filters.abs().max() < 50


def test_the_filters_are_saved_and_never_trained():
    model, images = QuickNet(width=8), correlated_images()
    model.fit_to_data(images)
    fitted = model.whitening(images)
    model(images).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.1).step()
    loaded = QuickNet(width=8)
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded.whitening(images), fitted)


def test_every_convolution_starts_by_passing_its_channels_on():
    convolutions = [module for module in QuickNet(width=16).modules() if isinstance(module, nn.Conv2d)]
    assert len(convolutions) == 6
    for conv in convolutions:
        features, shared = torch.randn(2, conv.in_channels, 5, 5), min(conv.in_channels, conv.out_channels)
        output = conv(features)
        torch.testing.assert_close(output[:, :shared], features[:, :shared])
        assert output.std((0, 2, 3)).min() > 0


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 8, 8), (3, 33, 47)])
def test_it_takes_other_sizes_and_grey_images(shape):
    assert QuickNet(shape[0], 7, width=8)(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("small", [Size(width=0.5), Size(depth=0.5)])
def test_growth_keeps_the_filters_and_the_outputs(small):
    model, images = QuickNet(width=16, blocks=2).eval(), correlated_images()[:16]
    plan = GrowthPlan(
        model, Inputs((images[:2],)), [small, Size()], GrowthOptions(width_multiple=1, grow_heads=True, keep_stem=True)
    )
    stage = QuickNet(width=16, blocks=2).eval()
    apply_architecture(stage, plan.architecture(small))
    stage.load_state_dict(plan.shrink(model.state_dict(), small))
    stage.fit_to_data(images)
    assert sum(map(torch.numel, stage.parameters())) < 0.7 * sum(map(torch.numel, model.parameters()))
    model.load_state_dict(plan.grow(stage.state_dict(), small, Size(), model.state_dict()))
    torch.testing.assert_close(model(images), stage(images), atol=1e-4, rtol=1e-4)
