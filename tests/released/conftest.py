import shutil
import sys
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def _unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_1")
    with tarfile.open(Path(__file__).with_name("format_1") / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def stored(_unpacked, tmp_path):
    """A fresh copy of the files that release 0.1.0 wrote (scripts/make_released_fixtures.py)."""
    return shutil.copytree(_unpacked, tmp_path / "stored")


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # --config-dir adds to it
