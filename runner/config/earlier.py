"""The defaults that have changed since format 1, for the work that began with the former ones."""

from omegaconf import DictConfig, open_dict

# Keys that format 1 lacked and whose YAML files now choose otherwise. Left out, each has the value here.
FORMER_DEFAULTS: dict[str, dict[str, str | bool | None]] = {
    "sparse": {"full_share": None, "grow_heads": False, "keep_stem": False},
    "dataset": {"labels_from": "folders", "split_by": "position", "pixels": "stored"},
    "device": {"tf32": None},
}
# Keys that format 1 lacked, with the value that does what it did.
_NEWER_KEYS = {
    "check": {"only": []},
    "model.leak": 0.01,
    "model.pretrained": False,
    "device.data_share": 0.1,
    "freeze": [],
    "early_stopping": {"patience": None},
}
# Recipes that have been retuned, each with the one that keeps its former settings.
FORMER_RECIPES = {"cifar10_resnet18_fast": "cifar10_resnet18_fast_sgd"}
# The epochs that such a recipe had. A list of stages on the command line still divides that many.
FORMER_EPOCHS = {"cifar10_resnet18_fast": 10}


def restore_former_defaults(cfg: DictConfig) -> None:
    """Makes a job of a format-1 sweep what it would have been then. Such a command cannot have named these keys."""
    for group, keys in FORMER_DEFAULTS.items():
        if "_target_" not in cfg[group]:
            with open_dict(cfg[group]):
                for key in keys:
                    cfg[group].pop(key, None)


def is_former_default(key: str, value: object) -> bool:
    group, _, name = key.partition(".")
    return FORMER_DEFAULTS.get(group, {}).get(name, _NEWER_KEYS.get(key, ...)) == value
