import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.hardware.base import Device
from runner.hardware.cpu_convolutions import use_matrix_products
from runner.hardware.options import DeviceOptions
from tests.hardware.kit import engine_for


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(size=pairs(1, 4), kernel=pairs(1, 5), stride=pairs(1, 3), padding=pairs(0, 3), bias=st.booleans())
def test_outputs_and_gradients_are_the_convolutions(size, kernel, stride, padding, bias):
    kernel = tuple(min(taps, side + 2 * pad) for taps, side, pad in zip(kernel, size, padding, strict=True))
    plain = nn.Conv2d(3, 4, kernel, stride, padding, bias=bias).double()
    ours = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    use_matrix_products(ours)
    images = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
    results = []
    for layer in (plain, ours):
        output = layer(images)
        results.append((output, torch.autograd.grad(output.sin().sum(), [images, *layer.parameters()])))
    torch.testing.assert_close(*results)


def test_taps_that_meet_only_padding_cost_nothing():
    layer = nn.Conv2d(8, 8, 3, padding=1)
    use_matrix_products(layer)
    for side, products in ((1, 1), (2, 16), (3, 81)):
        with FlopCounterMode(display=False) as counter:
            layer(torch.zeros(1, 8, side, side))
        assert counter.get_total_flops() == 2 * 8 * 8 * products


class Blurs(nn.Conv2d):
    """Skipping pixels before this layer would change its result."""

    def forward(self, images):
        blurred = nn.functional.avg_pool2d(images, 3, 1, 1)
        return nn.functional.conv2d(blurred, weight=self.weight, bias=self.bias, stride=2)


STRIDED_1X1 = {
    "plain": lambda channels: nn.Conv2d(channels, 14, 1, 2),
    "unequal strides": lambda channels: nn.Conv2d(channels, 14, 1, (1, 3)),
    "dilated": lambda channels: nn.Conv2d(channels, 14, 1, 2, dilation=2),
    "grouped": lambda channels: nn.Conv2d(2 * channels, 14, 1, 2, groups=2),
    "valid": lambda channels: nn.Conv2d(channels, 14, 1, 2, "valid"),
    "padded": lambda channels: nn.Conv2d(channels, 14, 1, 2, 1),
    "reflected": lambda channels: nn.Conv2d(channels, 14, 1, 2, 1, padding_mode="reflect"),
    "timm's same": lambda channels: Conv2dSame(channels, 14, 1, 2),
    "timm's standardized": lambda channels: StdConv2d(channels, 14, 1, 2, eps=0.1),
    "own": lambda channels: Blurs(channels, 14, 1, 2),
    "1d": lambda channels: nn.Conv1d(channels, 14, 1, 2),
    "3d": lambda channels: nn.Conv3d(channels, 14, 1, 2),
}


class ChannelsMovedFirst(nn.Sequential):
    def forward(self, features):
        return super().forward(features.movedim(-1, 1))


def assert_gradients_are_float64s(model, features, **settings):
    """oneDNN has no float64, so that type runs on torch's own kernels."""
    exact = copy.deepcopy(model).double()
    exact(features.double()).sin().mean().backward()
    engine = engine_for(model, Device(DeviceOptions(channels_last=False)), **settings)
    engine.backward(engine.forward(features).sin().mean())
    for name, parameter in exact.named_parameters():
        torch.testing.assert_close(engine.parameters[name].grad, parameter.grad.float())
    engine.close()


@pytest.mark.parametrize("kind", STRIDED_1X1)
def test_a_narrow_strided_1x1_convolution_has_the_right_gradients(kind):
    """oneDNN's own kernel corrupts the heap on most of these."""
    torch.manual_seed(0)
    for channels in (2, 3, 4, 7, 12, 16):
        layer = STRIDED_1X1[kind](channels)
        size = {1: (512,), 2: (32, 32), 3: (4, 16, 16)}[len(layer.stride)]
        assert_gradients_are_float64s(ChannelsMovedFirst(layer), torch.randn(8, *size, layer.in_channels))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_is_given_no_narrow_strided_1x1_convolution(monkeypatch, backend):
    compile_, strides = torch.compile, []

    def noting_strides(graph, inputs):
        calls = [node for node in graph.graph.nodes if node.target is torch.conv2d]
        strides.extend(node.args[3] if len(node.args) > 3 else node.kwargs.get("stride", 1) for node in calls)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_(model, backend=noting_strides, fullgraph=True))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 6, 1, 2), StdConv2d(6, 14, 1, 2))
    assert_gradients_are_float64s(model, torch.randn(8, 3, 32, 32), compile=True)
    assert strides == [(1, 1), 1, 1]
