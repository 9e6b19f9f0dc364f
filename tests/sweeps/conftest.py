import pytest


@pytest.fixture(autouse=True)
def wires(tmp_path, monkeypatch):
    """The folder that arms project/tripwire.py."""
    folder = tmp_path / "wires"
    folder.mkdir()
    monkeypatch.setenv("TRIPWIRE_DIR", str(folder))
    return folder
