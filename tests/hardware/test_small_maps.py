import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.hardware.small_maps import use_matrix_products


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


def test_a_strided_shortcut_of_few_channels_has_the_right_gradients():
    """oneDNN's own kernel corrupts the heap on these."""
    torch.manual_seed(0)
    for channels in range(1, 17):
        exact = nn.Conv2d(channels, 14, 1, stride=2).double()
        ours = copy.deepcopy(exact).to(torch.float32, memory_format=torch.channels_last)
        use_matrix_products(ours)
        images = torch.randn(8, 31, 32, channels).permute(0, 3, 1, 2)
        for layer in (exact, ours):
            layer(images.to(layer.weight.dtype)).sin().mean().backward()
        torch.testing.assert_close(ours.weight.grad, exact.weight.grad.float())
