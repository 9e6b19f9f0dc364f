"""The allocation, the schedule, the choice of connections and the FLOPs, against values worked out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.sparse.pruning.allocation import Allocation, apportion
from runner.sparse.pruning.masks import count_masked_zeros
from runner.sparse.pruning.options import LayerSparsity, RigLOptions
from runner.sparse.pruning.rewiring import SparseFlops, fit_schedule
from runner.sparse.pruning.selection import rewired_at_random, rewired_by_gradient
from runner.sparse.structure.flops import flops_by_weight
from runner.sparse.structure.trace import Inputs, record

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
# 1,800, 3,000 and 200 weights, whose dimensions add up to 36, 130 and 102.
SHAPES = {"conv.weight": (20, 10, 3, 3), "fc.weight": (100, 30), "head.weight": (2, 100)}


@pytest.mark.parametrize(
    ("options", "is_erk", "counts"),
    [
        ({"sparsity": 0.9}, False, [180, 300, 20]),
        ({"sparsity": 0.9}, True, [67, 243, 190]),  # 500 x (36, 130, 102) / 268 = 67.2, 242.5, 190.3
        ({"sparsity": 0.8}, True, [173, 627, 200]),  # the head is full; 800 x (36, 130) / 166 = 173.49, 626.51
        ({"sparsity": 0.0}, True, [1800, 3000, 200]),
        ({"sparsity": 0.9, "layers": (LayerSparsity("head", 0.5),)}, False, [150, 250, 100]),
        (
            {"sparsity": 0.86, "layers": (LayerSparsity("fc", 0.95), LayerSparsity("[fc]*", 0.75))},
            True,
            [450, 150, 100],
        ),
    ],
)
def test_layers_get_their_share(options, is_erk, counts):
    assert Allocation(RigLOptions(**options), SHAPES).by_shape(is_erk) == dict(zip(SHAPES, counts, strict=True))


@quick
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 500)), min_size=1, max_size=6), st.floats(0, 1))
def test_apportioning_is_exact_and_within_one_of_the_water_level(layers, fullness):
    shares, limits = ({str(at): layer[part] for at, layer in enumerate(layers)} for part in (0, 1))
    total = round(fullness * sum(limits.values()))
    low, high = 0.0, 500.0
    for _ in range(50):
        level = (low + high) / 2
        is_short = sum(min(level * share, limit) for share, limit in layers) < total
        low, high = (level, high) if is_short else (low, level)
    counts = apportion(total, shares, limits)
    assert sum(counts.values()) == total
    for name, count in counts.items():
        assert count <= limits[name] and abs(count - min(level * shares[name], limits[name])) < 1


@pytest.mark.parametrize(
    ("steps", "every", "end", "updates"), [(120_000, 100, 90_000, 899), (564, 21, 423, 20), (8, 1, 6, 5), (1, 1, 1, 0)]
)
def test_the_schedule_fits_the_run(steps, every, end, updates):
    schedule = fit_schedule(RigLOptions(), steps)
    assert (schedule.every, schedule.end, schedule.updates) == (every, end, updates)


def test_the_fraction_falls_along_a_cosine():
    schedule = fit_schedule(RigLOptions(), 800)
    assert [schedule.fraction(step) for step in (0, 200, 300, 400, 600)] == pytest.approx([0.3, 0.225, 0.15, 0.075, 0])


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [
        ([9, 1, 9, 1, -5, 2, 4, 3], [1, 0, 1, 0, 1, 0, 1, 0]),
        ([9, 8, 9, 1, -5, 2, 4, 3], [1, 1, 1, 0, 1, 0, 0, 0]),  # a dropped weight wins its place back
        ([9, 0, 9, 0, 0, 0, 0, 3], [1, 0, 1, 1, 0, 0, 0, 1]),  # only one place has a gradient
        ([0, 0, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0, 0]),
    ],
)
def test_the_smallest_give_way_to_the_steepest(gradient, expected):
    weight = torch.tensor([-0.9, 0.1, 0.5, -0.2, 0, 0, 0, 0])
    assert rewired_by_gradient(weight, torch.tensor(gradient).float(), weight != 0, 2).int().tolist() == expected


@quick
@given(st.integers(0, 10**6), st.floats(0.05, 1), st.floats(0, 1), st.sampled_from([torch.float32, torch.bfloat16]))
def test_rewiring_keeps_the_count_and_the_largest_whatever_the_ties(seed, density, fraction, dtype):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(4, 3, 2, 2, generator=generator) < density
    weight, gradient = (
        torch.randint(-3, 4, mask.shape, generator=generator).to(dtype, memory_format=torch.channels_last) for _ in "wg"
    )
    weight, count = weight * mask, int(fraction * mask.sum())
    by_gradient = rewired_by_gradient(weight, gradient, mask, count)
    for after in (by_gradient, rewired_at_random(weight, mask, count, np.random.default_rng(seed))):
        assert after.sum() == mask.sum() and (after & ~mask).sum() <= count
        safe = int(mask.sum()) - count
        assert torch.equal(*(weight[each].abs().topk(safe).values for each in (after, mask)))
    if (grown := by_gradient & ~mask).any():
        assert gradient[grown].abs().min() >= max([1, *gradient[~by_gradient].abs().tolist()])


def test_a_kept_zero_is_in_use_and_so_is_a_weight_that_breaks_its_mask():
    weights, mask = torch.tensor([1.0, 0, 0, 0, 0, 2]), torch.tensor([1, 1, 1, 0, 0, 0]).bool()
    assert count_masked_zeros({"w": weights}, {"w": mask}) == {"w": {"weights": 6, "zeros": 2}}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.strided = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2)  # 8x8 to 4x4
        self.up = nn.ConvTranspose2d(6, 8, 2, stride=2)  # back to 8x8
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.twice = nn.Linear(8, 8)
        self.unused = nn.Linear(8, 8)

    def forward(self, images):
        tokens = self.up(self.strided(images)).flatten(2).mT
        return self.twice(self.twice(self.attention(tokens, tokens, tokens)[0].mean(1)))


def test_each_weight_costs_two_flops_wherever_it_is_applied():
    flops = SparseFlops(flops_by_weight(record(Mixed(), Inputs((torch.zeros(1, 4, 8, 8),)), training=False)))
    assert flops.by_weight == {
        "strided.weight": 2 * 108 * 16,
        "up.weight": 2 * 192 * 16,  # once for each position of its input
        "attention.in_proj_weight": 2 * 192 * 64,
        "attention.out_proj.weight": 2 * 64 * 64,
        "twice.weight": 2 * 64 * 2,
        "": 2 * (2 * 64 * 64 * 8),  # attention's own two products have no weights
    }
    dense = sum(flops.by_weight.values())
    masks = {"strided.weight": torch.arange(108) < 8}
    assert flops.forward(masks) == pytest.approx(dense - 2 * 100 * 16)
    assert flops.training_share(masks, masks, 0.25) == pytest.approx(1 - (3 - 0.25) * 3200 / (3 * dense))
