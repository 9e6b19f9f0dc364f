"""Single steps of the hook, on gradients that the test chooses."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from runner.optim.muon import Muon
from runner.sparse.pruning.options import RigLOptions
from runner.sparse.pruning.rigl import RigL
from runner.sparse.stages import LiveWeights
from tests.sparse.pruning.harness import begin, run_facts

RATE = 0.01
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, RATE, momentum=0.9, weight_decay=0.1),
    "adam": lambda weights: torch.optim.Adam(weights, RATE),
    "muon": lambda weights: Muon(weights, RATE),
    "muon's adamw": lambda weights: Muon([{"params": list(weights), "orthogonal": False}], RATE, weight_decay=0),
}


class Bench:
    """One layer of 20 x 8, with 40 weights in use."""

    def __init__(self, optimizer="sgd", **options):
        facts = run_facts(lambda: nn.Linear(8, 20, bias=False), steps=10_000)
        strategy = RigL(RigLOptions(sparsity=0.75, **options))
        self.state = begin(strategy, facts)
        self.weight = nn.Parameter(self.state.weights["weight"])
        self.optimizer = OPTIMIZERS[optimizer]([self.weight])
        live = LiveWeights({"weight": self.weight}, self.state.ema, dict, lambda name: self.moments)
        self.hook, self.steps = strategy.attach(self.state, 0, live), 0
        self.signs = torch.randn(20, 8, generator=torch.Generator().manual_seed(0)).sign()

    @property
    def moments(self):
        return [value for value in self.optimizer.state[self.weight].values() if torch.is_tensor(value) and value.dim()]

    @property
    def mask(self):
        self.hook.save(self.state)
        return self.state.masks["weight"]

    @torch.no_grad()
    def step(self, gradient, skipped=False, clipped_to=1.0):
        self.steps += 1
        self.weight.grad = gradient.clone()
        self.hook.before_step(self.steps)
        self.hook.with_gradients(self.steps, torch.tensor(skipped))
        self.weight.grad *= clipped_to
        if not skipped:
            self.optimizer.step()
        self.hook.after_step(self.steps)


@pytest.mark.parametrize(("optimizer", "share"), [("sgd", 1), ("adam", 0.1), ("muon", 0.2), ("muon's adamw", 0.1)])
def test_a_new_weight_starts_with_no_momentum_and_a_dropped_one_leaves_nothing(optimizer, share):
    bench = Bench(optimizer, every=3)
    before = bench.mask
    for _ in range(2):
        bench.step(bench.signs)
    bench.step(gradient := -bench.signs * torch.where(before, 1, 2))
    grown, after = bench.mask & ~before, bench.mask
    assert (grown.sum(), after.sum()) == (11, 40)  # just under 0.3 of 40
    torch.testing.assert_close(bench.moments[0][grown], share * gradient[grown])
    assert torch.equal(bench.weight != 0, after)
    assert not any(tensor[~after].any() for tensor in (*bench.moments, bench.state.ema["weight"]))


@pytest.mark.parametrize("optimizer", ["adam", "muon's adamw"])
@pytest.mark.parametrize(("steepness", "clipped_to"), [(1.5, 1), (30, 1), (30, 0.01)])
def test_adam_moves_a_new_weight_as_its_momentum_builds_and_no_faster(optimizer, steepness, clipped_to):
    bench = Bench(optimizer, every=200)
    before = bench.mask
    gradient = bench.signs * torch.where(before, 1, steepness)
    for _ in range(199):
        bench.step(gradient, clipped_to=clipped_to)
    for age in range(1, 13):
        bench.step(gradient, clipped_to=clipped_to)
        # A steady gradient gives steps of the rate times 1 - 0.9^age. A second moment of zero gives up to 3 rates.
        travelled = RATE * sum(1 - 0.9**step for step in range(1, age + 1))
        assert bench.weight[bench.mask & ~before].abs().tolist() == pytest.approx([travelled] * 11, rel=0.01)


@pytest.mark.parametrize("regrow", ["gradient", "random"])
@pytest.mark.parametrize("is_flagged", [True, False])
def test_an_overflow_puts_the_rewiring_off_by_a_step(regrow, is_flagged):
    bench = Bench(every=2, regrow=regrow)
    before = bench.mask
    bench.step(bench.signs)
    # A chip that saturates leaves finite garbage and a flag. A static scale leaves infinities and no flag.
    bench.step(torch.where(before, bench.signs, 65504 if is_flagged else torch.inf), skipped=is_flagged)
    assert torch.equal(bench.mask, before) and bench.weight.isfinite().all()
    slopes = torch.arange(160.0).view(20, 8) * ~before
    bench.step(slopes)
    grown = bench.mask & ~before
    assert grown.any() and bench.mask.sum() == 40
    assert torch.equal(grown, slopes >= slopes.flatten().topk(11).values[-1]) == (regrow == "gradient")


def test_an_ordinary_step_reads_no_value():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    bench, seen = Bench(every=2), set()
    for _ in range(2):
        bench.step(bench.signs)
    skipped = torch.tensor(False)
    with torch.no_grad(), Recording():
        bench.hook.before_step(3)
        bench.hook.with_gradients(3, skipped)
        bench.hook.after_step(3)
    assert seen - {"view", "detach"} == {"_foreach_mul_"}
