from contextlib import closing

import pytest

from runner.hardware.devices import open_device
from runner.hardware.options import DeviceOptions


@pytest.fixture
def opened(device):
    """The device that `pytest --device` names, open and seeded."""
    with closing(open_device(DeviceOptions(kind=device))) as opened:
        opened.seed(0)
        yield opened
