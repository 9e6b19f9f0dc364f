"""A pytest plug-in that takes a third off every tiny run.

Hydra composes each command twice, the first time only to read `hydra.mode`. Were that set in a YAML file, the second
composition would fail its own assertion. Commands in processes of their own still compose twice.
"""

from unittest import mock

import pytest
from hydra._internal.hydra import Hydra


def composing_once():
    get_mode = Hydra.get_mode

    def only_if_named(self, config_name, overrides):
        return get_mode(self, config_name, overrides) if any("hydra.mode" in item for item in overrides) else None

    return mock.patch.object(Hydra, "get_mode", only_if_named)


@pytest.fixture(scope="session", autouse=True)
def _compose_once():
    with composing_once():
        yield
