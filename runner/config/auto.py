"""The settings that are left at `auto` for a preset to choose. Until it does, each has its plain default."""

import copy
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.catalog import AUTO, PLAIN_OPTIONS, kind_defaults, option_values
from runner.config.schema import Config
from runner.data.options import AugmentOptions
from runner.errors import UserError, first_line

_PUBLISHED_MODEL = "resnet18"  # for model.pretrained=true alone
PLAIN = {key: getattr(Config, key) for key in ("epochs", "batch_size", "label_smoothing", "freeze_norm_stats")}
_PLAIN_CROPS = {f"dataset.augment.{key}": getattr(AugmentOptions, key) for key in ("min_area", "padding")}


def resolve(composed: DictConfig) -> tuple[dict[str, Any], frozenset[str]]:
    """The config as plain values, and the keys that are open to a preset."""
    cfg, plain = copy.deepcopy(composed), PLAIN | _PLAIN_CROPS
    OmegaConf.set_struct(cfg, False)
    if _at(OmegaConf.to_container(cfg), "model.kind") == AUTO and (pretrained := cfg.model.pop("pretrained")):
        given = {key: value for key, value in cfg.model.items() if value != AUTO}
        cfg.model = option_values("model", _PUBLISHED_MODEL) | given | {"pretrained": pretrained}
    raw = OmegaConf.to_container(cfg)
    for group, kind in PLAIN_OPTIONS.items():
        if _at(raw, f"{group}.kind") == AUTO:
            plain |= {f"{group}.{key}": value for key, value in kind_defaults(group, kind).items()}
    left_open = [key for key in plain if _at(raw, key) == AUTO]
    try:
        for key in left_open:
            OmegaConf.update(cfg, key, plain[key])
        values: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    # What another setting has been worked out from, as in `T_max: ${epochs}`, must not change any more.
    return values, frozenset(key for key in left_open if f"${{{key}}}" not in repr(raw))


def _at(section: Any, key: str) -> Any:
    for name in key.split("."):
        section = section.get(name) if isinstance(section, dict) else None
    return section
