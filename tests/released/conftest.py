import functools
import sys
import tarfile

import pytest

from tests.released.kit import FORMATS


@pytest.fixture(scope="session")
def _unpacked(tmp_path_factory):
    @functools.cache
    def unpack(version):
        folder = tmp_path_factory.mktemp(f"format_{version}")
        with tarfile.open(FORMATS[version] / "files.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return folder

    return unpack


@pytest.fixture
def stored(_unpacked, version, monkeypatch):
    """The files that the release of this format wrote, as the working folder. Copy whatever a test would change."""
    monkeypatch.chdir(_unpacked(version))
    return _unpacked(version)


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # --config-dir adds to it
