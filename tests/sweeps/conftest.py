import pytest


@pytest.fixture(autouse=True)
def wires(tmp_path, monkeypatch):
    """The folder that arms project/tripwire.py."""
    folder = tmp_path / "wires"
    folder.mkdir()
    monkeypatch.setenv("TRIPWIRE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """Drawing takes longer than these jobs train; tests/reporting covers it."""
    monkeypatch.setattr("runner.reporting.curves.draw_curves", lambda *arguments: None)
