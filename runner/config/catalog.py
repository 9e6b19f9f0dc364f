"""Where the YAML files are, and what Hydra must be told before it composes them."""

import dataclasses
import secrets
from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.config.schema import Config
from runner.utils.typed import field_types

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "conf" / "config.yaml").exists() else _PACKAGE.parent
CONF_DIR = _ROOT / "conf"
RECIPES_DIR = _ROOT / "recipes"
_SHARED_SECTIONS = ("dataset", "amp", "device", "export")


def option_files(group: str, config_dir: Path | None = None) -> dict[str, Path]:
    """A group's options by name: the built-in ones and the user's."""
    if group == "recipe":
        folders = [RECIPES_DIR, *([config_dir / "recipe", config_dir / "recipes"] if config_dir else [])]
    else:
        folders = [*([config_dir / group] if config_dir else []), CONF_DIR / group]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("[!.]*.yaml"))}


def register_defaults() -> None:
    """Puts the keys that all of a group's options share beneath them, so that each can be overridden."""
    sections = {name: dataclasses.asdict(field_types(Config)[name]()) for name in _SHARED_SECTIONS}
    sections |= {"optimizer": {"param_groups": []}, "scheduler": {"follows": "auto"}}
    ConfigStore.instance().store("shared_defaults", sections, package="_global_")
    OmegaConf.register_new_resolver("run_id", _run_id, replace=True, use_cache=True)


def _run_id() -> str:
    return secrets.token_hex(3)
