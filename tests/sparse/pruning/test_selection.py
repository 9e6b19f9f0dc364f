import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.sparse.pruning.masks import count_zeros, prunable_names
from runner.sparse.pruning.selection import n_of_m_mask, prune_smallest, prune_sparing_layers


def dense(weights):
    return {name: torch.ones(weight.shape, dtype=torch.bool) for name, weight in weights.items()}


def pruned_count(masks):
    return sum(int((~mask).sum()) for mask in masks.values())


def test_the_smallest_magnitudes_go_whatever_their_sign_or_layer():
    weights = {"a": torch.tensor([[-5.0, 0.1], [3.0, -0.2]]), "b": torch.tensor([0.15, -4.0])}
    masks = prune_smallest(weights, dense(weights), 3)
    assert masks["a"].tolist() == [[True, False], [True, False]]
    assert masks["b"].tolist() == [False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_100_equal_weights_lose_exactly_30_shared_between_layers(dtype):
    weights = {"a": torch.ones(50, dtype=dtype), "b": -torch.ones(50, dtype=dtype)}
    assert [int((~mask).sum()) for mask in prune_smallest(weights, dense(weights), 30).values()] == [15, 15]


def test_a_survivor_that_happens_to_be_zero_is_not_taken_for_pruned():
    weights, masks = {"a": torch.tensor([0.0, 0.0, 9.0, 1.0])}, {"a": torch.tensor([True, True, False, True])}
    assert prune_smallest(weights, masks, 1)["a"].tolist() == [True, True, False, True]


def test_a_global_threshold_over_more_than_2_to_the_24_weights():
    size = 2**23 + 500
    weights = {"even": torch.arange(size) * 2.0, "odd": torch.arange(size) * -2.0 - 1}
    masks = prune_smallest(weights, dense(weights), 15_000_001)
    assert not masks["even"][:7_500_001].any() and masks["even"][7_500_001:].all()
    assert not masks["odd"][:7_500_000].any() and masks["odd"][7_500_000:].all()


def test_channels_last_weights_get_the_same_masks():
    weight = torch.randn(4, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    other, masks = weight.contiguous(memory_format=torch.channels_last), dense({"w": weight})
    assert torch.equal(prune_smallest({"w": other}, masks, 144)["w"], weight.abs() > weight.abs().median())
    assert torch.equal(n_of_m_mask(other, masks["w"], 2, 4), n_of_m_mask(weight, masks["w"], 2, 4))


def test_a_layer_that_would_be_emptied_keeps_its_largest_weight_and_the_count_stays_exact():
    weights = {"small": torch.tensor([0.1, 0.3, 0.2]), "large": torch.tensor([4.0, 1.0, 3.0, 2.0])}
    masks, emptied = prune_sparing_layers(weights, dense(weights), 4)
    assert emptied == ["small"]
    assert masks["small"].tolist() == [False, True, False]
    assert masks["large"].tolist() == [True, False, True, False]


def test_n_of_m_groups_run_along_the_input_channels():
    weight = torch.tensor([[1.0, 9.0], [-4.0, 8.0], [3.0, 7.0], [2.0, 6.0]]).view(1, 4, 1, 2)
    mask = n_of_m_mask(weight, torch.ones_like(weight, dtype=torch.bool), 2, 4)
    assert mask.view(4, 2).tolist() == [[False, True], [True, True], [True, False], [False, False]]


VALUES = st.sampled_from([0.0, -0.0, 1.0, -1.0, 0.5, math.inf, math.nan]) | st.floats(-4, 4, width=32)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.lists(st.tuples(VALUES, st.booleans()), min_size=1, max_size=12), min_size=1, max_size=4), st.data())
def test_masks_are_exact_nested_and_take_the_smallest(layers, data):
    weights = {str(at): torch.tensor([value for value, _ in layer]) for at, layer in enumerate(layers)}
    before = {str(at): torch.tensor([alive for _, alive in layer]) for at, layer in enumerate(layers)}
    zeros = data.draw(st.integers(0, sum(map(len, layers))))

    after = prune_smallest(weights, before, zeros)

    assert pruned_count(after) == max(zeros, pruned_count(before))
    was, now = torch.cat(list(before.values())), torch.cat(list(after.values()))
    assert was.tolist() == [alive for layer in layers for _, alive in layer]
    assert not (now & ~was).any()
    sizes = torch.cat(list(weights.values())).abs().nan_to_num(nan=9, posinf=9)
    assert max(sizes[was & ~now].tolist(), default=0) <= min(sizes[now].tolist(), default=9)
    spared, _ = prune_sparing_layers(weights, before, zeros)
    assert all(spared[name].any() == before[name].any() for name in before)


def test_prunable_weights_are_those_of_convolutions_linears_and_attention():
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(2, 2, 1),
            "norm": nn.BatchNorm2d(2),
            "table": nn.Embedding(3, 4),
            "attention": nn.MultiheadAttention(4, 2),
            "first": nn.Linear(4, 4),
            "tied": nn.Linear(4, 4),
        }
    )
    model["tied"].weight = model["first"].weight
    expected = ["conv.weight", "attention.in_proj_weight", "attention.out_proj.weight", "first.weight"]
    assert prunable_names(model) == expected


def test_zeros_are_counted_from_the_weights():
    tensors = {"a": torch.tensor([[0.0, -0.0], [1e-30, math.nan]]), "bias": torch.zeros(3)}
    assert count_zeros(tensors, ["a"]) == {"a": {"weights": 4, "zeros": 2}}
