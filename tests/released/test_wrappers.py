"""A user's own loop or trainer goes on from what docs/wrappers.md told them to save."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from runner.sparse import growth_state, restore_growth
from tests.released.checks import TOLERANCE, each
from tests.released.kit import FORMATS, norm, recorded
from tests.released.own_loop import SAVED_AT, STEPS, train, wrapped
from tests.released.own_trainers import EPOCHS, TRAINERS

KINDS = dict.fromkeys(FORMATS, ("width", "depth"))


def assert_goes_on(model, optimizer, version, name):
    expected = recorded("wrappers", version)[name][SAVED_AT:]
    assert train(model, optimizer, range(SAVED_AT, STEPS)) == pytest.approx(expected, rel=TOLERANCE)


@each(KINDS, quick=KINDS)
def test_from_state_dicts(stored, version, name):
    model, optimizer = wrapped(name)
    saved = torch.load(stored / "wrappers" / f"{name}.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_goes_on(model, optimizer, version, name)


@each(KINDS, quick=KINDS)
def test_from_safetensors_and_a_growth_state(stored, version, name):
    model, optimizer = wrapped(name)
    files = stored / "wrappers" / name
    restore_growth(model, json.loads(files.with_suffix(".json").read_text()))
    model.load_state_dict(safetensors.torch.load_file(files.with_suffix(".safetensors")))

    # Saved again, it is as good as it was.
    state, weights = json.loads(json.dumps(growth_state(model))), dict(model.state_dict())
    model, optimizer = wrapped(name)
    restore_growth(model, state)
    model.load_state_dict(weights)
    optimizer.load_state_dict(torch.load(files.with_suffix(".pt"), weights_only=True)["optimizer"])
    assert_goes_on(model, optimizer, version, name)


@pytest.mark.parametrize("name", KINDS[1])
def test_from_a_model_pickled_whole(name):
    """Format 1's code wrote these two files, with torch.save((model, optimizer), ...)."""
    assert_goes_on(*torch.load(FORMATS[1] / f"{name}_whole.pt", weights_only=False), 1, name)


@each({2: TRAINERS}, quick={})
def test_from_a_trainers_checkpoint(stored, tmp_path, version, name):
    pytest.importorskip(name)
    folder = shutil.copytree(stored / "wrappers" / name, tmp_path / name)
    model = TRAINERS[name](folder, EPOCHS, resume=True)
    # The first bias, ahead of a BatchNorm, has only rounding for a gradient. AdamW magnifies that, so CPUs differ by
    # 2e-4. A lost optimizer state makes 3e-3.
    tolerance = 1e-3 if name == "transformers" else 1e-5
    assert norm(model.state_dict()) == pytest.approx(recorded("wrappers", version)[name], rel=tolerance)
