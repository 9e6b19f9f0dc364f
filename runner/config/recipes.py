"""Makes recipes available to Hydra as `recipe=NAME`.

Hydra would put a recipe's inline values on top of any option chosen on the command line: SGD's rate on Adam, or a
growth schedule on `sparse=none`. So each group's values are stored apart, once for every option that they suit, and
conf/config.yaml picks the one named `RECIPE-OPTION`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.auto import PLAIN
from runner.config.catalog import PLAIN_OPTIONS, RECIPES_DIR, option_files, plain_option
from runner.config.groups import GROUPS
from runner.errors import UserError, suggest

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_FAMILIES = (
    {"sgd", "npu_fused_sgd"},
    {"adam", "adamw", "npu_fused_adam"},
    {"cosine", "linear"},
    {"width", "depth", "compound"},
)
_FOR_ANY_OPTION = {
    "optimizer": {"decay_norms", "decay_biases", "decay_tokens", "param_groups"},
    "scheduler": {"warmup_epochs", "warmup_start", "per_epoch", "follows"},
    "amp": {"dtype"},
}
_FOR_OWN_OPTION = {
    "dataset": {"root", "mean", "std", "channels", "num_classes", "train_samples", "val_samples"},
    "sparse": {"widths", "depths"},
}


def register_recipes(names: list[str], config_dir: Path | None, former: Mapping[str, str] | None = None) -> None:
    """`former` names the built-in recipes that others are to stand in for."""
    store = ConfigStore.instance()
    for stale in ("recipe", "recipe_values"):
        store.repo.pop(stale, None)
    files = option_files("recipe", config_dir)
    for name, stand_in in (former or {}).items():
        if files[name].parent == RECIPES_DIR:
            files[name] = RECIPES_DIR / f"{stand_in}.yaml"
    for name in names:
        choices, values = _read(name, files)
        for group, option in choices.items():
            check_option_file(group, str(option), config_dir)
        if files[name].parent.name == "recipe":
            if "@package _global_" not in files[name].read_text(encoding="utf-8"):
                raise UserError(
                    f"Move {files[name]} to a folder named recipes, or start it with '# @package _global_'."
                )
            continue  # Hydra reads that folder itself
        for group in GROUPS:
            if inline := values.pop(group, None):
                own = choices.get(group) or plain_option(group)
                for option in option_files(group, config_dir):
                    if suited := _suited_values(group, own, option, inline):
                        store.store(f"{name}-{option}", suited, group=f"recipe_values/{group}")
        values = {"preset": "none"} | PLAIN | values  # a recipe is a whole protocol
        defaults = [{f"override /{group}": option} for group, option in (PLAIN_OPTIONS | choices).items()]
        store.store(name, {"defaults": ["_self_", *defaults], **values}, group="recipe", package="_global_")


def _suited_values(group: str, own: str, option: str, values: dict[str, Any]) -> dict[str, Any]:
    if option == own:
        return values
    if group in ("dataset", "device") or any({own, option} <= family for family in _FAMILIES):
        return {key: value for key, value in values.items() if key not in _FOR_OWN_OPTION.get(group, ())}
    if (group, option) == ("amp", "O0"):
        return {}
    return {key: value for key, value in values.items() if key in _FOR_ANY_OPTION.get(group, ())}


def _read(name: str, files: dict[str, Path], within: tuple[str, ...] = ()) -> tuple[dict[str, str], dict[str, Any]]:
    """A recipe's choice for each group and its inline values, on top of those of the recipes it builds on."""
    if name not in files:
        raise UserError(f"There is no recipe={name}. {suggest(name, files) or '--help lists the choices.'}")
    if name in within:
        raise UserError(f"{files[name]} builds on itself. Take {name} out of its defaults list.")
    content = _load_mapping(files[name])
    choices: dict[str, str] = {}
    values: dict[str, Any] = {}
    for entry in content.pop("defaults", None) or []:
        if isinstance(entry, dict):
            for key, option in entry.items():
                group = key.removeprefix("override").strip(" /")
                if group in values:
                    values[group] = _suited_values(
                        group, choices.get(group) or plain_option(group), option, values[group]
                    )
                choices[group] = option
        elif entry != "_self_":
            base_choices, base_values = _read(str(entry), files, (*within, name))
            choices, values = choices | base_choices, _merged(values, base_values)
    for group in GROUPS:
        if isinstance(content.get(group), str):  # `model: resnet18`, as on the command line
            choices[group] = content.pop(group)
    return choices, _merged(values, content)


def _merged(base: dict[str, Any], top: dict[str, Any]) -> Any:
    return OmegaConf.to_container(OmegaConf.merge(base, top))


def check_option_file(group: str, option: str, config_dir: Path | None) -> None:
    """Hydra reads a user's option itself. It would take an empty file for the defaults, and name no faulty one."""
    if config_dir and (path := option_files(group, config_dir).get(option)) and path.is_relative_to(config_dir):
        _read_yaml(path, by_hydra=True)


def _read_yaml(path: Path, by_hydra: bool) -> dict[str, Any]:
    if by_hydra and path.suffix != ".yaml":
        raise UserError(f"Hydra finds only files that end in .yaml. Rename {path} to {path.stem}.yaml.")
    try:
        with path.open(encoding="utf-8") if by_hydra else path.open("rb") as file:  # the YAML reader knows UTF-16 too
            content: Any = OmegaConf.to_container(OmegaConf.load(file))
    except (UnicodeDecodeError, yaml.reader.ReaderError):
        raise UserError(f"{path} is not plain text in UTF-8. Save it in that encoding.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).split()).replace(f'"{path}", ', "")
        hint = " It has a no-break space, as copied text may." * (_NO_BREAK_SPACE in path.read_bytes())
        raise UserError(f"Cannot read {path}: {cause}.{hint}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines, not a list.")
    if not content:
        raise UserError(f"{path} is empty. Put its settings in it, or choose another.")
    return content


def _load_mapping(path: Path) -> dict[str, Any]:
    content = _read_yaml(path, by_hydra=path.parent.name == "recipe")
    for key in [key for key in content if "." in str(key)]:  # `optimizer.lr: 0.1`, as on the command line
        nested = content.pop(key)
        for part in reversed(key.split(".")):
            nested = {part: nested}
        content = _merged(content, nested)
    for group in GROUPS:
        if isinstance(content.get(group), list | int | float):
            raise UserError(f"In the recipe {path}, {group} must be an option's name or indented `key: value` lines.")
    return content
