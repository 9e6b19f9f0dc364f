import logging
import urllib.error
import urllib.request

import pytest


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Only a test's own server can be reached."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def urlopen(url, timeout):
        if not url.startswith("http://127.0.0.1:"):
            raise urllib.error.URLError("Network is unreachable")
        return direct.open(url, timeout=timeout)

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)


@pytest.fixture
def notices():
    """What the data code logs, whatever an earlier run has done to the handlers."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("runner.data")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    """Hugging Face's library, offline and with an empty cache. It reads its variables only on import."""
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}.items():
        monkeypatch.setenv(name, value)
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, tmp_path / "hf" / name)
    return datasets
