import pytest
import torch
import torchvision

from runner.models.blank import BlankWeights
from tests.support import MODELS


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def swish_unit(fan_in, width):
    return 9 * fan_in * width + 3 * width


@pytest.mark.parametrize(
    ("kind", "shape", "parameters"),
    [
        ("toy", (3, 32, 32), 17_312),
        ("lenet300", (1, 28, 28), 266_610),
        ("mlp_bn", (1, 28, 28), 785 * 100 + 200 + 101 * 10),
        ("resnet20", (3, 32, 32), 272_474),
        ("convnet", (1, 28, 28), 9 * 32 + 64 + 9 * 32 * 64 + 128 + 8 * (9 * 64 * 64 + 128) + 650),
        (
            "swishnet",
            (3, 32, 32),
            sum(swish_unit(a, b) + 2 * swish_unit(b, b) for a, b in ((3, 64), (64, 128), (128, 256))) + 2570,
        ),
    ],
)
def test_size_and_output(kind, shape, parameters):
    model = MODELS[kind]()
    assert count(model) == parameters
    assert model(torch.zeros(2, *shape)).shape == (2, 10)


def test_resnet18_is_torchvisions():
    model = MODELS["torchvision"]("resnet18", (3, 32, 32), num_classes=10)
    assert count(model) == 11_181_642
    torchvision.models.resnet18(num_classes=10).load_state_dict(model.state_dict())


def test_torchvision_model_takes_the_datasets_channels_and_classes():
    model = MODELS["torchvision"]("mobilenet_v3_small", (1, 28, 28), num_classes=2)
    assert model(torch.zeros(2, 1, 28, 28)).shape == (2, 2)


@pytest.mark.parametrize("name", ["resnet18", "swin_v2_t"])
@pytest.mark.slow_after(1)
def test_a_blank_model_draws_nothing_and_is_the_real_one_once_loaded(name):
    real, generator = MODELS["torchvision"](name, (1, 32, 32), 2).eval(), torch.get_rng_state()
    with BlankWeights():
        blank = MODELS["torchvision"](name, (1, 32, 32), 2).eval()
    assert torch.equal(torch.get_rng_state(), generator)
    blank.load_state_dict(real.state_dict())
    images = torch.randn(2, 1, 32, 32)
    assert torch.equal(blank(images), real(images))
