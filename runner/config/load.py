"""From the composed YAML to a checked `Config`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config.catalog import kept_defaults, option_values
from runner.config.groups import GROUPS
from runner.config.schema import Config
from runner.errors import UserError, suggest
from runner.hardware.options import check_combination
from runner.utils.typed import checked, convert_fields
from runner.utils.user_classes import UserClass


def load_config(values: Mapping[str, Any], *, resumed: bool = False) -> Config:
    """A `resumed` run's stages are fixed already, so they are not checked against its budget."""
    settings = convert_fields(Config, {key: value for key, value in values.items() if key not in GROUPS})
    user_classes = {}
    for group in GROUPS:
        section = values.get(group)
        if not isinstance(section, Mapping):
            raise UserError(f"The {group} group is missing. Choose one with {group}=NAME; --help lists them.")
        if "_target_" in section:
            section, user_classes[group] = _split_user_class(group, section)
        settings[group] = group_options(group, section)
    if (scheduler := settings["scheduler"]).follows == "auto":
        # Milestones are counted in epochs, and a user's own curve may be too.
        decays = scheduler.kind in ("cosine", "linear", "wsd")
        by_compute = decays and getattr(settings["sparse"], "paces_by_compute", False)
        settings["scheduler"] = dataclasses.replace(scheduler, follows="compute" if by_compute else "epochs")
    config = Config(**settings, user_classes=user_classes)
    _check_combinations(config)
    if config.mode in ("train", "plan") and not resumed and hasattr(config.sparse, "check_budget"):
        config.sparse.check_budget(config.epochs if config.steps is None else None)
    return config


def with_absolute_paths(values: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """`values` with paths that mean the same from any working directory, as a resumed run needs."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    top = {key: absolute(values[key]) for key in ("resume", "weights", "inputs", "config_dir") if values.get(key)}
    dataset = {key.removeprefix("dataset."): absolute(path) for key, path in config.dataset.paths().items()}
    if teacher := getattr(config.task, "teacher", None):
        values = {**values, "task": {**values["task"], "teacher": absolute(teacher)}}
    return {**values, **top, "dataset": {**values["dataset"], **dataset}}


def group_options(group: str, section: Mapping[str, Any]) -> Any:
    kind, kinds = section.get("kind"), GROUPS[group].options
    if not isinstance(kind, str) or kind not in kinds:
        raise UserError(
            f"The {group} config needs either `_target_: module.Class` or a built-in `kind`. {suggest(kind, kinds)}"
        )
    return checked(GROUPS[group].settings(kind), section, group)


def _split_user_class(group: str, section: Mapping[str, Any]) -> tuple[dict[str, Any], UserClass]:
    table, kind, kept = GROUPS[group], str(section.get("kind")), kept_defaults(group)
    arguments = {key: value for key, value in section.items() if key not in ("_target_", "kind", *kept)}
    # `_target_` may sit on top of a built-in option, whose defaults the class need not take.
    beneath = option_values(group, kind) if kind in table.options else {}
    if beneath.get("pretrained") is False and arguments.get("pretrained") is False:
        del arguments["pretrained"]  # or it would overrule the class's own default
    optional = tuple(key for key, value in arguments.items() if key in beneath and value in (beneath[key], None))
    options = {key: section[key] for key in kept if key in section}
    return {**options, "kind": table.stand_in}, UserClass(str(section["_target_"]), arguments, optional)


def _check_combinations(config: Config) -> None:
    if config.mode in ("eval", "export", "predict") and not config.origin:
        raise UserError(f"mode={config.mode} needs a file to work on. Add weights=FILE (a run folder will do).")
    if config.mode == "predict" and not config.inputs:
        raise UserError("mode=predict needs images to label. Add inputs=PATH, an image or a folder.")
    if config.mode != "predict" and config.inputs is not None:
        raise UserError(f"inputs= is for mode=predict, not mode={config.mode}. Add mode=predict, or use dataset.root=.")
    if config.mode != "check" and config.check.only:
        raise UserError(f"check.only is for mode=check, not mode={config.mode}. Add mode=check.")
    if config.mode in ("train", "plan"):
        _check_training(config)
    check_combination(config.device, config.amp, config.optimizer.kind, config.devices)


def _check_training(config: Config) -> None:
    key, budget = ("epochs", config.epochs) if config.steps is None else ("steps", config.steps)
    if not getattr(config.task, "teacher", True):
        raise UserError("task=distillation needs a trained model to learn from. Add task.teacher=RUN.")
    if config.seconds is not None and not config.seconds > 0:
        raise UserError(f"time={config.time} is not a length of time. Write it as 90s, 20m, 8h or 1h30m.")
    if config.preset in ("finetune", "recovery") and not config.origin:
        raise UserError(f"preset={config.preset} is for trained weights. Add weights=RUN or model.pretrained=true.")
    if budget == 0:
        raise UserError(f"{key}=0 leaves nothing to train. Give 1 or more, or use mode=eval or mode=plan.")
    if config.accumulate > 1 and config.compile in ("reduce-overhead", "max-autotune"):
        raise UserError(
            f"compile={config.compile} replays CUDA graphs, which overwrite the gradients that accumulate="
            f"{config.accumulate} adds up. Use compile=true or compile=max-autotune-no-cudagraphs."
        )
    if config.batch_size < config.accumulate * config.devices:
        raise UserError(
            f"batch_size={config.batch_size} is the whole batch, and cannot be split over devices={config.devices} "
            f"and accumulate={config.accumulate}. Raise batch_size to {config.accumulate * config.devices} or more."
        )
