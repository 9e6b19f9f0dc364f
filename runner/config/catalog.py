"""Where the YAML files are, and what Hydra must be told before it composes them."""

import secrets
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.config.groups import GROUPS
from runner.config.schema import Config
from runner.data.options import FOLDER_KEYS
from runner.utils.typed import default_values, field_types, filled

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "conf" / "config.yaml").exists() else _PACKAGE.parent
CONF_DIR = _ROOT / "conf"
RECIPES_DIR = _ROOT / "recipes"
AUTO = "auto"
# Of the groups that a preset chooses.
PLAIN_OPTIONS = {"model": "convnet", "optimizer": "sgd", "scheduler": "cosine", "sparse": "none"}


def option_files(group: str, config_dir: Path | None = None) -> dict[str, Path]:
    """A group's options by name: the built-in ones and the user's."""
    if group == "recipe":
        folders = [RECIPES_DIR, *([config_dir / "recipe", config_dir / "recipes"] if config_dir else [])]
    else:
        folders = [*([config_dir / group] if config_dir else []), CONF_DIR / group]
    patterns = "[!.]*.yml", "[!.]*.YAML", "[!.]*.yaml"  # of two files with one name, the last counts
    return {path.stem: path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))}


def default_option(group: str) -> str:
    defaults = yaml.safe_load((CONF_DIR / "config.yaml").read_bytes())["defaults"]
    return next(entry[group] for entry in defaults if isinstance(entry, dict) and group in entry)


def plain_option(group: str) -> str:
    """The default where no preset chooses."""
    return PLAIN_OPTIONS.get(group) or default_option(group)


def kind_defaults(group: str, kind: str) -> dict[str, Any]:
    return default_values(GROUPS[group].settings(kind)) | {"kind": kind}


def kept_defaults(group: str) -> dict[str, Any]:
    """Of the settings that the runner reads for any option of the group, a user's own class included."""
    table = GROUPS[group]
    defaults = default_values(table.settings(table.stand_in))
    kept = defaults.keys() - {"kind", *FOLDER_KEYS} if table.kept is None else table.kept
    return {key: value for key, value in defaults.items() if key in kept}


def option_values(group: str, option: str) -> dict[str, Any]:
    """What a built-in option composes to without a preset, in a small part of Hydra's time."""
    file = CONF_DIR / group / f"{option}.yaml"
    content = yaml.safe_load(file.read_bytes()) if file.exists() else {"defaults": [option]}
    own: Any = {key: value for key, value in content.items() if key not in ("defaults", "objective")}
    if "augment" in own:
        own["augment"] = {key: value for key, value in own["augment"].items() if value != AUTO}
    return filled(own, kind_defaults(group, content["defaults"][0].rpartition("/")[2]))


def register_defaults() -> None:
    """Hands the options classes' defaults to Hydra, where each YAML file names those that it starts from."""
    store = ConfigStore.instance()
    # Beneath any option lie the keys that its whole group shares, so that each can be overridden.
    shared = {group: default_values(field_types(Config)[group]) for group in ("dataset", "amp", "device")}
    for key in ("labels_from", "split_by", "pixels"):  # each kind of dataset has its own
        del shared["dataset"][key]
    shared |= {"optimizer": {"param_groups": []}, "scheduler": {"follows": "auto"}}
    store.store("run", default_values(Config) | shared, group="settings", package="_global_")
    for group, table in GROUPS.items():
        for kind in table.options:
            store.store(kind, kind_defaults(group, kind), group=f"settings/{group}", package=group)
    for group, kind in PLAIN_OPTIONS.items():
        store.store(AUTO, dict.fromkeys(kind_defaults(group, kind), AUTO), group=f"settings/{group}", package=group)
    OmegaConf.register_new_resolver("run_id", _run_id, replace=True, use_cache=True)


def _run_id() -> str:
    return secrets.token_hex(3)
