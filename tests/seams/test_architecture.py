import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.errors import UserError
from runner.sparse.stages import ModelState, Stage, Strategy, enter_stage
from runner.sparse.structure.architecture import apply_architecture
from runner.sparse.structure.channels import Channels
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.seams.kit import LENET, PROJECT, column
from tests.sparse.pruning.harness import run_facts
from tests.support import assert_same_tensors


class Branches(nn.Module):
    """A sum couples `left` and `again`. A concatenation and a flattening lie between them and the head."""

    def __init__(self):
        super().__init__()
        self.left, self.again, self.right = nn.Conv2d(1, 6, 1), nn.Conv2d(6, 6, 1), nn.Conv2d(1, 4, 1)
        self.norm, self.head = nn.BatchNorm2d(10), nn.Linear(40, 3)

    def forward(self, images, left_alive=1, right_alive=1):
        left = self.left(images) * left_alive
        both = self.norm(torch.cat([left + self.again(left), self.right(images)], 1)).relu()
        if torch.is_tensor(left_alive):
            both = both * torch.cat([left_alive, right_alive])
        return self.head(both.flatten(1))


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 5), min_size=1), st.sets(st.integers(0, 3), min_size=1))
def test_a_cut_model_is_the_whole_one_with_those_channels_silenced(left, right):
    facts = run_facts(Branches, input_shape=(1, 2, 2))
    whole, images = facts.build_model(0).eval(), torch.randn(5, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    weights = copy.deepcopy(whole.state_dict())
    moments = {"again.weight": {"momentum_buffer": 2 * weights["again.weight"], "step": 7}}
    masks = {"head.weight": weights["head.weight"] > 0}
    channels = Channels(facts, ModelState(weights, moments, copy.deepcopy(weights), masks))
    assert channels.sizes == {"left.weight": 6, "right.weight": 4}
    state = channels.keep({"left.weight": left, "right.weight": right})

    cut = facts.build_model(1).eval()
    apply_architecture(cut, state.architecture)
    cut.load_state_dict(state.weights)
    alive = [
        torch.tensor([float(at in kept) for at in range(size)])[:, None, None] for kept, size in ((left, 6), (right, 4))
    ]
    torch.testing.assert_close(cut(images), whole(images, *alive))
    assert_same_tensors(state.ema, state.weights)
    assert torch.equal(state.masks["head.weight"], state.weights["head.weight"] > 0)
    assert torch.equal(state.optimizer["again.weight"]["momentum_buffer"], 2 * state.weights["again.weight"])
    assert state.optimizer["again.weight"]["step"] == 7


@pytest.mark.parametrize("kept", [{"left.weight": []}, {"left.weight": [6]}, {"head.weight": [0]}])
def test_an_impossible_cut_is_refused(kept):
    facts = run_facts(Branches, input_shape=(1, 2, 2))
    with pytest.raises(UserError, match=next(iter(kept))):
        Channels(facts, ModelState(facts.build_model(0).state_dict())).keep(kept)


def test_the_plan_gives_the_architecture_where_the_strategy_does_not():
    small = {"absent": {"block": "input"}}
    stages = [Stage("a", 1, 1, architecture=small), Stage("b", 1, 1, architecture=small), Stage("c", 1, 1)]
    state, found = ModelState({}), []
    for index in range(3):
        state = enter_stage(Strategy(), stages, index, state)
        found.append(state.architecture)
    assert found == [small, small, {}]


def test_a_stage_may_choose_its_shape_on_entry(run_cli):
    cutting = (*PROJECT, *LENET, "sparse=cut", "ema.decay=0.9")
    whole = completed(run_cli(*cutting, pictures=True))
    products = [192 * hidden + hidden * 100 + 1000 for hidden in (300, 150, 75)]
    assert column(whole, "params") == [
        count + hidden + 110 for count, hidden in zip(products, (300, 150, 75), strict=True)
    ]
    assert column(whole, "train_flops") == [64 * 3 * 2 * count for count in products]
    assert (whole.folder / "cuts.png").read_bytes().startswith(b"\x89PNG")

    with stopping_at(6):
        broken = interrupted(run_cli(*cutting), 6)
    completed(run_cli(f"resume={broken.folder}"))
    for part in ("state_dict", "ema"):
        assert_same_tensors(broken.checkpoint()[part], whole.checkpoint()[part])
    scored = completed(run_cli("mode=eval", "device=cpu", f"weights={whole.folder / 'checkpoint.pth.tar'}"))
    assert scored.summary["val_loss"] == pytest.approx(whole.summary["val_loss"])
