from dataclasses import make_dataclass

import pytest
import torch

from runner.errors import UserError
from runner.utils.model_calls import counting_flops, logits_of

MAIN, OTHER = torch.ones(1), torch.zeros(1)


@pytest.mark.parametrize(
    "output",
    [
        (MAIN, OTHER),
        {"aux": OTHER, "logits": MAIN},
        {"scores": [MAIN], "aux": OTHER},
        make_dataclass("Output", ["loss", "logits"])(None, MAIN),
    ],
)
def test_the_named_output_wins_over_the_first(output):
    assert logits_of(output) is MAIN


def test_an_output_without_a_tensor_is_refused():
    with pytest.raises(UserError, match="returns NoneType"):
        logits_of(None)


def test_a_grouped_convolution_costs_two_forward_passes_backward():
    layer, images = torch.nn.Conv2d(8, 8, 3, groups=8), torch.ones(1, 8, 6, 6, requires_grad=True)
    with counting_flops() as counter:
        layer(images).sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 8 * 4 * 4 * 9)
