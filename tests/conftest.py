import collections
import contextlib
import gc
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from runner.hardware.startup import prepare_process

SIMULATION = Path(__file__).parent / "hardware" / "simulation"

# torch reads both when it is imported, and a folder's own conftest.py may import it before any hook runs.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models here are tiny, and the tests run side by side
prepare_process([])


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "cuda", "npu", "mps", "simulated"],
        help="run only the tests that take a device, on this one; `simulated` is an NPU that needs no card",
    )


def pytest_configure(config):
    if config.getoption("--device") == "simulated":
        put_simulation_on_path()
    if device_kind(config) == "npu":
        from runner.hardware.ascend import load_torch_npu

        load_torch_npu()  # torch does not know the name before this


def device_kind(config):
    chosen = config.getoption("--device")
    return "npu" if chosen == "simulated" else chosen


def put_simulation_on_path():
    """For this process and for its children."""
    from tests.support import CAN_SIMULATE

    if not CAN_SIMULATE:
        pytest.exit("This torch is too old for the simulated NPU, so its tests are left out.", returncode=0)
    sys.path.insert(0, str(SIMULATION))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SIMULATION), os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    cases = collections.Counter()
    for item in items:
        cases[item.function] += 1
        if (mark := item.get_closest_marker("slow_after")) and cases[item.function] > mark.args[0]:
            item.add_marker("slow")
    if device_kind(config) != "cpu":
        items[:] = [item for item in items if "device" in item.fixturenames or item.get_closest_marker("device")]


def pytest_collection_finish():
    gc.freeze()  # sweeps collect garbage after every job, which would walk all of torch each time


@pytest.fixture
def device(request):
    return device_kind(request.config)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["RUNNER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_wait_for_the_disk():
    """fsync matters only if the machine stops, and a tiny run would spend a good part of its time in it."""
    with mock.patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture
def run_cli(tmp_path, capfd):
    """Runs the real command line in this process, in a new folder unless it resumes."""
    from runner.cli import main
    from runner.config.overrides import split_arguments, value_of
    from tests.support import Run, without_pictures

    numbers = itertools.count()

    def run(*arguments, folder=None, pictures=False):
        arguments = [str(argument) for argument in arguments]
        resume = next((argument for argument in arguments if argument.startswith("resume=")), None)
        if resume and folder is None:
            path = Path(value_of(split_arguments([resume])[1], "resume") or "")
            folder = path.parent if path.is_file() else path
        else:
            folder = Path(folder or tmp_path / f"run{next(numbers)}")
            arguments.append(f"hydra.{'sweep' if '-m' in arguments else 'run'}.dir={folder}")
        capfd.readouterr()
        with contextlib.nullcontext() if pictures else without_pictures():
            code = main(arguments)
        captured = capfd.readouterr()
        return Run(code, captured.out + captured.err, folder)

    return run
