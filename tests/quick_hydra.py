"""A pytest plug-in that spares Hydra the work that it repeats, which is most of a tiny run's time.

Commands in processes of their own run without it, and so does a plain `pytest`.
"""

import contextlib
import functools
import io
import pickle
from unittest import mock

import pytest
from hydra._internal import defaults_list
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf, grammar_parser

_parsed = {}
_parse_interpolation = functools.cache(grammar_parser.parse)


@contextlib.contextmanager
def quick_hydra():
    get_mode, load, interpolation_map = Hydra.get_mode, OmegaConf.load, defaults_list._create_interpolation_map

    def mode_if_named(self, config_name, overrides):
        # It composes the whole command to read one key. Were that set in a YAML file, Hydra's own assertion would fail.
        return get_mode(self, config_name, overrides) if any("hydra.mode" in item for item in overrides) else None

    def load_each_text_once(file):
        if not isinstance(file, io.TextIOBase):
            return load(file)
        text = file.read()
        if text not in _parsed:
            file.seek(0)
            _parsed[text] = pickle.dumps(load(file))
        return pickle.loads(_parsed[text])

    def map_if_needed(overrides, defaults, self_added):
        is_needed = any(default.is_interpolation() for default in defaults)
        return interpolation_map(overrides, defaults, self_added) if is_needed else None

    with (
        mock.patch.object(defaults_list, "_create_interpolation_map", map_if_needed),
        mock.patch("omegaconf.base.parse", _parse_interpolation),
        mock.patch.object(Hydra, "get_mode", mode_if_named),
        mock.patch.object(OmegaConf, "load", staticmethod(load_each_text_once)),
        # Each composition copies the whole store, which hands out only copies anyway.
        mock.patch.object(ConfigStore, "__deepcopy__", lambda self, memo: self, create=True),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_hydra():
    with quick_hydra():
        yield
