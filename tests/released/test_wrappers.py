"""A user's own loop goes on from what it saved under release 0.1.0."""

import json

import pytest
import torch

from runner.sparse import growth_state, restore_growth
from tests.released.kit import recorded
from tests.released.own_loop import SAVED_AT, STEPS, train, wrapped

pytestmark = pytest.mark.parametrize("kind", ["width", "depth"])


def assert_goes_on(model, optimizer, kind, start=SAVED_AT):
    assert train(model, optimizer, range(start, STEPS)) == pytest.approx(recorded("wrappers")[kind][start:], rel=2e-4)


def test_from_the_start(kind):
    assert_goes_on(*wrapped(kind), kind, start=0)


def test_from_state_dicts(stored, kind):
    model, optimizer = wrapped(kind)
    saved = torch.load(stored / "wrappers" / f"{kind}.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_goes_on(model, optimizer, kind)


def test_from_a_growth_state(stored, kind):
    model, optimizer = wrapped(kind)
    saved = torch.load(stored / "wrappers" / f"{kind}.pt", weights_only=True)
    state = json.loads((stored / "wrappers" / f"{kind}.json").read_text())
    restore_growth(model, state)
    model.load_state_dict(dict(saved["model"]))  # a plain dict has lost the metadata
    optimizer.load_state_dict(saved["optimizer"])
    assert state.items() <= growth_state(model).items()
    assert_goes_on(model, optimizer, kind)


def test_from_a_model_pickled_whole(stored, kind):
    assert_goes_on(*torch.load(stored / "wrappers" / f"{kind}_whole.pt", weights_only=False), kind)
